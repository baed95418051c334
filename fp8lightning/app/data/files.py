"""Finding the files that data.path names."""

import glob
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from fp8lightning.app.errors import require
from fp8lightning.app.settings import DataSettings

# Suffixes, and the names that pyarrow and Python give their formats.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd", ".zstd": "zstd"}
KINDS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
}
# Read as plain text, these would train the model on their markup.
_TABLES = (".csv", ".tsv", ".arrow")


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in COMPRESSIONS else name.suffix


def kind_of(path: Path) -> str:
    return KINDS.get(_suffix(path), "text")


def find_files(data: DataSettings) -> list[Path]:
    """Each file once, in an order that depends only on the names."""
    if data.path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    entries = data.path if isinstance(data.path, list) else [data.path]
    by_target: dict[Path, Path] = {}
    for entry in entries:
        for file in _expand(str(entry)):
            by_target.setdefault(file.resolve(), file)
    for file in by_target.values():
        require(file.is_file(), f"{file} is not a regular file. Save the text to one.")
        require(_suffix(file) not in _TABLES, f"{file} is a table. Save it as JSON Lines or Parquet.")
        require(
            data.format == "text" or kind_of(file) != "text",
            f"{file} is plain text, and data={data.format} needs JSON Lines or Parquet.",
        )
    return list(by_target.values())


def _expand(entry: str) -> list[Path]:
    path = Path(entry).expanduser()
    # Path.glob takes no absolute pattern.
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    require(matches, f"data.path: {path.absolute()} does not exist and matches no file.")
    files = [file for match in matches for file in (_in_folder(match) if match.is_dir() else [match])]
    require(
        files,
        f"data.path: {path} holds no {', '.join(KINDS)} file. "
        f"For other text, give a glob such as '{path}/**/*.py'.",
    )
    return files


def _in_folder(folder: Path) -> list[Path]:
    """A folder's data files. Beside records, a README is not data."""
    files = [file for file in _walk(folder) if _suffix(file) in KINDS]
    has_records = any(kind_of(file) != "text" for file in files)
    return [file for file in files if not (has_records and file.name.lower().startswith("readme."))]


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()  # links may form a loop
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(Path(parent).resolve())
        visible = (name for name in folders if not name.startswith("."))
        folders[:] = sorted(name for name in visible if Path(parent, name).resolve() not in seen)
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
