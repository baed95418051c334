"""FP8 matrices: their formats, their scales and their layout in memory."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# The bits of each format's largest value as a float32: 448 and 57344.
LIMIT_BITS = {E4M3: 0x43E00000, E5M2: 0x47600000}
SMALLEST_NORMAL = {dtype: torch.finfo(dtype).tiny for dtype in (E4M3, E5M2)}

_E4M3_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(E4M3).float()


class FP8Tensor(NamedTuple):
    """A matrix in FP8: `data * scale`, and its transpose, `data_t * scale_t`.

    An FP8 matmul wants both operands contiguous along the inner size, and training multiplies each
    matrix along both of its sizes. So it is kept in up to two layouts, each padded with zeros to
    multiples of 16. A scale is a power of two, or NaN if the matrix held any non-finite value.
    """

    data: Tensor | None  # [height, width]
    scale: Tensor
    data_t: Tensor | None  # [width, height]
    scale_t: Tensor

    def t(self) -> "FP8Tensor":
        return FP8Tensor(self.data_t, self.scale_t, self.data, self.scale)

    def dequantized(self, rows: slice = slice(None)) -> Tensor:
        """Those rows of the padded matrix, in float32."""
        if self.data is not None:
            return to_float32(self.data[rows]) * self.scale
        assert self.data_t is not None
        return to_float32(self.data_t.t()[rows]) * self.scale_t


def transposed_only(data_t: Tensor | None, scale: Tensor) -> FP8Tensor:
    """What a backward pass gets back from the two tensors that its forward pass saved."""
    return FP8Tensor(None, scale, data_t, scale)


def to_float32(values: Tensor) -> Tensor:
    """`values.float()`, for which a CPU takes five times as long on E4M3 as for a table."""
    if values.dtype == E4M3 and values.is_cpu and not torch.compiler.is_compiling():
        return _E4M3_VALUES.index_select(0, values.view(torch.uint8).flatten().int()).view(values.shape)
    return values.float()


def padded(size: int) -> int:
    """The next size that an FP8 matmul accepts."""
    return (size + 15) // 16 * 16


def empty_padded(like: Tensor, height: int, width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((padded(height), padded(width)), dtype=dtype)


def pad_matrix(matrix: Tensor) -> Tensor:
    """`matrix` with zeros appended up to sizes that an FP8 matmul accepts."""
    height, width = matrix.shape
    if height % 16 == 0 and width % 16 == 0:
        return matrix
    return F.pad(matrix, (0, padded(width) - width, 0, padded(height) - height))


def scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest power of two by which `amax` can be multiplied and stay in `dtype`'s range."""
    exponent = (LIMIT_BITS[dtype] - amax.float().abs().view(torch.int32)) >> 23
    scale = ((exponent.clamp(max=126) + 127) << 23).view(torch.float32)
    return torch.where(amax.isfinite(), scale, torch.nan)


def quantize(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`values * scale` in FP8, saturating as a GPU's conversion does."""
    limit = torch.finfo(dtype).max
    return (values.float() * scale).clamp_(-limit, limit).to(dtype)
