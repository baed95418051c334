"""Streaming the records of each type of file."""

import csv
import io
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, Any

import pyarrow
from pyarrow import ipc, parquet

from fp8lightning.app.data.files import COMPRESSIONS, kind_of, suffix_of
from fp8lightning.app.errors import UserError, require
from fp8lightning.app.settings import SourceSettings

MAX_RECORD_CHARACTERS = 16 * 2**20
MAX_ARRAY_BYTES = 2**30  # a JSON array is parsed whole
# A plain text file is one document of any size, read in pieces of about this many characters.
PIECE_CHARACTERS = 2**16
ROWS_AT_ONCE = 64
_TITLE_LINES = 10  # that may stand above a table's header
_OPENING_LINES = 16  # in which an indented array shows its first columns
_WORKBOOKS = (".xlsx", ".xls", ".ods")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Lines = Iterator[tuple[int, str]]
# Whether any of these column names is one that training reads.
Recognizer = Callable[[Iterable[str]], bool]


@dataclass(slots=True)
class Record:
    columns: dict[str, Any]
    where: str  # the file and line, for messages
    is_columnar: bool = False  # Arrow gives each object the fields of all the others, as nulls
    is_json: bool = False


@dataclass(slots=True)
class Document:
    """A document, or a piece of one."""

    text: str
    where: str = ""
    before: str = ""  # the piece that this one follows
    last: bool = True


def read(
    path: Path, raw: IO[bytes], source: SourceSettings, recognizes: Recognizer
) -> Iterator[Record | Document]:
    kind = kind_of(path)
    require(suffix_of(path) not in _WORKBOOKS, f"{path} is a workbook. Save its sheet as CSV in UTF-8.")
    is_pointer = raw.read(len(_LFS_POINTER)) == _LFS_POINTER
    require(not is_pointer, f"{path} is a Git LFS pointer, not the data. Fetch it: git lfs pull")
    raw.seek(0)
    if kind in ("parquet", "arrow"):
        return rows(_parquet_batches(raw) if kind == "parquet" else _arrow_batches(raw), str(path))
    lines = _lines(path, raw, source.encoding)
    if kind == "csv":
        return _read_table(path, _whole(path, lines), recognizes)
    lines = dropwhile(lambda line: line[1].isspace(), lines)
    start = list(islice(lines, _OPENING_LINES))
    first, lines = start[0][1].strip() if start else "", chain(start, lines)
    # JSON under any other name would teach the model its markup.
    opening = "".join(line.strip() for _, line in start) if first in ("[", "[{") else first
    is_json = opening.startswith(('{"', '[{"')) and recognizes(re.findall(r'"([^"\\]+)": ?["\[]', opening))
    if kind == "json" or is_json:
        if first.startswith("[") or first == "{":
            return _read_json_array(path, lines, start[0][0])
        return _read_json_lines(path, _whole(path, lines))
    return _read_text(path, lines, source.keep_blank_lines)


def require_size(characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise UserError(
            f"a record may hold {MAX_RECORD_CHARACTERS:,} characters, and this has more. "
            "Split it, or save it as a plain text file, which may have any size."
        )


def _lines(path: Path, raw: IO[bytes], encoding: str) -> Lines:
    """Numbered lines that end in a plain newline. One of over PIECE_CHARACTERS comes in parts."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression == "lzma":
        raw = lzma.LZMAFile(raw)  # noqa: SIM115  # closed with `text`
    elif compression:
        raw = pyarrow.CompressedInputStream(raw, compression)
    # Escaping bad bytes, and not raising at once, lets the message name their line.
    text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    number, is_whole = 1, True
    try:
        while line := text.readline(PIECE_CHARACTERS):
            if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                raise UnicodeError
            is_part = len(line) == PIECE_CHARACTERS
            line, is_whole = line.removeprefix("\ufeff") if is_whole else line, line.endswith("\n")
            yield number, line if is_whole or is_part else line + "\n"
            number += is_whole
    except UnicodeError:
        raise UserError(
            f"{path}, line {number}: this is not {encoding} text, or it holds a NUL. Save the file as "
            "UTF-8, or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
        ) from None
    finally:
        text.close()


def _whole(path: Path, lines: Lines) -> Lines:
    """The lines with their parts joined."""
    parts: list[str] = []
    for number, part in lines:
        if not parts and part.endswith("\n"):
            yield number, part
            continue
        parts.append(part)
        try:
            require_size(sum(map(len, parts)) - part.endswith("\n"))
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        if part.endswith("\n"):
            yield number, "".join(parts)
            parts = []
    if parts:
        yield number, "".join(parts)


def _read_text(path: Path, lines: Lines, keep_blank_lines: bool) -> Iterator[Document]:
    piece: list[str] = []
    before, size, previous = "", 0, 0
    for number, line in lines:
        is_blank = number != previous and line.isspace() and line.endswith("\n")
        if is_blank and not keep_blank_lines:
            continue
        if size >= PIECE_CHARACTERS * (1 + is_blank):
            yield (document := Document("".join(piece), f"{path}, line {previous}", before, last=False))
            piece, size, before = [], 0, document.text
        piece.append(line)
        size, previous = size + len(line), number
    if piece:
        text = "".join(piece)
        end = text.find("\n", len(text.rstrip())) + 1  # blank lines at a file's end separate nothing
        yield Document(text[: end or None], f"{path}, line {previous}", before)


def _read_json_lines(path: Path, lines: Lines) -> Iterator[Record]:
    for number, line in lines:
        if not line.isspace():
            yield _record(_parse_json(line.rstrip(), path, number), f"{path}, line {number}")


def _read_json_array(path: Path, lines: Lines, first_line: int) -> Iterator[Record]:
    too_large = (
        f"{path}: a JSON array is read whole, and may hold {MAX_ARRAY_BYTES:,} bytes. "
        "Save it as JSON Lines, which may have any size: jq -c '.[]'"
    )
    require(path.stat().st_size <= MAX_ARRAY_BYTES, too_large)
    content = bytearray()
    for _, line in lines:
        content += line.encode()
        require(len(content) <= MAX_ARRAY_BYTES, too_large)  # it may be compressed
    value = _parse_json(content, path, first_line)
    del content
    for number, row in enumerate(value if isinstance(value, list) else [value], start=1):
        yield _record(row, f"{path}, record {number}")


def _parse_json(text: str | bytearray, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)  # a tab typed inside a string is a tab
    except (ValueError, RecursionError) as error:
        line, reason = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UserError(
            f"{path}, line {line}: not JSON ({reason}). A file must hold one array of objects, "
            "or one whole object on each line."
        ) from None


def _record(row: Any, where: str) -> Record:
    if not isinstance(row, dict):
        raise UserError(f'{where}: a record must be an object, like {{"text": ...}} or {{"messages": ...}}.')
    return Record(row, where, is_json=True)


def _read_table(path: Path, lines: Lines, recognizes: Recognizer) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    start = [line for _, line in islice(lines, _TITLE_LINES + 1)]
    # Spreadsheets choose the delimiter by locale. The header is the first line that names a known column.
    delimiters = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
    headers = (
        (index, delimiter)
        for index in range(len(start))
        for delimiter in delimiters
        if _ends_in_header(start[: index + 1], delimiter, recognizes)
    )
    above, delimiter = next(headers, (0, delimiters[0]))
    is_spaced = f"{delimiter} " in "".join(start[above : above + 1])  # typed as `prompt, response`
    rest = chain(start[above:], (line for _, line in lines))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    where = f"{path}, line {above + 1}"
    try:
        header = next(reader, [])
        named = [name for name in header if name]
        require(len(set(named)) == len(named), f"{where}: two columns have the same name. Rename one.")
        while True:
            where = f"{path}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if cells == header or not any(map(str.strip, cells)):  # joined files repeat their header
                continue
            if len(cells) < len(named) or any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells stand under {len(header)} columns")
            yield Record(
                {name: cell for name, cell in zip(header, cells, strict=False) if name or cell}, where
            )
    except csv.Error as error:
        raise UserError(
            f"{where}: {error}. A cell that holds {delimiter!r}, a quote or a line break must stand in "
            "quotes, with its own quotes doubled."
        ) from None


def _ends_in_header(lines: list[str], delimiter: str, recognizes: Recognizer) -> bool:
    """A line above that is as full as the last is a row, so the last is one too."""
    *titles, header = (
        list(filter(str.strip, next(csv.reader([line], delimiter=delimiter)))) for line in lines
    )
    return recognizes(header) and all(len(title) < max(2, len(header)) for title in titles)


def _parquet_batches(raw: IO[bytes]) -> Iterator[Any]:
    # With a buffer, a row group of any size is read a page at a time.
    file = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
    return file.iter_batches(ROWS_AT_ONCE, use_threads=False)


def _arrow_batches(raw: IO[bytes]) -> Iterator[Any]:
    """Arrow has a file format, which Feather is, and a stream format, which `datasets` saves."""
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    if not is_file:
        return iter(ipc.open_stream(raw))
    file = ipc.open_file(raw)
    return map(file.get_batch, range(file.num_record_batches))


def rows(batches: Iterable[Any], name: str) -> Iterator[Record]:
    number = 0
    for batch in batches:
        for start in range(0, batch.num_rows, ROWS_AT_ONCE):
            for row in batch.slice(start, ROWS_AT_ONCE).to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield Record(row, f"{name}, row {number}", is_columnar=True)
