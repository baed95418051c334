"""The kernel of `ops.softmax`. A program walks along one row."""
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8lightning.ops.dispatch import launch
from fp8lightning.ops.kernels.common import Sample, dense, sample_like


@triton.jit
def _log_sum_exp(logits, out, N: tl.constexpr, BN: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * N
    peak, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, N, BN):
        cols = start + tl.arange(0, BN)
        values = tl.load(row + cols, mask=cols < N, other=-float("inf")).to(tl.float32)
        last_peak, peak = peak, tl.maximum(peak, tl.max(values))
        total = total * tl.exp(last_peak - peak) + tl.sum(tl.exp(values - peak))
    tl.store(out + tl.program_id(0), peak + tl.log(total))


def log_sum_exp(logits: Tensor) -> Tensor:
    height, width = logits.shape
    out = logits.new_empty(height, dtype=torch.float32)
    launch(
        _log_sum_exp,
        (height,),
        dense(logits),
        out,
        width,
        min(4096, triton.next_power_of_2(width)),
        num_warps=4,
    )
    return out


def sample_log_sum_exp(logits: Tensor) -> Sample:
    return (logits.shape[1], logits.dtype), lambda: (sample_like(logits, 3, logits.shape[1]),)
