"""Writing and removing files and folders so that a name only ever holds a complete one."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


def draft_of(path: Path) -> Path:
    """Where `path` is written until it is complete: beside it, since only there is a rename atomic."""
    return path.with_name(f".{path.name}.partial")


def previous_of(path: Path) -> Path:
    """Where a folder waits while it is replaced, on a file system that cannot swap two names."""
    return path.with_name(f"{path.stem}.being-replaced{path.suffix}")


def start_draft(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    delete(draft_of(path))
    return draft_of(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to. It becomes `path` if the body succeeds, and is deleted if not."""
    draft = start_draft(path)
    try:
        yield draft
        commit(path)
    finally:
        delete(draft)


def commit(path: Path) -> None:
    """Give the draft its name. Files in a draft folder must have been synced by whoever wrote them."""
    draft = draft_of(path)
    sync(draft)
    if not os.path.lexists(path) or (draft.is_file() and not _is_folder(path)):
        draft.replace(path)
    elif not _exchange(draft, path):
        remove(previous_of(path))
        path.rename(previous_of(path))
        draft.rename(path)
    sync(path.parent)
    delete(draft)
    remove(previous_of(path), via=draft)


def remove(path: Path, via: Path | None = None) -> None:
    if _is_folder(path):  # it must lose its name before it loses its first file
        path = path.rename(via or start_draft(path))
    delete(path)


def delete(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, if the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if rename is None:
        return False
    return rename(_CURRENT_FOLDER, os.fsencode(first), _CURRENT_FOLDER, os.fsencode(second), _EXCHANGE) == 0
