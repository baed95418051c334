"""Sharing a corpus out between training and validation, as sequences."""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from fp8lightning.app.data.cache import Corpus
from fp8lightning.app.data.layouts import IGNORED
from fp8lightning.app.data.shuffle import shuffled
from fp8lightning.app.errors import require

_LEAST_PASSAGES = 16  # that validation text is drawn from
_PASSAGES_AT_ONCE = 2**16

# A sequence's tokens, and its labels: the same tokens, or IGNORED. The model shifts them.
# The first label of an example is IGNORED, and that of a stretch of documents is not.
Row = tuple[np.ndarray, np.ndarray]


class Sequences(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def count_tokens(self, index: int) -> int: ...

    def count_targets(self, index: int) -> int:
        """The labels that carry loss, which the first never does."""


class Windows:
    """Spans of tokens laid end to end and cut every `length` tokens."""

    def __init__(
        self, corpus: Corpus, starts: np.ndarray, stops: np.ndarray, length: int, whole: bool
    ) -> None:
        self.tokens, self.stops, self.length = corpus.tokens, stops, length
        self.ends = np.cumsum(stops - starts)  # of each span, once they are laid end to end
        self.total = int((stops - starts).sum())
        self.count = self.total // length if whole else math.ceil((self.total - 1) / length)

    def __len__(self) -> int:
        return max(0, self.count)

    def __getitem__(self, index: int) -> Row:
        position = index * self.length
        end, parts = min(position + self.length, self.total), []
        while position < end:
            span = self.ends.searchsorted(position, side="right")
            shift, stop = self.stops[span] - self.ends[span], min(end, self.ends[span])
            parts.append(self.tokens[position + shift : stop + shift])
            position = stop
        tokens = np.concatenate(parts, dtype=np.int64)
        return tokens, tokens

    def count_tokens(self, index: int) -> int:
        return min(self.length, self.total - index * self.length)

    def count_targets(self, index: int) -> int:
        return self.count_tokens(index) - 1

    def totals(self) -> tuple[int, int]:
        """The tokens and the targets of all sequences."""
        tokens = min(self.total, len(self) * self.length)
        return tokens, tokens - len(self)


class Examples:
    """The passages in `listed`, or all the others, each cut to `length` tokens."""

    def __init__(self, corpus: Corpus, listed: np.ndarray, length: int, others: bool) -> None:
        self.corpus, self.listed, self.length, self.others = corpus, listed, length, others
        assert corpus.targets is not None
        self.targets = corpus.targets
        self.others_before = listed - np.arange(len(listed))

    def __len__(self) -> int:
        return len(self.corpus.passages) - len(self.listed) if self.others else len(self.listed)

    def __getitem__(self, index: int) -> Row:
        span = self._span(index)
        tokens = self.corpus.tokens[span].astype(np.int64)
        labels = np.where(self.targets[span], tokens, IGNORED)
        labels[0] = IGNORED
        return tokens, labels

    def count_tokens(self, index: int) -> int:
        span = self._span(index)
        return int(span.stop - span.start)

    def count_targets(self, index: int) -> int:
        return int(self.targets[self._span(index)][1:].sum())

    def totals(self) -> tuple[int, int]:
        """The tokens and the targets of all sequences."""
        corpus, tokens, targets = self.corpus, 0, 0
        for first, part in in_parts(corpus):
            part = part[np.isin(first + np.arange(len(part)), self.listed, invert=self.others)]
            starts, stops = part["start"], np.minimum(part["stop"], part["start"] + self.length)
            tokens += int((stops - starts).sum())
            # Examples that follow one another uncut are counted in one read.
            gaps = np.flatnonzero(starts[1:] != stops[:-1])
            runs = zip(
                np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:]), strict=True
            )
            targets += sum(corpus.count_targets(int(start), int(stop)) for start, stop in runs)
        return tokens, targets

    def _span(self, index: int) -> slice:
        skipped = self.others_before.searchsorted(index, side="right")
        passage = self.corpus.passages[index + skipped if self.others else self.listed[index]]
        return slice(passage["start"], min(passage["stop"], passage["start"] + self.length))


def split(corpus: Corpus, label: str, length: int, validation_tokens: int) -> tuple[Sequences, Sequences]:
    """Training and validation sequences. No token is in both, nor is any copy of a held-out passage."""
    held, lengths = _hold_out(corpus, min(validation_tokens, math.ceil(len(corpus.tokens) / 10)))
    _, once = np.unique(corpus.passages["hash"][held], return_index=True)
    once.sort()
    training: Sequences
    validation: Sequences
    if corpus.targets is None:
        stops = np.asarray(corpus.passages["stop"][held])
        starts = stops - lengths
        training = Windows(corpus, np.append(0, stops), np.append(starts, len(corpus.tokens)), length, True)
        validation = Windows(corpus, starts[once], stops[once], length, False)
        needed = f"one sequence of data.seq_len={length} tokens. Add text, lower data.seq_len,"
    else:
        training = Examples(corpus, held, length, others=True)
        validation = Examples(corpus, held[once], length, others=False)
        needed = "one example. Add examples,"
        require(
            any((part["prompt"] < length).any() for _, part in in_parts(corpus)),
            f"Every prompt fills data.seq_len={length}, leaving no response to learn. Raise it.",
        )
    require(
        len(training),
        f"{label} is too little text: of its {len(corpus.tokens):,} tokens, "
        f"{lengths.sum():,} are validation or copies of it, and training needs {needed} "
        "or set validation.tokens=0.",
    )
    return training, validation


def all_of(corpus: Corpus, length: int) -> Sequences:
    if corpus.targets is None:
        return Windows(corpus, np.array([0]), np.array([len(corpus.tokens)]), length, whole=False)
    return Examples(corpus, np.empty(0, np.int64), length, others=True)


def _hold_out(corpus: Corpus, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """The passages that validation draws on, copies included, and how much of each one's end it takes.

    The choice ignores the run's seed, so that all runs on one corpus are judged on the same text.
    """
    count = len(corpus.passages)
    most = math.ceil(wanted / min(count, _LEAST_PASSAGES)) if corpus.targets is None else math.inf
    taken: dict[int, int] = {}
    for passage in _in_random_order(corpus):
        if wanted <= 0:
            break
        if (fingerprint := int(passage["hash"])) not in taken:
            taken[fingerprint] = int(min(passage["stop"] - passage["start"], most))
            wanted -= taken[fingerprint]
    hashes = np.array(list(taken), np.uint64)
    held = np.concatenate(
        [first + np.flatnonzero(np.isin(part["hash"], hashes)) for first, part in in_parts(corpus)]
    )
    return held, np.array(
        [taken[int(fingerprint)] for fingerprint in corpus.passages["hash"][held]], np.int64
    )


def _in_random_order(corpus: Corpus) -> Iterator[np.void]:
    for first, part in in_parts(corpus):
        for index in shuffled(first + np.arange(len(part)), len(corpus.passages), [0]):
            yield corpus.passages[int(index)]


def in_parts(corpus: Corpus) -> Iterator[tuple[int, np.ndarray]]:
    for first in range(0, len(corpus.passages), _PASSAGES_AT_ONCE):
        yield first, corpus.passages[first : first + _PASSAGES_AT_ONCE]
