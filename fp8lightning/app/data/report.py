"""What a run will learn from, in numbers: records, tokens, targets, truncations and epochs."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fp8lightning.app.data.cache import Corpus
from fp8lightning.app.data.prepare import Data, Part
from fp8lightning.app.data.split import Examples, Windows, in_parts
from fp8lightning.app.settings import Settings

_NAMES_SHOWN = 8
_BAR = 40


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a terminal does not act on them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def describe(data: Data, settings: Settings, steps: int, names: int | None = _NAMES_SHOWN) -> str:
    """`names` is how many of the files that were left out for one reason are listed."""
    size, epochs = len(data.training), settings.trainer["max_epochs"]
    sequences = min(steps * settings.data.batch_size, epochs * size if epochs else np.inf)
    lines = []
    for part, drawn in zip(data.parts, data.training.drawn(int(sequences)), strict=True):
        share = f", {drawn / sequences:.1%} of the run's sequences" if part.name else ""
        lines.append(f"Data: {part.name + ': ' if part.name else ''}{part.settings.label}{share}")
        facts = [*_counts(part, settings.data.seq_len), *_left_out(part.left_out, names)]
        facts.insert(1, ("epochs", f"{drawn / len(part.training):.3g}, in {steps:,} steps"))
        lines += [f"  {name:<12}{fact}" for name, fact in facts]
    return printable("\n".join(lines))


def _counts(part: Part, length: int) -> Iterator[tuple[str, str]]:
    yield "training", _size(part.training)
    own = part.validation_corpus
    note = ""
    if own:
        hashes = own.passages["hash"]
        copies = sum(int(np.isin(passages["hash"], hashes).sum()) for _, passages in in_parts(part.corpus))
        note = f"; {copies:,} training records are copies of them" if copies else ""
    elif part.corpus.targets is not None:
        copies = len(part.corpus.passages) - len(part.training) - len(part.validation)
        note = f"; {copies:,} copies of them are kept out of training" if copies else ""
    yield "validation", _size(part.validation) + note if len(part.validation) else "none"
    yield from _reading(part.corpus, length)
    for name, fact in _reading(own, length) if own else ():
        yield name, f"of validation: {fact}"


def _size(sequences: object) -> str:
    assert isinstance(sequences, Examples | Windows)
    tokens, targets = sequences.totals()
    unit = "examples" if isinstance(sequences, Examples) else "sequences"
    return f"{len(sequences):,} {unit}, {tokens:,} tokens, {targets:,} targets"


def _reading(corpus: Corpus, length: int) -> Iterator[tuple[str, str]]:
    if tally := corpus.tally:
        notes = {"blank and left out": tally.blank, "empty replies": tally.empty_replies}
        yield (
            "records",
            "; ".join([f"{tally.records:,}", *(f"{n:,} {what}" for what, n in notes.items() if n)]),
        )
        if tally.skipped:
            yield "skipped", f"{tally.skipped:,} bad records. The first: {tally.first_skipped}"
        if tally.unused:
            yield "not used", ", ".join(f"{name:.40} ({count:,})" for name, count in tally.unused.items())
    else:
        yield "records", f"not read again: the run keeps the tokens that it began with, in {corpus.folder}"
    if corpus.targets is not None:
        cut = empty = lost = 0
        for _, passages in in_parts(corpus):
            excess = np.maximum(0, passages["stop"] - passages["start"] - length)
            cut, lost = cut + int(np.count_nonzero(excess)), lost + int(excess.sum())
            empty += int((passages["prompt"] >= length).sum())
        details = f", {empty:,} before their response; {lost:,} tokens are lost" if cut else ""
        yield "truncated", f"{cut:,} of {len(corpus.passages):,} examples at data.seq_len={length}{details}"


def _left_out(files: dict[Path, str], most: int | None) -> Iterator[tuple[str, str]]:
    for reason in dict.fromkeys(files.values()):
        names = [str(path) for path, why in files.items() if why == reason]
        more = f" and {len(names) - most:,} more" if most and len(names) > most else ""
        yield "left out", f"{reason}: {', '.join(names[:most])}{more}"


def histogram(corpus: Corpus) -> str:
    """How many examples or documents have each length, by powers of two."""
    counts = np.zeros(64, np.int64)
    for _, passages in in_parts(corpus):
        lengths = np.maximum(1, passages["stop"] - passages["start"])
        counts += np.bincount(np.ceil(np.log2(lengths)).astype(int), minlength=len(counts))
    used = np.flatnonzero(counts)
    return "\n".join(
        f"  {2**power // 2 + 1:>9,} to {2**power:<9,} {counts[power]:>11,} "
        f"{'#' * int(np.ceil(_BAR * counts[power] / counts.max()))}".rstrip()
        for power in range(int(used[0]), int(used[-1]) + 1)
    )
