"""The order of training: which source each sequence comes from, and which of its sequences it is."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from fp8lightning.app.data.shuffle import shuffled
from fp8lightning.app.data.split import Row, Sequences


class Mixture:
    """Several sources' sequences under one index. With no weights, each counts by its size."""

    def __init__(self, parts: Sequence[Sequences], weights: Sequence[float] | None = None) -> None:
        self.parts = parts
        self.weights = [Fraction(str(weight)) for weight in weights or map(len, parts)]
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> Row:
        part, inner = self._locate(index)
        return part[inner]

    def count_tokens(self, index: int) -> int:
        part, inner = self._locate(index)
        return part.count_tokens(inner)

    def count_targets(self, index: int) -> int:
        part, inner = self._locate(index)
        return part.count_targets(inner)

    def _locate(self, index: int) -> tuple[Sequences, int]:
        number = int(self.starts.searchsorted(index, side="right")) - 1
        return self.parts[number], index - self.starts[number]

    def drawn(self, count: int) -> list[int]:
        """How many of a run's first `count` sequences each source gives.

        Each takes its share of what those before it leave, so one more sequence adds to exactly one source.
        """
        counts = []
        for number, weight in enumerate(self.weights):
            counts.append(int(count * weight / sum(self.weights[number:]) + Fraction(1, 2)))
            count -= counts[-1]
        return counts

    def indices(self, start: int, stop: int, seed: int | None) -> np.ndarray:
        """A run's sequences from `start` to `stop`. Each epoch of each source has its own order."""
        found = []
        for number, (first, last) in enumerate(zip(self.drawn(start), self.drawn(stop), strict=True)):
            size = len(self.parts[number])
            epochs, indices = np.divmod(np.arange(first, last), size)
            for epoch in np.unique(epochs) if seed is not None else ():
                key = [seed or 0, int(epoch), *[number] * bool(number)]
                indices[epochs == epoch] = shuffled(indices[epochs == epoch], size, key)
            found.append(self.starts[number] + indices)
        return np.concatenate(found)
