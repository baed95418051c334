"""The kernel of `ops.accumulate`."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from fp8lightning.ops.dispatch import launch
from fp8lightning.ops.kernels.common import Sample, dtypes_of, sample_like

_BLOCK = 2048


@triton.jit(do_not_specialize=["sixteens"])
def _add_into(total, part, sixteens, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < sixteens.to(tl.int64) * 16
    values = tl.load(total + at, mask=inside).to(tl.float32) + tl.load(part + at, mask=inside).to(tl.float32)
    tl.store(total + at, values.to(total.dtype.element_ty), mask=inside)


def _is_regular(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == tensor.numel() % 16 == 0


def add_into(total: Tensor, part: Tensor) -> Tensor:
    if total.numel() < _BLOCK or not (_is_regular(total) and _is_regular(part)):
        return total.add_(part)
    launch(
        _add_into,
        (triton.cdiv(total.numel(), _BLOCK),),
        total,
        part,
        total.numel() // 16,
        _BLOCK,
        num_warps=8,
    )
    return total


def sample_add_into(total: Tensor, part: Tensor) -> Sample:
    size = 2 * _BLOCK + 16
    return dtypes_of(total, part), lambda: (sample_like(total, size), sample_like(part, size, seed=1))
