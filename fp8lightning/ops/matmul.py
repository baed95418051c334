"""The FP8 matmul. Its kernel is cuBLAS's."""

import torch
from torch import Tensor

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
    if a.rows.is_cuda:
        # cuBLASLt adds a bias for free, but only of the full width and to a 16-bit output.
        free_bias = None
        if bias is not None and dtype != torch.float32 and width == b.rows.shape[0]:
            free_bias, bias = bias.to(dtype, copy=True), None  # a copy is aligned; a view may not be
        product = torch._scaled_mm(
            a.rows, b.rows.t(), a.scale, b.scale, free_bias, out_dtype=dtype, use_fast_accum=fast_accum
        )
    else:
        with torch.autocast(a.rows.device.type, enabled=False):
            product = (decode(a.rows) @ decode(b.rows).t()).mul_(a.scale * b.scale)
    product = product[:height, :width]
    if bias is not None:
        product += bias
    return product.to(dtype).contiguous()
