"""One Adam update of one local weight, in place: its PyTorch definition.

`state` holds plain contiguous tensors with the weight's rows:

    momentum, rms   both moments (adam_format.py): FP8 values, or fp32 for a small weight
    scales          with FP8 values only: (rows, blocks, 3)
    peak_rms        with amsgrad only
    low_bits        with a 16-bit weight only
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lightning.ops import adam_format as fmt
from fp8lightning.ops.fp8 import to_float32

_CACHE_SIZED_PIECE = 2**16


class AdamSettings(NamedTuple):
    """A parameter group's settings. What may live on the device is an fp32 scalar there, and never read."""

    lr: Tensor
    grad_factor: Tensor  # multiplies the gradient: clipping, loss scaling and `maximize`
    skip: Tensor  # non-zero: change nothing
    beta1: float
    beta2: float
    eps: float
    l2_penalty: float  # Adam's weight decay
    weight_decay: float  # AdamW's


def adam_definition(
    weight: Tensor,
    grad: Tensor,
    state: Mapping[str, Tensor],
    step: Tensor,
    settings: AdamSettings,
    first_index: int,
) -> None:
    """`step` already counts this update. `first_index` is where `weight` starts in the unsharded weight."""
    if settings.skip:
        return
    weight, grad = torch.atleast_1d(weight, grad)
    for rows, start in row_pieces(weight, _CACHE_SIZED_PIECE):
        piece = {key: torch.atleast_1d(value)[rows] for key, value in state.items()}
        _update_rows(weight[rows], grad[rows], piece, int(step), settings, first_index + start)


def row_pieces(tensor: Tensor, size: int) -> Iterator[tuple[slice, int]]:
    """Runs of full rows with about `size` entries, each with the index of its first entry."""
    width = math.prod(tensor.shape[1:])
    count = max(1, size // max(1, width))
    for row in range(0, len(tensor), count):
        yield slice(row, row + count), row * width


def read_moments(state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """`momentum` and `rms` in fp32, in the weight's shape."""
    blocks = _Blocks(state["rms"], "scales" in state)
    momentum, rms = _load_moments(blocks, state)
    return blocks.restore(momentum), blocks.restore(rms)


def write_moments(state: Mapping[str, Tensor], momentum: Tensor, rms: Tensor, first_index: int = 0) -> None:
    """The inverse of `read_moments`."""
    blocks = _Blocks(rms, "scales" in state)
    _store_moments(blocks, state, blocks.read(momentum), blocks.read(rms), blocks.random(first_index, 0))


class _Blocks:
    """Views tensors of one shape as (rows, blocks, BLOCK). With fp32 state, each entry is its own block."""

    def __init__(self, like: Tensor, in_fp8: bool) -> None:
        self.shape, self.device, self.in_fp8 = like.shape, like.device, in_fp8

    def view(self, tensor: Tensor) -> Tensor:
        return fmt.to_blocks(tensor.flatten(1)) if self.in_fp8 else tensor.reshape(-1, 1)

    def read(self, tensor: Tensor) -> Tensor:
        return self.view(to_float32(tensor))

    def restore(self, blocks: Tensor) -> Tensor:
        if self.in_fp8:
            blocks = blocks.flatten(1)[:, : math.prod(self.shape[1:])]
        return blocks.reshape(self.shape)

    def random(self, first_index: int, step: int) -> Tensor:
        index = torch.arange(first_index, first_index + self.shape.numel(), device=self.device)
        return fmt.random_bits(self.view(index.int().view(self.shape)), step)


def _update_rows(
    weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], step: int, s: AdamSettings, first_index: int
) -> None:
    blocks = _Blocks(weight, "scales" in state)
    random = blocks.random(first_index, step)
    momentum, rms = _load_moments(blocks, state)
    w = blocks.read(fmt.join_weight(weight, state["low_bits"]) if "low_bits" in state else weight)
    g = blocks.read(grad) * s.grad_factor
    if s.l2_penalty:
        g = g + s.l2_penalty * w
    g = g + g * 0  # inf -> NaN, which the maxima ignore

    # In this unit no square overflows, and none that matters underflows.
    unit = fmt.block_max(torch.fmax(rms, g.abs())).clamp(fmt.TINY, 1 / fmt.TINY)
    g, rms = g / unit, rms / unit
    m = s.beta1 * momentum * rms + (1 - s.beta1) * g
    v = s.beta2 * rms * rms + (1 - s.beta2) * g * g
    denominator = floored = (v + fmt.V_FLOOR).sqrt()
    rms = torch.where(v > 0, floored, v) * unit
    if "peak_rms" in state:
        peak = torch.maximum(blocks.read(state["peak_rms"]), rms)
        state["peak_rms"].copy_(blocks.restore(peak))
        denominator = torch.maximum(peak / unit, floored)

    update = m / (denominator / math.sqrt(1 - s.beta2**step) + s.eps / unit)
    w = w * (1 - s.lr * s.weight_decay) - s.lr / (1 - s.beta1**step) * update

    _store_moments(blocks, state, m / floored, rms, random)
    if "low_bits" in state:
        w, low_bits = fmt.split_weight(w, weight.dtype, random)
        state["low_bits"].copy_(blocks.restore(low_bits))
    weight.copy_(blocks.restore(w))


def _load_moments(blocks: _Blocks, state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    momentum, rms = blocks.read(state["momentum"]), blocks.read(state["rms"])
    return fmt.decode_moments(momentum, rms, state["scales"]) if blocks.in_fp8 else (momentum, rms)


def _store_moments(
    blocks: _Blocks, state: Mapping[str, Tensor], momentum: Tensor, rms: Tensor, random: Tensor
) -> None:
    if blocks.in_fp8:
        momentum, rms, scales = fmt.encode_moments(momentum, rms, random)
        state["scales"].copy_(scales)
    state["momentum"].copy_(blocks.restore(momentum))
    state["rms"].copy_(blocks.restore(rms))
