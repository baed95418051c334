"""Micro-batches. What a step holds depends on its number alone, not on ranks or accumulation."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from fp8lightning.app.data.layouts import IGNORED
from fp8lightning.app.data.mixture import Mixture
from fp8lightning.app.data.split import Row, Sequences

_STEPS_AHEAD = 2
_LENGTH_MULTIPLE = 16


class Batch(TypedDict):
    """Packed, or padded on the right, where a causal model cannot see it."""

    input_ids: Tensor  # [rows, length]
    labels: Tensor  # the same shape, unshifted
    attention_mask: NotRequired[Tensor]  # only if there is padding
    packed: NotRequired[dict[str, Any]]  # the model's other arguments, from `packed_inputs`
    tokens: int  # without padding
    targets: int  # the labels that count
    step_targets: int  # the same over the whole step, on every rank


@dataclass(frozen=True)
class Packing:
    """A micro-batch's sequences are laid end to end in one row, unless they are all of one length."""

    document_end: int | None = None  # the token after which a new document starts; None: no such borders


def packed_inputs(lengths: np.ndarray, shape: tuple[int, ...]) -> dict[str, Any]:
    """What keeps examples of these lengths apart, when they fill `input_ids` of this shape."""
    offsets = np.append(0, np.cumsum(lengths))
    positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    return {
        "position_ids": torch.from_numpy(positions.reshape(shape)),
        "packed_lengths": tuple(lengths.tolist()),
        "packed_offsets": torch.from_numpy(offsets.astype(np.int32)),
    }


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
    packing: Packing | None = None  # None: pad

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
        return [self._collate(part, step_targets) for part in self._my_parts(indices)]

    def _my_parts(self, indices: np.ndarray) -> list[np.ndarray]:
        count = self.ranks * self.accumulate
        if self.packing is None:
            return [indices[part::count] for part in range(self.rank, count, self.ranks)]
        # Ranks wait for each other, so each sequence, longest first, goes where there are fewest tokens.
        lengths = np.array([self.sequences.count_tokens(index) for index in indices], np.int64)
        loads, owners = np.zeros(count, np.int64), np.empty(len(indices), np.int64)
        for place in np.argsort(-lengths, kind="stable"):
            owners[place] = loads.argmin()
            loads[owners[place]] += lengths[place]
        return [indices[owners == part] for part in range(self.rank, count, self.ranks)]

    def _collate(self, indices: np.ndarray, step_targets: int) -> Batch:
        rows = [self.sequences[index] for index in indices]
        tokens, targets = (
            sum(len(row) for row, _ in rows),
            int(sum(map(self.sequences.count_targets, indices))),
        )
        if not targets:
            # Every rank must run every micro-batch. This one has a finite loss, and no weight.
            rows = [(np.zeros(2, np.int64), np.zeros(2, np.int64))]
        inputs = self._padded(rows) if self.packing is None else self._packed(rows, self.packing)
        counts = {"tokens": tokens, "targets": targets, "step_targets": step_targets}
        return self._pinned(inputs) | counts

    def _padded(self, rows: list[Row]) -> dict[str, Any]:
        lengths = np.array([len(row) for row, _ in rows])
        length = min(self.seq_len, math.ceil(lengths.max() / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE)
        both = np.zeros((2, len(rows), length), np.int64)
        both[1] = IGNORED
        for index, row in enumerate(rows):
            both[:, index, : len(row[0])] = row
        inputs: dict[str, np.ndarray] = {"input_ids": both[0], "labels": both[1]}
        if lengths.min() < length:
            inputs["attention_mask"] = np.arange(length) < lengths[:, None]
        return {name: torch.from_numpy(array) for name, array in inputs.items()}

    def _packed(self, rows: list[Row], packing: Packing) -> dict[str, Any]:
        input_ids, labels = (np.concatenate(column) for column in zip(*rows, strict=True))
        starts = np.cumsum([0, *(len(row) for row, _ in rows)])[:-1]
        is_start = np.zeros(len(input_ids), bool)
        if packing.document_end is not None:
            # The end-of-text token of an example's earlier reply is no border.
            in_text = np.concatenate([np.full(len(row), own[0] != IGNORED) for row, own in rows])
            is_start[1:] = ((input_ids == packing.document_end) & in_text)[:-1]
        is_start[starts], labels[starts] = True, IGNORED  # one sequence does not predict the next
        shape = (len(rows) if len({len(row) for row, _ in rows}) == 1 else 1, -1)
        lengths = np.diff(np.flatnonzero(is_start), append=len(input_ids))
        return {
            "input_ids": torch.from_numpy(input_ids.reshape(shape)),
            "labels": torch.from_numpy(labels.reshape(shape)),
            "packed": packed_inputs(lengths, shape),
        }

    def _pinned(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._pinned(item) for name, item in value.items()}
        if self.device.type != "cuda" or not isinstance(value, Tensor):
            return value
        with torch.cuda.device(self.device):  # else this thread would open a context on GPU 0
            return value.pin_memory()
