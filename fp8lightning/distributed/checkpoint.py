"""Lightning checkpoints as one file, or as a folder of shards that loads on any number of ranks.

A folder holds the sharded tensors in the format of `torch.distributed.checkpoint`, and the rest of the
checkpoint in `checkpoint.pt`, where each of those tensors is replaced by a reference to its key.
"""

import copy
import warnings
import zipfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor

from fp8lightning.distributed import atomic
from fp8lightning.distributed.shard_files import ShardReader
from fp8lightning.formats import check_version
from fp8lightning.optim.shards import local

FORMAT_KEY, FORMAT_VERSION = "fp8lightning_format_version", 1
_REST, _REFERENCE = "checkpoint.pt", "fp8lightning_sharded_tensor"

type Checkpoint = dict[str, Any]
type PathLike = str | Path


def save_file(checkpoint: Checkpoint, path: PathLike) -> None:
    try:
        with atomic.replacing(Path(path)) as draft, draft.open("wb") as file:
            torch.save({**checkpoint, FORMAT_KEY: FORMAT_VERSION}, file)
    except (OSError, RuntimeError) as error:
        raise _not_saved(path, error) from error


def save_sharded(checkpoint: Checkpoint, path: PathLike) -> None:
    """On all ranks. Each writes its shards, and rank 0 the rest. If one fails, all raise."""
    path, draft = Path(path), atomic.draft_of(Path(path))
    tensors: dict[str, Tensor] = {}
    keys: dict[Hashable, str] = {}

    def refer(value: Any, key: str) -> Any:
        if not isinstance(value, DTensor):
            return value
        part = local(value)  # tied weights are stored once
        key = keys.setdefault((part.untyped_storage()._cdata, part.storage_offset(), value.shape), key)
        tensors[key] = value
        return {_REFERENCE: key}

    def finish() -> None:
        ShardReader(draft).checked_metadata()
        save_file(rest, draft / _REST)
        atomic.commit(path)

    rest = map_values(checkpoint, refer)
    try:
        _on_rank_zero(lambda: atomic.start_draft(path).mkdir())
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(draft))
        _on_rank_zero(finish)
    except (dcp.CheckpointException, OSError) as error:
        if dist.get_rank() == 0:
            atomic.delete(draft)
        causes = [cause for cause, _ in getattr(error, "failures", {}).values()]
        raise _not_saved(path, causes[0] if causes else error) from error


def load_whole(path: PathLike, weights_only: bool | None = True, *, model_only: bool = False) -> Checkpoint:
    """A file or a folder as one ordinary Lightning checkpoint, on the CPU. It needs no process group.

    `model_only` leaves out the optimizers' state.
    """
    return load(
        path, lambda shape, dtype: torch.empty(shape, dtype=dtype, device="cpu"), weights_only, model_only
    )


def load(
    path: PathLike,
    allocate: Callable[[torch.Size, torch.dtype], Tensor],
    weights_only: bool | None,
    model_only: bool = False,
) -> Checkpoint:
    """Read each sharded tensor into what `allocate` returns: a full tensor, or a DTensor for some rows.

    A single file is mapped into memory instead, so that taking some rows reads only those.
    """
    path = locate(path)
    file = path / _REST if path.is_dir() else path
    if not file.is_file():
        raise ValueError(f"{path} is a folder, but no checkpoint of FP8FSDPStrategy: it has no {_REST}.")
    checkpoint = torch.load(
        file, map_location="cpu", weights_only=weights_only, mmap=zipfile.is_zipfile(file)
    )
    check_version(str(path), checkpoint.get(FORMAT_KEY, FORMAT_VERSION), FORMAT_VERSION)
    if model_only:
        checkpoint.pop("optimizer_states", None)
    if file == path:
        return checkpoint

    reader = ShardReader(path)
    metadata = reader.checked_metadata()
    tensors: dict[str, Tensor] = {}

    def resolve(value: Any, _: str) -> Any:
        if not _is_reference(value):
            return value
        key = value[_REFERENCE]
        if key not in tensors:
            stored = metadata.state_dict_metadata[key]
            assert isinstance(stored, TensorStorageMetadata)
            tensors[key] = allocate(stored.size, stored.properties.dtype)
        return tensors[key]

    checkpoint = map_values(checkpoint, resolve)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return checkpoint


def locate(path: PathLike) -> Path:
    """`path`, or its predecessor if a kill came in the middle of replacing it."""
    for candidate in (Path(path), atomic.previous_of(Path(path))):
        if candidate.exists():
            return candidate
    raise FileNotFoundError(f"There is no checkpoint at {path}.")


def map_values(tree: Any, change: Callable[[Any, str], Any], key: str = "") -> Any:
    """A copy of nested dicts and lists, with `change(value, dotted key)` in place of each other value."""
    if isinstance(tree, dict) and not _is_reference(tree):
        mapped = copy.copy(tree)  # keeps the class, and a state_dict's `_metadata`
        for name, value in tree.items():
            mapped[name] = map_values(value, change, f"{key}.{name}" if key else str(name))
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(map_values(value, change, f"{key}.{index}") for index, value in enumerate(tree))
    return change(tree, key)


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and _REFERENCE in value


def _not_saved(path: PathLike, error: BaseException) -> OSError:
    # A write can fail while torch writes, while it closes its archive, or as the file is flushed. Torch may
    # report the first two as a RuntimeError, raised while it handles the system's error.
    cause = error.__context__ if isinstance(error, RuntimeError) and error.__context__ else error
    return OSError(f"Could not save {path}: {cause}. Earlier checkpoints are untouched.")


def _on_rank_zero(action: Callable[[], None]) -> None:
    failure: list[str | None] = [None]
    if dist.get_rank() == 0:
        try:
            action()
        except Exception as error:
            failure[0] = str(error.__cause__ or error)
    dist.broadcast_object_list(failure, src=0)
    if failure[0] is not None:
        raise OSError(failure[0])
