"""Rotary position embedding."""

import torch
from torch import Tensor

from fp8lightning.ops.dispatch import op


@op("rope")
def rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool) -> Tensor:
    """Rotate x [batch, length, heads, size] into `out`, which may be x itself or a slice of more heads.

    `cos` and `sin` are [batch or 1, length, size]. `backward` applies the transpose, for gradients.
    """
    low, high = x.float().chunk(2, dim=-1)
    (cos_low, cos_high), (sin_low, sin_high) = (t.float()[:, :, None].chunk(2, dim=-1) for t in (cos, sin))
    if backward:
        sin_low, sin_high = -sin_high, -sin_low
    return out.copy_(torch.cat((low * cos_low - high * sin_low, high * cos_high + low * sin_high), dim=-1))
