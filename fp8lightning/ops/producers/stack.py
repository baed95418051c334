"""A matrix as it is, or up to three that are stacked, as the weights of q, k and v are."""
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Hashable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops.jit import jit
from fp8lightning.ops.launch import dense
from fp8lightning.ops.producers.base import Inputs, Producer, inside, load_tile


@jit
def _stack(arguments, rows, cols, M, N):
    a, b, c, b_start, c_start = arguments
    mask = inside(rows, cols, M, N)
    if arguments[1] is None:
        values = load_tile(a, rows, cols, N, mask)
    else:
        values = load_tile(a, rows, cols, N, mask & (rows < b_start)[:, None])
        values += load_tile(
            b, rows - b_start, cols, N, mask & ((rows >= b_start) & (rows < c_start))[:, None]
        )
        if arguments[2] is not None:
            values += load_tile(c, rows - c_start, cols, N, mask & (rows >= c_start)[:, None])
    return (values,)


class Stack(Producer):
    function = staticmethod(_stack)
    is_exact = True

    def values(self, inputs: Inputs) -> Tensor:
        return (torch.cat(list(inputs)) if len(inputs) > 1 else inputs[0]).float()

    def shape(self, inputs: Inputs) -> tuple[int, int]:
        if len(inputs) == 1:
            return inputs[0].shape
        return sum([part.shape[0] for part in inputs]), inputs[0].shape[1]

    def for_rows(self, inputs: Inputs, rows: slice) -> Inputs:
        starts = accumulate((len(part) for part in inputs), initial=0)
        return [
            part[max(0, rows.start - start) : max(0, rows.stop - start)]
            for part, start in zip(inputs, starts, strict=False)
        ]

    def variant(self, inputs: Inputs) -> Hashable:
        return inputs[0].dtype if len(inputs) == 1 else super().variant(inputs)

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        if len(inputs) == 1:
            return dense(inputs[0]), None, None, 0, 0
        a, b, c = *map(dense, inputs[:2]), dense(inputs[2]) if len(inputs) > 2 else None
        return a, b, c, a.shape[0], a.shape[0] + b.shape[0]


STACK = Stack("stack")
