"""Adding a gradient to a sum of another dtype, for which torch's own GPU kernels are not vectorized."""
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops.dispatch import agrees_on, dtypes_of, op, sample_like
from fp8lightning.ops.jit import jit, tl
from fp8lightning.ops.launch import Launcher, dense
from fp8lightning.ops.tiles import TILES


@jit
def _accumulate(total, part, factor, sixteens, OVERWRITE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < sixteens.to(tl.int64) * 16
    values = tl.load(part + at, mask=mask).to(tl.float32)
    if factor is not None:
        values *= tl.load(factor)
    if not OVERWRITE:
        values += tl.load(total + at, mask=mask).to(tl.float32)
    tl.store(total + at, values.to(total.dtype.element_ty), mask=mask)


def _accumulated(total: Tensor, part: Tensor, factor: Tensor | None, overwrite: bool) -> Tensor:
    # A factor with no dimensions would first be rounded to part's dtype.
    part = part if factor is None else part * factor.view(1)
    return total.copy_(part) if overwrite else total.add_(part)


def _is_regular(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == tensor.numel() % 16 == 0


def _kernel(launch: Launcher, total: Tensor, part: Tensor, factor: Tensor | None, overwrite: bool) -> Tensor:
    size, tile = total.numel(), TILES["accumulate"]
    if size < tile.width or not (_is_regular(total) and _is_regular(part)):
        return _accumulated(total, part, factor, overwrite)
    launch(
        "accumulate", _accumulate, (-(-size // tile.width), 1, 1), tile.warps,
        total, part, None if factor is None else dense(factor), size // 16, overwrite, tile.width,
    )  # fmt: skip
    return total


def _sample(total: Tensor, part: Tensor, factor: Tensor | None, overwrite: bool) -> tuple[Any, ...]:
    size = 2 * TILES["accumulate"].width + 16
    factor = None if factor is None else torch.full_like(factor, 0.3)
    return sample_like(total, size), sample_like(part, size, seed=1), factor, overwrite


_accumulate_op = op(_kernel, lambda *args: (args[3], dtypes_of(*args)), agrees_on(_sample))(_accumulated)


def add_into(total: Tensor, part: Tensor, factor: Tensor | None = None) -> None:
    """`total += part * factor`, for tensors of one shape and a float32 scalar."""
    _accumulate_op(total, part, factor, False)


def scaled(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`values * factor` as `dtype`, in one pass."""
    return _accumulate_op(torch.empty_like(values, dtype=dtype), values, factor, True)
