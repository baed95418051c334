"""Micro-batches. What a step holds depends on its number alone, not on ranks or accumulation."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from fp8lightning.app.data.layouts import IGNORED
from fp8lightning.app.data.mixture import Mixture
from fp8lightning.app.data.split import Sequences

_STEPS_AHEAD = 2
_LENGTH_MULTIPLE = 16


class Batch(TypedDict):
    """Padding is on the right, where a causal model cannot see it, so there is no attention mask."""

    input_ids: Tensor  # [sequences, length]
    labels: Tensor  # the same shape, unshifted
    tokens: int  # without padding
    targets: int  # the labels that count
    step_targets: int  # the same over the whole step, on every rank


@dataclass
class Batches:
    """One rank's micro-batches for `steps`, read and pinned ahead of their use."""

    sequences: Sequences
    steps: range
    batch_size: int
    seq_len: int
    rank: int = 0
    ranks: int = 1
    accumulate: int = 1
    seed: int | None = None  # None: in order
    epochs: int | None = None  # the last step may then be short
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def __len__(self) -> int:
        return len(self.steps) * self.accumulate

    def __iter__(self) -> Iterator[Batch]:
        ahead: deque[Future[list[Batch]]] = deque()
        with ThreadPoolExecutor(1) as reader:
            for step in self.steps:
                ahead.append(reader.submit(self._step, step))
                if len(ahead) > _STEPS_AHEAD:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()

    def _indices(self, step: int) -> np.ndarray:
        mixture = self.sequences if isinstance(self.sequences, Mixture) else Mixture([self.sequences])
        stop = min((step + 1) * self.batch_size, self.epochs * len(mixture) if self.epochs else math.inf)
        return mixture.indices(min(step * self.batch_size, int(stop)), int(stop), self.seed)

    def _step(self, step: int) -> list[Batch]:
        # Every rank counts the whole step's targets, which saves a collective.
        indices = self._indices(step)
        step_targets = int(sum(map(self.sequences.count_targets, indices)))
        mine = indices[self.rank :: self.ranks]
        return [self._collate(mine[part :: self.accumulate], step_targets) for part in range(self.accumulate)]

    def _collate(self, indices: np.ndarray, step_targets: int) -> Batch:
        rows = [self.sequences[index] for index in indices]
        tokens, targets = (
            sum(len(row) for row, _ in rows),
            int(sum(map(self.sequences.count_targets, indices))),
        )
        if not targets:
            # Every rank must run every micro-batch. This one has a finite loss, and no weight.
            rows = [(np.zeros(2, np.int64), np.zeros(2, np.int64))]
        longest = max(len(row) for row, _ in rows)
        length = min(self.seq_len, math.ceil(longest / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE)
        both = np.zeros((2, len(rows), length), np.int64)
        both[1] = IGNORED
        for index, row in enumerate(rows):
            both[:, index, : len(row[0])] = row
        input_ids, labels = self._pinned(torch.from_numpy(both))
        return Batch(
            input_ids=input_ids, labels=labels, tokens=tokens, targets=targets, step_targets=step_targets
        )

    def _pinned(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # else this thread would open a context on GPU 0
            return tensor.pin_memory()
