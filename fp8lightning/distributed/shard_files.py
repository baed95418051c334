"""Reading the files of `torch.distributed.checkpoint` without trusting that they are complete or harmless."""

import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata


class ShardReader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """torch reads `.metadata` as an unrestricted pickle, which would defeat `weights_only`."""
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()

    def checked_metadata(self) -> Metadata:
        """The metadata, if every file that it names is there in full."""
        metadata = self.read_metadata()
        ends: dict[str, int] = {}
        for item in metadata.storage_data.values():
            ends[item.relative_path] = max(ends.get(item.relative_path, 0), item.offset + item.length)
        for name, end in ends.items():
            file = Path(self.path, name)
            if not file.is_file() or file.stat().st_size < end:
                raise OSError(
                    f"{file} is missing or cut short. All ranks must save to one shared file system, "
                    "and a checkpoint folder must be copied in full"
                )
        return metadata


class _MetadataUnpickler(pickle.Unpickler):
    _ALLOWED = (
        ("torch", "Size"),
        ("torch.serialization", "_get_layout"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    )

    def find_class(self, module: str, name: str) -> Any:
        if "." not in name:
            is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
            is_path = module in ("pathlib", "pathlib._local") and name.endswith("Path")
            own = vars(dcp.metadata).get(name) if module == dcp.metadata.__name__ else None
            if (
                is_dtype
                or is_path
                or getattr(own, "__module__", "") == module
                or (module, name) in self._ALLOWED
            ):
                return super().find_class(module, name)
        raise pickle.UnpicklingError(
            f"The checkpoint's .metadata holds {module}.{name}, which has no place there."
        )
