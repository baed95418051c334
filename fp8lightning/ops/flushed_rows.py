"""Noticing that a few huge rows of a matrix leave the others no room under one scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.ops.fp8 import SMALLEST_NORMAL, scale_for


def row_peaks(values: Tensor, length: int) -> Tensor:
    """The largest magnitude in each run of `length` entries of a row, as the cast kernel's tiles see them."""
    length = min(length, values.shape[1])
    if missing := -values.shape[1] % length:
        values = F.pad(values, (0, missing))
    runs = values.unflatten(1, (-1, length))
    return torch.maximum(runs.amax(2), -runs.amin(2)).float()  # `abs` would copy the matrix


def flushes_most(peaks: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether the scale for all `peaks` leaves most of those that are not zero under the normal numbers.

    Such a row keeps two bits or fewer of its largest entry, and none of most others.
    """
    scaled, smallest_normal = peaks * scale_for(peaks.amax(), dtype), SMALLEST_NORMAL[dtype]
    return ((peaks > 0) & (scaled < smallest_normal)).sum() > (scaled >= smallest_normal).sum()
