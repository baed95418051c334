"""The Adam update in one pass over memory. ops/adam.py and ops/adam_format.py define and explain it."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from fp8lightning.ops import adam_format as fmt

if TYPE_CHECKING:
    from fp8lightning.ops.adam import AdamSettings

BLOCKS_PER_PROGRAM, WARPS = 16, 4

_BLOCK, _TINY, _V_FLOOR = map(tl.constexpr, (fmt.BLOCK, fmt.TINY, fmt.V_FLOOR))
_CODE_MAX, _LOG_MIN, _LOG_SPAN = map(tl.constexpr, (fmt.CODE_MAX, fmt.CODE_LOG_MIN, fmt.CODE_LOG_SPAN))
_HASH_STEP, _HASH_INDEX = map(tl.constexpr, (fmt.HASH_STEP, fmt.HASH_INDEX))
_HASH_MIX, _HASH_FINISH = map(tl.constexpr, (fmt.HASH_MIX, fmt.HASH_FINISH))
_OCTAVE = tl.constexpr(2.0**23)  # logarithms stay in units of an fp32's last bit here
_ONE = tl.constexpr(0x3F800000)


@triton.jit
def _bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _with_sign(size, source):
    return _float(_bits(size) | (_bits(source) & -0x80000000))


@triton.jit
def _log2(values):
    return (_bits(values) - _ONE).to(tl.float32)


@triton.jit
def _exp2(logs):
    return _float(logs.to(tl.int32) + _ONE)


@triton.jit
def _block_max(values):
    return tl.max(values, axis=1, keep_dims=True)  # ignores NaN


@triton.jit
def _random_bits(index, step):
    seed = (step.to(tl.uint32) * _HASH_STEP) & 0x7FFFFFFF
    bits = index.to(tl.uint32) * _HASH_INDEX + seed
    bits = (bits ^ (bits >> 16)) * _HASH_MIX
    return (bits ^ (bits >> 15)) * _HASH_FINISH


@triton.jit
def _round_to_code(values, binade, random):
    noise = _float(((random & 0x7FFFFF) | _ONE).to(tl.int32)) * 0.125 - 0.1875
    # Adding a number whose last bit is worth one code rounds to the codes, and keeps NaN.
    large = binade * (1.5 * 2**20)
    return (((values + noise * binade) + large) - large).to(tl.float8e4nv)


@triton.jit
def _store_codes(momentum_at, rms_at, scales_at, momentum, rms, unit, random, mask, block_mask):
    """`rms` is in units of `unit`."""
    largest = _block_max(tl.abs(momentum))
    share = momentum * (1 / tl.maximum(largest, _TINY))
    codes = share * tl.abs(share) * _CODE_MAX
    binade = tl.maximum(_float(_bits(codes) & 0x7F800000), 2.0**_LOG_MIN)
    tl.store(momentum_at, _round_to_code(codes, binade, random >> 9), mask)

    live = rms > 0
    top = _block_max(rms)
    depth = _log2(rms * (1 / top))
    half_span = tl.maximum(_block_max(tl.where(live, -depth, 0.0)) * (0.5 / _OCTAVE), 2.0**-10)
    place = _OCTAVE + depth * (1 / half_span)
    codes = tl.where(live, _with_sign(_exp2(_LOG_MIN * _OCTAVE + tl.abs(place) * _LOG_SPAN), place), rms)
    tl.store(rms_at, _round_to_code(codes, _float(_bits(codes) & 0x7F800000), random), mask)

    tl.store(scales_at, largest, block_mask)
    tl.store(scales_at + 1, top * unit, block_mask)
    tl.store(scales_at + 2, half_span, block_mask)


@triton.jit
def _decode(momentum_codes, rms_codes, largest, half_span):
    """`rms` comes back in units of its block's top."""
    momentum = _with_sign(tl.sqrt(tl.abs(momentum_codes)), momentum_codes) * (largest * _CODE_MAX**-0.5)
    size = tl.abs(rms_codes)
    place = _with_sign(_log2(size * 2.0**-_LOG_MIN), rms_codes)
    return momentum, tl.where(size > 0, _exp2(place * (half_span / _LOG_SPAN) - half_span * _OCTAVE), size)


@triton.jit
def _join_weight(weight, low_bits, DROPPED: tl.constexpr, FACTOR: tl.constexpr):
    high = _bits(weight if FACTOR == 1 else weight * FACTOR)
    bits = high + (low_bits.to(tl.int32) << DROPPED)
    return _float(tl.where((bits ^ high) < 0, high, bits)) * (1 / FACTOR)


@triton.jit
def _split_weight(weight, random, DROPPED: tl.constexpr, FACTOR: tl.constexpr):
    bits = _bits(weight if FACTOR == 1 else weight * FACTOR) + (random & (2**DROPPED - 1)).to(tl.int32)
    high = _float((bits + (128 << DROPPED)) & -(256 << DROPPED)) * (1 / FACTOR)
    return high + weight * 0, (bits >> DROPPED).to(tl.int8)  # the product brings a NaN back


@triton.jit
def _one_minus_power(log_base, step):
    """1 - base ** step. Near one, the power would lose the digits that matter."""
    x = log_base * step
    return tl.where(x > -0.03, -x * (1 + x * (0.5 + x * (1 / 6))), 1 - tl.exp(x))


@triton.jit(do_not_specialize=["blocks", "blocks_per_row", "first_index"])
def _adam(
    weight, grad, momentum_at, rms_at, scales, peak_rms, low_bits, step_at, lr_at, grad_factor, skip,
    blocks, blocks_per_row, width, first_index,
    gain1, gain2, log_beta1, log_beta2, eps, l2_penalty, weight_decay,
    DROPPED: tl.constexpr, FACTOR: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """`width` is None where rows hold whole blocks, `l2_penalty` where it is zero. A gain is 1 - beta."""
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    lanes = tl.arange(0, _BLOCK)[None, :]
    exists = block < blocks
    if width is None:
        at, inside = block.to(tl.int64) * _BLOCK + lanes, exists
    else:
        column = (block % blocks_per_row).to(tl.int64) * _BLOCK + lanes
        at, inside = (block // blocks_per_row).to(tl.int64) * width + column, exists & (column < width)
    go = tl.load(skip) == 0  # masks the stores, so that no load waits for it
    step, lr = tl.load(step_at), tl.load(lr_at)
    random = _random_bits(at + first_index, step)

    w = tl.load(weight + at, inside, 0.0).to(tl.float32)
    if low_bits is not None:
        w = _join_weight(w, tl.load(low_bits + at, inside, 0), DROPPED, FACTOR)
    g = tl.load(grad + at, inside, 0.0).to(tl.float32) * tl.load(grad_factor)
    if l2_penalty is not None:
        g += l2_penalty * w
    g += g * 0
    momentum = tl.load(momentum_at + at, inside, 0.0).to(tl.float32)
    rms = tl.load(rms_at + at, inside, 0.0).to(tl.float32)
    if scales is not None:
        scales_at = scales + block.to(tl.int64) * 3
        momentum, rms = _decode(momentum, rms, tl.load(scales_at, exists), tl.load(scales_at + 2, exists))
        top = tl.load(scales_at + 1, exists)
        unit = tl.maximum(top, _block_max(tl.abs(g)))
    else:
        top = 1.0
        unit = tl.maximum(rms, tl.abs(g))
    unit = tl.minimum(tl.maximum(unit, _TINY), 1 / _TINY)
    per_unit = 1 / unit

    g, rms = g * per_unit, rms * (top * per_unit)
    m = (1 - gain1) * momentum * rms + gain1 * g
    v = (1 - gain2) * rms * rms + gain2 * g * g
    inverse = tl.rsqrt(v + _V_FLOOR)
    denominator = (v + _V_FLOOR) * inverse
    rms = tl.where(v > 0, denominator, v)
    if peak_rms is not None:
        peak = tl.load(peak_rms + at, inside, 0.0).to(tl.float32)
        peak = tl.maximum(peak, rms * unit, propagate_nan=tl.PropagateNan.ALL)
        tl.store(peak_rms + at, peak.to(peak_rms.dtype.element_ty), inside & go)
        denominator = tl.maximum(peak * per_unit, denominator)

    update = m / (denominator * tl.rsqrt(_one_minus_power(log_beta2, step)) + eps * per_unit)
    w = w * (1 - lr * weight_decay) - lr / _one_minus_power(log_beta1, step) * update

    if scales is not None:
        _store_codes(
            momentum_at + at, rms_at + at, scales_at, m * inverse, rms, unit, random, inside & go, exists & go
        )
    else:
        tl.store(momentum_at + at, m * inverse, inside & go)
        tl.store(rms_at + at, rms * unit, inside & go)
    if low_bits is not None:
        w, low = _split_weight(w, random, DROPPED, FACTOR)
        tl.store(low_bits + at, low, inside & go)
    tl.store(weight + at, w.to(weight.dtype.element_ty), inside & go)


def row_width(weight: Tensor, state: Mapping[str, Tensor]) -> int:
    """fp32 state has no blocks to keep inside rows, so such a weight is one long row."""
    return weight.numel() // weight.shape[0] if "scales" in state else weight.numel()


def adam_kernel(
    weight: Tensor,
    grad: Tensor,
    state: Mapping[str, Tensor],
    step: Tensor,
    s: "AdamSettings",
    first_index: int,
) -> None:
    width = row_width(weight, state)
    blocks_per_row = -(-width // fmt.BLOCK)
    blocks = weight.numel() // width * blocks_per_row
    _adam[(-(-blocks // BLOCKS_PER_PROGRAM),)](
        weight, grad, state["momentum"], state["rms"], state.get("scales"), state.get("peak_rms"),
        state.get("low_bits"), step, s.lr, s.grad_factor, s.skip,
        blocks, blocks_per_row, width if width % fmt.BLOCK else None,
        (first_index + 2**31) % 2**32 - 2**31,  # the hash reads 32 bits of it
        1 - s.beta1, 1 - s.beta2, math.log(s.beta1 or 1e-30), math.log(s.beta2 or 1e-30),
        s.eps, s.l2_penalty or None, s.weight_decay,
        *fmt.WEIGHT_LAYOUTS.get(weight.dtype, (0, 1.0)), BLOCKS_PER_PROGRAM, num_warps=WARPS,
    )  # fmt: skip
