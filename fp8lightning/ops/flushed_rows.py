"""Noticing that a few huge rows of a matrix leave the others no room under one scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.ops.fp8 import SMALLEST_NORMAL, scale_for

# A cast must keep most rows. Where the amax is beyond FP8's range, it must keep this many for each that it
# flushes: an input's huge rows may be masks, even if they are most of it, and then only the others matter.
KEPT_PER_FLUSHED = {"input": 31, "weight": 1, "gradient": 1}


def row_peaks(values: Tensor, length: int) -> Tensor:
    """The largest magnitude in each run of `length` entries of a row, as the cast kernel's tiles see them."""
    length = min(length, values.shape[1])
    if missing := -values.shape[1] % length:
        values = F.pad(values, (0, missing))
    runs = values.unflatten(1, (-1, length))
    return torch.maximum(runs.amax(2), -runs.amin(2)).float()  # `abs` would copy the matrix


def flushes_rows(peaks: Tensor, dtype: torch.dtype, role: str) -> Tensor:
    """Whether the scale for all `peaks` leaves too many that are not zero under the normal numbers.

    Such a row keeps two bits or fewer of its largest entry, and none of most others.
    """
    scale = scale_for(peaks.amax(), dtype)
    scaled, smallest_normal = peaks * scale, SMALLEST_NORMAL[dtype]
    flushed, kept = ((peaks > 0) & (scaled < smallest_normal)).sum(), (scaled >= smallest_normal).sum()
    return flushed * torch.where(scale < 1, KEPT_PER_FLUSHED[role], 1) > kept
