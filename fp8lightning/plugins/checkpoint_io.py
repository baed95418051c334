"""Lightning's checkpoint files, saved atomically."""

from pathlib import Path
from typing import Any, override

import fsspec
from lightning.pytorch.plugins import TorchCheckpointIO

from fp8lightning.distributed import atomic
from fp8lightning.distributed.checkpoint import FORMAT_KEY, FORMAT_VERSION, PathLike, save_file


def local_path(path: PathLike) -> Path | None:
    """None for a URL such as s3://."""
    if fsspec.utils.get_protocol(str(path)) not in ("file", "local"):
        return None
    return Path(fsspec.core.strip_protocol(str(path)))


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning builds a checkpoint in memory, writes it to the system's temporary folder, and copies it
    over the old one if that is on another disk. This streams it to a name beside the old one, and renames it.
    """

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        if (file := local_path(path)) and storage_options is None:
            save_file(checkpoint, file)
        else:
            super().save_checkpoint({**checkpoint, FORMAT_KEY: FORMAT_VERSION}, path, storage_options)

    @override
    def remove_checkpoint(self, path: PathLike) -> None:
        if file := local_path(path):
            atomic.remove(file)
        else:
            super().remove_checkpoint(path)
