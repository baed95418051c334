"""The Adam update in one pass over memory. ops/adam.py and ops/adam_format.py define and explain it."""
# mypy: disable-error-code="no-untyped-def"

import math
from collections.abc import Mapping

from torch import Tensor

from fp8lightning.ops import adam_format as fmt
from fp8lightning.ops.adam import AdamSettings
from fp8lightning.ops.jit import constexpr, jit, tl
from fp8lightning.ops.launch import Launcher
from fp8lightning.ops.tiles import TILES

_BLOCK, _TINY, _V_FLOOR, _MIN_HALF_SPAN = map(
    constexpr, (fmt.BLOCK, fmt.TINY, fmt.V_FLOOR, fmt.MIN_HALF_SPAN)
)
_CODE_MAX, _LOG_MIN, _LOG_SPAN = map(constexpr, (fmt.CODE_MAX, fmt.CODE_LOG_MIN, fmt.CODE_LOG_SPAN))
_HASH_STEP, _HASH_INDEX, _HASH_MIX = map(constexpr, (fmt.HASH_STEP, fmt.HASH_INDEX, fmt.HASH_MIX))
_OCTAVE = constexpr(2.0**23)  # logarithms stay in units of an fp32's last bit here
_ONE = constexpr(0x3F800000)
# The bits of the smallest normal code less half a code, as a float: 2 ** 14 of its last bit are one code.
_BELOW_FIRST_CODE = constexpr(0x4E71E000)


@jit
def _bits(values):
    return values.to(tl.int32, bitcast=True)


@jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@jit
def _with_sign(size, source):
    return _float(_bits(size) | (_bits(source) & -0x80000000))


@jit
def _log2(values):
    return (_bits(values) - _ONE).to(tl.float32)


@jit
def _reciprocal(positive):
    root = tl.rsqrt(positive)  # a division would cost three times as many instructions
    return root * root


@jit
def _block_max(values):
    return tl.max(values, axis=1, keep_dims=True)  # ignores NaN


@jit
def _random_bits(index, step):
    seed = (step.to(tl.uint32) * _HASH_STEP) & 0x7FFFFFFF
    bits = index.to(tl.uint32) * _HASH_INDEX + seed
    bits = (bits ^ (bits >> 16)) * _HASH_MIX
    return (bits ^ (bits >> 15)).to(tl.int32)


@jit
def _encode_momentum(momentum, random):
    largest = _block_max(tl.abs(momentum))
    share = momentum * (_CODE_MAX**0.5 * _reciprocal(tl.maximum(largest, _TINY)))
    stored = share * tl.abs(share)
    # An eighth of the binade, and no less than the subnormal spacing; times 2 ** -32 for `random`.
    spacing = _float(tl.maximum((_bits(stored) & 0x7F800000) - (35 << 23), (127 - 6 - 35) << 23))
    return (stored + random.to(tl.float32) * spacing).to(tl.float8e4nv), largest


@jit
def _encode_rms(v, floored, random):
    top = _block_max(floored)
    # Less one and unsigned, the bits of zero and of NaN lie above those of every live entry.
    lowest = _float(tl.min((_bits(v) - 1).to(tl.uint32), axis=1, keep_dims=True).to(tl.int32) + 1)
    per_top = _reciprocal(top)
    span = tl.where(lowest > 0, -_log2(tl.sqrt(lowest + _V_FLOOR) * per_top), 0.0)
    half_span = tl.maximum(span * (0.5 / _OCTAVE), _MIN_HALF_SPAN)
    place = _OCTAVE + _log2(floored * per_top) * _reciprocal(half_span)
    code_bits = tl.abs(place) * _LOG_SPAN + _float((random & 0x3FFF) + _BELOW_FIRST_CODE)
    stored = tl.where(v > 0, _with_sign(_float(code_bits.to(tl.int32)), place), v)
    return stored.to(tl.float8e4nv), tl.where(lowest > 0, top, 0.0), half_span


@jit
def _decode_rms(stored, half_span):
    """In units of the block's top."""
    size = tl.abs(stored) * 2.0**-_LOG_MIN
    depth = _with_sign(_log2(size), stored) * (half_span * (1 / _LOG_SPAN)) - half_span * _OCTAVE
    return tl.where(size > 0, _float(depth.to(tl.int32) + _ONE), size)


@jit
def _join_weight(weight, low_bits, DROPPED: tl.constexpr, FACTOR: tl.constexpr):
    high = weight * FACTOR
    joined = _float(_bits(high) + (low_bits.to(tl.int32) << DROPPED))
    return tl.where(joined == joined, joined, high) * (1 / FACTOR)


@jit
def _split_weight(weight, random, DROPPED: tl.constexpr, FACTOR: tl.constexpr):
    bits = _bits(weight * FACTOR) + (random & (2**DROPPED - 1))
    return _float(bits | 1) * (1 / FACTOR) + weight * 0, (bits >> DROPPED).to(tl.int8)


@jit
def _one_minus_power(log_base, step):
    """1 - base ** step. Near one, the power would lose the digits that matter."""
    x = log_base * step
    return tl.where(x > -0.03, -x * (1 + x * (0.5 + x * (1 / 6))), 1 - tl.exp(x))


@jit
def _adam(
    weight, grad, momentum_at, rms_at, scales, peak_rms, low_bits, step_at, lr_at, grad_factor, skip,
    blocks, blocks_per_row, width: tl.int64, first_index,
    rate1, rate2, log_beta1, log_beta2, eps, l2_penalty, weight_decay,
    DROPPED: tl.constexpr, FACTOR: tl.constexpr, BLOCKS: tl.constexpr, WIDTH_MULTIPLE: tl.constexpr,
):  # fmt: skip
    """`l2_penalty` is None where it is zero. A rate is 1 - beta."""
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    lanes = tl.arange(0, _BLOCK)[None, :]
    exists = block < blocks
    if WIDTH_MULTIPLE == _BLOCK:
        at, inside = block.to(tl.int64) * _BLOCK + lanes, exists
    else:
        width = width // WIDTH_MULTIPLE * WIDTH_MULTIPLE  # tells the compiler that it may vectorize
        column = (block % blocks_per_row).to(tl.int64) * _BLOCK + lanes
        at, inside = (block // blocks_per_row).to(tl.int64) * width + column, exists & (column < width)
    written = block < tl.where(tl.load(skip) == 0, blocks, 0)  # no load has to wait for `skip`
    write = written & inside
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
        momentum = _with_sign(tl.sqrt(tl.abs(momentum)), momentum)
        momentum_unit, top = tl.load(scales_at, exists) * _CODE_MAX**-0.5, tl.load(scales_at + 1, exists)
        rms = _decode_rms(rms, tl.load(scales_at + 2, exists))
        unit = tl.maximum(top, _block_max(tl.abs(g)))
    else:
        momentum_unit, top = 1.0, 1.0
        unit = tl.maximum(rms, tl.abs(g))
    unit = tl.minimum(tl.maximum(unit, _TINY), 1 / _TINY)
    per_unit = _reciprocal(unit)

    g, rms = g * per_unit, rms * (top * per_unit)
    m = ((1 - rate1) * momentum_unit) * momentum * rms + rate1 * g
    v = (1 - rate2) * rms * rms + rate2 * g * g
    inverse = tl.rsqrt(v + _V_FLOOR)
    floored = (v + _V_FLOOR) * inverse
    rms, denominator = tl.where(v > 0, floored, v) * unit, floored
    if peak_rms is not None:
        peak = tl.load(peak_rms + at, inside, 0.0).to(tl.float32)
        peak = tl.maximum(peak, rms, propagate_nan=tl.PropagateNan.ALL)
        tl.store(peak_rms + at, peak.to(peak_rms.dtype.element_ty), write)
        denominator = tl.maximum(peak * per_unit, floored)

    update = m * _reciprocal(denominator * tl.rsqrt(_one_minus_power(log_beta2, step)) + eps * per_unit)
    w = w * (1 - lr * weight_decay) - lr * _reciprocal(_one_minus_power(log_beta1, step)) * update
    if low_bits is not None:
        w, low = _split_weight(w, random, DROPPED, FACTOR)
        tl.store(low_bits + at, low, write)
    tl.store(weight + at, w.to(weight.dtype.element_ty), write)

    momentum = m * inverse
    if scales is not None:
        momentum, largest = _encode_momentum(momentum, random)
        rms, top, half_span = _encode_rms(v, floored, random)
        tl.store(scales_at, largest, written)
        tl.store(scales_at + 1, top * unit, written)
        tl.store(scales_at + 2, half_span, written)
    tl.store(momentum_at + at, momentum, write)
    tl.store(rms_at + at, rms, write)


def _row_width(weight: Tensor, state: Mapping[str, Tensor]) -> int:
    """fp32 state has no blocks to keep inside rows, so such a weight is one long row."""
    return weight.numel() // weight.shape[0] if "scales" in state else weight.numel()


def width_multiple(weight: Tensor, state: Mapping[str, Tensor]) -> int:
    """Whether rows hold full blocks, are at least aligned, or neither."""
    width = _row_width(weight, state)
    return fmt.BLOCK if width % fmt.BLOCK == 0 else 16 if width % 16 == 0 else 1


def adam_kernel(
    launch: Launcher,
    weight: Tensor,
    grad: Tensor,
    state: Mapping[str, Tensor],
    step: Tensor,
    s: AdamSettings,
    first_index: int,
) -> None:
    width, multiple = _row_width(weight, state), width_multiple(weight, state)
    blocks_per_row = -(-width // fmt.BLOCK)
    blocks = weight.numel() // width * blocks_per_row
    tile = TILES["adam" if multiple > 1 else "adam_unaligned"]
    launch(
        "adam", _adam, (-(-blocks // tile.height), 1, 1), tile.warps,
        weight, grad, state["momentum"], state["rms"], state.get("scales"), state.get("peak_rms"),
        state.get("low_bits"), step, s.lr, s.grad_factor, s.skip, blocks, blocks_per_row, width,
        (first_index + 2**31) % 2**32 - 2**31,  # the hash reads 32 bits of it
        1 - s.beta1, 1 - s.beta2, math.log(s.beta1 or 1e-30), math.log(s.beta2 or 1e-30),
        s.eps, s.l2_penalty or None, s.weight_decay, *fmt.WEIGHT_LAYOUTS.get(weight.dtype, (0, 1.0)),
        tile.height, multiple,
    )  # fmt: skip
