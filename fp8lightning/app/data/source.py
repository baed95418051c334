"""One source of data: files or a Hugging Face dataset, as a stream of records."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from fp8lightning.app.data.files import Listing, find_files, kind_of, suffix_of
from fp8lightning.app.data.layouts import Layouts
from fp8lightning.app.data.readers import ROWS_AT_ONCE, Document, Record, read, rows
from fp8lightning.app.errors import as_user_error, require
from fp8lightning.app.settings import SourceSettings

_LARGEST_METADATA = 2**20

Progress = Callable[[float], Any]


class Source:
    """The records that the settings name, without those of the files in `held_out`."""

    def __init__(self, settings: SourceSettings, key: str = "data.path", held_out: Listing | None = None):
        self.settings, self.layouts = settings, Layouts(settings)
        self.dataset: Any = _load_dataset(settings) if settings.name else None
        if self.dataset is None:
            self.listing = find_files(settings.path, key)
            self._keep_data_alone(held_out or Listing())
        else:
            self.listing = Listing([Path(file["filename"]) for file in self.dataset.cache_files])
        self.size = sum(file.stat().st_size for file in self.listing.files)

    def identity(self) -> list[Any]:
        """What changes whenever the records could."""
        # The change time catches an edit that keeps the size and restores the modification time.
        files = [
            (
                str(file.resolve()),
                file.name,
                (stat := file.stat()).st_size,
                stat.st_mtime_ns,
                stat.st_ctime_ns,
            )
            for file in self.listing.files
        ]
        if self.dataset is None:
            return files
        digest = hashlib.sha256(str(self.dataset.features).encode())
        for table in () if files else self._tables():  # a dataset in memory has only its content
            for batch in table.to_batches():
                digest.update(batch.serialize())
        return [files, self.settings.split, digest.hexdigest()]

    def records(self, advance: Progress) -> Iterator[Record | Document]:
        """Every record in order, telling `advance` of the bytes read."""
        if self.dataset is not None:
            for record in rows(self._tables(), f"data.name={self.settings.name}"):
                advance(self.size / len(self.dataset))
                yield record
        else:
            for path in self.listing.files:
                yield from self._read(path, advance)

    def _tables(self) -> Iterator[Any]:
        return self.dataset.with_format("arrow").iter(ROWS_AT_ONCE)

    def _read(self, path: Path, advance: Progress) -> Any:
        position = 0
        with path.open("rb") as raw, as_user_error(f"Cannot read {path}"):
            for number, record in enumerate(read(path, raw, self.settings, self.layouts.recognizes)):
                if (isinstance(record, Document) or number % ROWS_AT_ONCE == 0) and not raw.closed:
                    advance(raw.tell() - position)
                    position = raw.tell()
                yield record
        advance(path.stat().st_size - position)

    def _first_record(self, path: Path) -> Record | Document | None:
        with closing(self._read(path, lambda _: None)) as records:
            return next(records, None)

    def _keep_data_alone(self, held_out: Listing) -> None:
        """Leave out what only its content shows not to be training data."""
        listing, validation = self.listing, {file.resolve() for file in held_out.files}
        listing.leave_out([file for file in listing.files if file.resolve() in validation], "validation")
        for file in listing.files:
            require(
                file.resolve() not in validation, f"{file} is both training and validation data. Split it."
            )
        listing.left_out = {p: why for p, why in listing.left_out.items() if p.resolve() not in validation}
        if len(listing.files) == 1:
            return
        listing.leave_out(list(filter(self._is_metadata, listing.files)), "without a known column")
        texts = [file for file in listing.files if kind_of(file) == "text" and file not in listing.named]
        table = next((file for file in listing.files if kind_of(file) != "text"), None)
        first = self._first_record(table) if texts and table else None
        if isinstance(first, Record) and self.layouts.holds_examples(first):
            prose = [file for file in texts if not isinstance(self._first_record(file), Record)]
            listing.leave_out(prose, "plain text beside examples")

    def _is_metadata(self, file: Path) -> bool:
        if suffix_of(file) not in (".json", ".csv", ".tsv") or file.stat().st_size > _LARGEST_METADATA:
            return False
        first = self._first_record(file)
        return isinstance(first, Record) and not self.layouts.recognizes(first.columns)


def _load_dataset(settings: SourceSettings) -> Any:
    with as_user_error("data.name needs the datasets library", "Install it: pip install datasets"):
        from datasets import load_dataset
    advice = "Check data.name, data.subset and data.split."
    with as_user_error(f"Cannot load data.name={settings.name}", advice):
        return load_dataset(settings.name, settings.subset, split=settings.split)
