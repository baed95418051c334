"""Streaming records from text, JSON Lines and Parquet files, and from Hugging Face datasets."""

import io
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow
from pyarrow import parquet

from fp8lightning.app.data.files import COMPRESSIONS, find_files, kind_of
from fp8lightning.app.errors import UserError, as_user_error, require
from fp8lightning.app.settings import DataSettings

MAX_RECORD_CHARACTERS = 16 * 2**20
# A plain text file is one document of any size, read in pieces of about this many characters.
PIECE_CHARACTERS = 2**16
_ROWS_AT_ONCE = 64
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Progress = Callable[[float], Any]


@dataclass(eq=False)
class Record:
    values: list[Any]  # one for each of data.columns
    where: str  # the file and line, for messages
    first: bool = True  # whether it starts its document
    last: bool = True  # and ends it


class Source:
    """The records that the settings name. `files` is what they are read from."""

    def __init__(self, data: DataSettings) -> None:
        self.data = data
        self.dataset = _load_dataset(data) if data.name else None
        if self.dataset is None:
            self.files = find_files(data)
        else:
            self.files = [Path(file["filename"]) for file in self.dataset.cache_files]
        self.size = sum(file.stat().st_size for file in self.files)

    def records(self, advance: Progress) -> Iterator[Record]:
        """Every record in order, telling `advance` of the bytes read."""
        if self.dataset is not None:
            name = f"data.name={self.data.name}"
            _require_columns(self.dataset.column_names, self.data, name)
            size_of_row = self.size / max(1, len(self.dataset))
            batches = self.dataset.select_columns(self.data.columns).with_format("arrow").iter(_ROWS_AT_ONCE)
            yield from _rows(batches, self.data, name, lambda rows: advance(rows * size_of_row))
            return
        for path in self.files:
            with path.open("rb") as raw, as_user_error(f"Cannot read {path}"):
                position = 0
                for record in _READERS[kind_of(path)](path, raw, self.data):
                    if not raw.closed:
                        advance(raw.tell() - position)
                        position = raw.tell()
                    yield record
            advance(path.stat().st_size - position)


def _load_dataset(data: DataSettings) -> Any:
    with as_user_error("data.name needs the datasets library", "Install it: pip install datasets"):
        from datasets import load_dataset
    with as_user_error(f"Cannot load data.name={data.name}", "Check data.name, data.subset and data.split."):
        return load_dataset(data.name, data.subset, split=data.split)


def _lines(path: Path, raw: IO[bytes], encoding: str, longest: int) -> Iterator[tuple[int, str]]:
    """Numbered lines that end in a plain newline. One of over `longest` characters comes in parts."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression == "lzma":
        raw = lzma.LZMAFile(raw)  # noqa: SIM115  # closed with `text`
    elif compression:
        raw = pyarrow.CompressedInputStream(raw, compression)
    # Escaping bad bytes, and not raising at once, lets the message name their line.
    text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    number = 1
    try:
        while line := text.readline(longest):
            if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                raise UnicodeError
            is_whole = line.endswith("\n")
            yield number, line.removeprefix("\ufeff") + ("" if is_whole or len(line) == longest else "\n")
            number += is_whole
    except UnicodeError:
        raise UserError(
            f"{path}, line {number}: this is not {encoding} text, or it holds a NUL. Save the file as "
            "UTF-8, or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
        ) from None
    finally:
        text.close()


def _read_text(path: Path, raw: IO[bytes], data: DataSettings) -> Iterator[Record]:
    piece: list[str] = []
    size, first, previous = 0, True, 0
    for number, line in _lines(path, raw, data.encoding, PIECE_CHARACTERS):
        if not data.keep_blank_lines and number != previous and line.isspace() and line.endswith("\n"):
            continue
        if size >= PIECE_CHARACTERS:
            yield Record(["".join(piece)], f"{path}, line {previous}", first, last=False)
            piece, size, first = [], 0, False
        piece.append(line)
        size, previous = size + len(line), number
    if piece:
        yield Record(["".join(piece)], f"{path}, line {previous}", first)


def _read_json_lines(path: Path, raw: IO[bytes], data: DataSettings) -> Iterator[Record]:
    for number, line in _lines(path, raw, data.encoding, MAX_RECORD_CHARACTERS + 1):
        where = f"{path}, line {number}"
        require_size(len(line) - line.endswith("\n"), where)
        if line.isspace():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{where}: not JSON ({reason}). Each line must be one whole object.") from None
        require(
            isinstance(row, dict), f'{where}: each line must be one object, like {{"{data.column}": ...}}.'
        )
        _require_columns(row, data, where)
        yield Record([row[column] for column in data.columns], where)


def _read_parquet(path: Path, raw: IO[bytes], data: DataSettings) -> Iterator[Record]:
    # With a buffer, a row group of any size is read a page at a time.
    file = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
    _require_columns(file.schema_arrow.names, data, str(path))
    return _rows(file.iter_batches(_ROWS_AT_ONCE, columns=data.columns, use_threads=False), data, str(path))


def _rows(
    batches: Iterable[Any], data: DataSettings, name: str, advance: Progress | None = None
) -> Iterator[Record]:
    number = 0
    for batch in batches:
        for row in batch.to_pylist():
            number += 1
            yield Record([row[column] for column in data.columns], f"{name}, row {number}")
        if advance:
            advance(batch.num_rows)


def _require_columns(present: Iterable[str], data: DataSettings, where: str) -> None:
    for column in data.columns:
        if column not in present:
            key = "data.column" if column == data.column else "data.prompt_column"
            raise UserError(
                f"{where}: no column {column!r} among {list(present)}. Name one with {key}=..., "
                "or choose data=text, data=chat or data=prompt_response."
            )


def require_size(characters: int, where: str) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise UserError(
            f"{where}: a record may hold {MAX_RECORD_CHARACTERS:,} characters, and this has more. "
            "Split it, or save it as a plain text file, which may have any size."
        )


_READERS = {"text": _read_text, "jsonl": _read_json_lines, "parquet": _read_parquet}
