"""Averaging gradients over ranks, in the communication dtype that was asked for.

Tensors are sent packed as `(ranks, width)`: row r holds what is meant for rank r, each tensor in its own
columns. Sums are decoded to fp32, so the communication dtype rounds only what is sent.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.distributed.scaling import amaxes, fp16_scale
from fp8lightning.ops.fp8 import quantize, scale_for
from fp8lightning.optim.shards import rows_on_rank, rows_per_rank

FP8 = torch.float8_e4m3fn
FP8_BLOCK = 32  # FP8 values that share a one-byte scale
_MANTISSA_BITS = 23  # of fp32, whose exponent field is that byte


def all_gather(output: Tensor, part: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_gather_into_tensor(output.view(-1), part.view(-1), group=group)


def _reduce_scatter(packed: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = packed.new_empty(packed.shape[1])
    dist.reduce_scatter_tensor(total, packed.view(-1), group=group)
    return total


class Reducer:
    """Means over one process group. Every rank must pass tensors of the same shapes, in the same order."""

    def __init__(self, dtype: torch.dtype, group: dist.ProcessGroup) -> None:
        self.dtype, self.group, self.ranks = dtype, group, group.size()

    def scatter_mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """This rank's rows of each tensor's mean."""
        if self.ranks == 1:
            return list(tensors)
        widths = [rows_per_rank(len(t), self.ranks) * t.shape[1:].numel() for t in tensors]
        packed, columns, scales = self._pack(tensors, widths)
        total = self._sum_fp8(packed) if self.dtype == FP8 else _reduce_scatter(packed, self.group)
        means = []
        for tensor, column, scale in zip(tensors, columns, scales, strict=True):
            rows = len(rows_on_rank(len(tensor), self.ranks, self.group.rank()))
            shape = torch.Size((rows, *tensor.shape[1:]))
            means.append(self._mean(total[column][: shape.numel()], scale).view(shape))
        return means

    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean, the same bits on every rank."""
        widths = [rows_per_rank(tensor.numel(), self.ranks) for tensor in tensors]
        packed, columns, scales = self._pack(tensors, widths)
        if self.dtype == FP8:
            part = _encode(self._sum_fp8(packed))
            parts = part.new_empty(self.ranks, len(part))
            all_gather(parts, part, self.group)
            packed = _decode(parts)
        else:
            dist.all_reduce(packed, group=self.group)
        for tensor, width, column, scale in zip(tensors, widths, columns, scales, strict=True):
            mean = self._mean(packed[:, column][:, :width], scale)
            tensor.copy_(mean.reshape(-1)[: tensor.numel()].view(tensor.shape))

    def _pack(
        self, tensors: Sequence[Tensor], widths: list[int]
    ) -> tuple[Tensor, list[slice], Sequence[Tensor | None]]:
        # No FP8 block spans two tensors, whose sizes may be decades apart.
        spans = [w + -w % FP8_BLOCK for w in widths] if self.dtype == FP8 else widths
        columns = [slice(*ends) for ends in pairwise([0, *accumulate(spans)])]
        dtype = torch.float32 if self.dtype == FP8 else self.dtype
        if dtype == torch.float32 == self.dtype and any(t.dtype == torch.float64 for t in tensors):
            dtype = torch.float64
        allocate = tensors[0].new_zeros if self.dtype == FP8 else tensors[0].new_empty
        packed = allocate((self.ranks, sum(spans)), dtype=dtype)
        scales = self._fp16_scales(tensors) if dtype == torch.float16 else [None] * len(tensors)
        for tensor, width, column, scale in zip(tensors, widths, columns, scales, strict=True):
            flat = tensor.reshape(-1) if scale is None else tensor.reshape(-1).float() * scale
            if padding := self.ranks * width - len(flat):
                flat = F.pad(flat, (0, padding))
            packed[:, column][:, :width] = flat.view(self.ranks, width)
        return packed, columns, scales

    def _fp16_scales(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        largest = amaxes(tensors)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.group)
        # Room for the sum over ranks, and for the rounding of its partial sums.
        return fp16_scale(largest * (2 * self.ranks)).unbind()

    def _sum_fp8(self, packed: Tensor) -> Tensor:
        """No collective adds FP8, so ranks trade FP8 values and each adds its own row in fp32."""
        sent = _encode(packed)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return _decode(received).sum(0)

    def _mean(self, total: Tensor, scale: Tensor | None) -> Tensor:
        mean = total.to(torch.promote_types(total.dtype, torch.float32)) / self.ranks
        return mean if scale is None else mean.div_(scale)


def _encode(values: Tensor) -> Tensor:
    """fp32 `(..., n * 32)` to bytes `(..., n * 33)`: each block's FP8 values, then its scale's exponent."""
    blocks = values.unflatten(-1, (-1, FP8_BLOCK))
    scales = scale_for(blocks.abs().amax(-1, keepdim=True), FP8)
    exponents = (scales.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)
    return torch.cat([quantize(blocks, scales, FP8).view(torch.uint8), exponents], -1).flatten(-2)


def _decode(encoded: Tensor) -> Tensor:
    values, exponents = encoded.unflatten(-1, (-1, FP8_BLOCK + 1)).split([FP8_BLOCK, 1], -1)
    scales = (exponents.to(torch.int32) << _MANTISSA_BITS).view(torch.float32)
    return values.view(FP8).float().div_(scales).flatten(-2)
