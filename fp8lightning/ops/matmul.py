"""The FP8 matmul. Its kernel is cuBLAS's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.ops.dispatch import is_dry_run
from fp8lightning.ops.fp8 import Cast, decode


def scaled_matmul(
    a: Cast,
    b: Cast,
    shape: tuple[int, int],
    dtype: torch.dtype,
    fast_accum: bool,
    bias: Tensor | None = None,
) -> Tensor:
    """`a @ b.T + bias` from the operands' rows, cut from its padded size down to `shape`."""
    assert a.rows is not None and b.rows is not None
    height, width = shape
    if bias is not None:
        bias = F.pad(bias, (0, b.rows.shape[0] - bias.shape[0]))  # a copy, and so aligned as cuBLASLt wants
    if a.rows.is_cuda or is_dry_run():
        free_bias = None
        if bias is not None and dtype != torch.float32:  # cuBLASLt adds it only to a 16-bit output
            free_bias, bias = bias.to(dtype), None
        product = torch._scaled_mm(
            a.rows, b.rows.t(), a.scale, b.scale, free_bias, out_dtype=dtype, use_fast_accum=fast_accum
        )
    else:
        with torch.autocast(a.rows.device.type, enabled=False):
            product = (decode(a.rows) @ decode(b.rows).t()).mul_(a.scale * b.scale)
    if bias is not None:
        product += bias
    return product[:height, :width].to(dtype).contiguous()
