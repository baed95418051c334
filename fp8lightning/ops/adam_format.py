"""How Adam's moments and a 16-bit weight's low bits are stored. docs/optimizer.md gives the reasons.

The moments are kept as `rms = sqrt(v)` and `momentum = m / sqrt(v)`. The ratio is about one whatever the
size of the gradients, and since it is the step itself, no error in `rms` can make a step large.
All rounding is stochastic: a value may change by far less than one code in a step, and must still move.
These are the PyTorch definitions, which adam_kernel.py follows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128  # entries of one row that share their scales
CODE_DTYPE = torch.float8_e4m3fn
CODE_MAX = 448.0
# The logarithms, as `_log2` takes them, of the smallest normal code and of the span from it to the largest.
CODE_LOG_MIN, CODE_LOG_SPAN = -6.0, 14.75
MIN_HALF_SPAN = 2.0**-10
TINY = 1e-37
# Added to v, in units of the block's largest gradient or rms squared. It bounds the range that the FP8
# values must span, and keeps v from underflowing beneath a live m.
V_FLOOR = 2.0**-70
# For each 16-bit dtype: the fp32 bits that lie below its own and the 8 more that are kept, and the factor
# that lines its exponent up with fp32's, subnormal numbers included.
WEIGHT_LAYOUTS = {torch.bfloat16: (8, 1.0), torch.float16: (5, 2.0**-112)}
# Odd multipliers, below 2 ** 31 so that int32 arithmetic holds them.
HASH_STEP, HASH_INDEX, HASH_MIX = 0x61C88647, 0x2545F491, 0x7FEB352D


def to_blocks(values: Tensor) -> Tensor:
    """(rows, width) -> (rows, blocks, BLOCK), each row padded with zeros."""
    if padding := -values.shape[1] % BLOCK:
        values = F.pad(values, (0, padding))
    return values.unflatten(1, (-1, BLOCK))


def block_max(values: Tensor) -> Tensor:
    """The largest entry of each block, so that one NaN does not spoil its neighbours."""
    return values.nan_to_num(0.0).amax(-1, keepdim=True)


def random_bits(index: Tensor, step: int) -> Tensor:
    """32 bits that depend only on the step and an entry's int32 index in the unsharded weight."""
    bits = index * HASH_INDEX + step * HASH_STEP % 2**31
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * HASH_MIX
    return bits ^ (bits >> 15 & 0x1FFFF)


def encode_moments(momentum: Tensor, rms: Tensor, random: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Blocks of both moments -> their FP8 values, and three scales for each block."""
    # Squaring halves the relative error, at the cost of range that the ratio does not need.
    largest = block_max(momentum.abs())
    share = momentum / largest.clamp(min=TINY)
    momentum = share * share.abs() * CODE_MAX
    binade = (momentum.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=2**CODE_LOG_MIN)
    momentum += random.float() * 2.0**-32 * binade / 8  # up to half a code either way

    # A power law stretches the block's own range over E4M3: its upper half over the positive values
    # and its lower half over the negative ones. Only an exact zero gets the code zero.
    live = rms > 0
    top = block_max(rms)
    depth = _log2(rms / top)
    half_span = (torch.where(live, depth, 0.0).amin(-1, keepdim=True) / -2).clamp(min=MIN_HALF_SPAN)
    place = 1 + depth / half_span
    noise = ((random & 0x3FFF).float() * 2.0**-14 - 0.5) / 8
    rms = torch.where(live, _exp2(CODE_LOG_MIN + place.abs() * CODE_LOG_SPAN + noise).copysign(place), rms)

    momentum, rms = (values.clamp(-CODE_MAX, CODE_MAX).to(CODE_DTYPE) for values in (momentum, rms))
    return momentum, rms, torch.cat([largest, top, half_span], dim=-1)


def decode_moments(momentum_fp8: Tensor, rms_fp8: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `encode_moments`, from the FP8 values as float32."""
    largest, top, half_span = scales.split(1, dim=-1)
    momentum = (momentum_fp8.abs() / CODE_MAX).sqrt().copysign(momentum_fp8) * largest
    size = rms_fp8.abs()
    place = ((_log2(size) - CODE_LOG_MIN) / CODE_LOG_SPAN).copysign(rms_fp8)
    return momentum, torch.where(size > 0, _exp2((place - 1) * half_span), size) * top


def join_weight(weight: Tensor, low_bits: Tensor) -> Tensor:
    """A 16-bit weight and its 8 low bits -> fp32.

    The result always rounds to `weight`, so low bits left over from an overwritten weight do no harm.
    """
    dropped, factor = WEIGHT_LAYOUTS[weight.dtype]
    high = weight.float() * factor
    joined = (high.view(torch.int32) + (low_bits.int() << dropped)).view(torch.float32)
    return torch.where(joined.isnan(), high, joined) / factor  # the bits just below zero's are a NaN's


def split_weight(weight: Tensor, dtype: torch.dtype, random: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 -> the nearest 16-bit weight, and the signed remainder in 8 bits."""
    dropped, factor = WEIGHT_LAYOUTS[dtype]
    bits = (weight * factor).view(torch.int32) + (random & (2**dropped - 1))
    # The last bit sends a tie away from zero, as the remainder's sign expects. The product keeps a NaN.
    high = (bits | 1).view(torch.float32) / factor + weight * 0
    return high.to(dtype), (bits >> dropped).to(torch.int8)


def _log2(values: Tensor) -> Tensor:
    """A float's bits, read as an integer, are its logarithm: exact at powers of two, linear between."""
    return (values.view(torch.int32) - 0x3F800000).float() * 2.0**-23


def _exp2(logs: Tensor) -> Tensor:
    return ((logs * 2.0**23).int() + 0x3F800000).view(torch.float32)
