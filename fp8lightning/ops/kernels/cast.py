"""The kernel that computes a matrix and casts it, guessing its scale and then verifying the guess."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _load(source, rows, cols, stride, mask):
    at = rows.to(tl.int64)[:, None] * stride + cols[None, :]
    return tl.load(source + at, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _store(values, scale, out, out_t, rows, cols, keep, height, width):
    """Store the columns `keep` of a tile in the layouts asked for, and return the bits of its amax.

    The conversion saturates and keeps NaN. As integers, NaN ranks above infinity, so neither is lost.
    """
    if out is not None:
        at = rows.to(tl.int64)[:, None] * width + cols[None, :]
        codes = (values * scale).to(out.dtype.element_ty)
        tl.store(out + at, codes, mask=(rows < height)[:, None] & keep[None, :])
    if out_t is not None:
        # ptxas 12.8 miscompiles a single conversion that feeds both a packed and a transposed store.
        # No compiler knows that this factor is 1, so each store gets a conversion of its own.
        apart = tl.where(height > 0, 1.0, 0.0)
        at = cols.to(tl.int64)[None, :] * height + rows[:, None]
        codes = (values * (scale * apart)).to(out_t.dtype.element_ty)
        tl.store(out_t + at, codes, mask=(rows < height)[:, None] & keep[None, :])
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit
def _exponent_for(amax_bits, LIMIT_BITS: tl.constexpr):
    return tl.minimum((LIMIT_BITS - amax_bits) >> 23, 126)


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["M", "N", "tiles", "across", "a_height", "ab_height"])
def cast_kernel(
    a, b, c,  # the op's inputs
    out, out_t,  # [M, N] and [N, M], padded unless MODE is "wide"; swiglu_grad's are twice as wide
    hidden_t, hidden_scale,  # swiglu_grad only: where to store swiglu's own columns, and with what scale
    scale_out, amax, history,
    M, N, tiles, across,  # how many tiles there are in all, and side by side
    a_height, ab_height,  # plain only: the rows at which b and c begin
    OP: tl.constexpr, MODE: tl.constexpr, LIMIT_BITS: tl.constexpr, EXACT: tl.constexpr,
    ALIGNED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """MODE "guess" casts with a scale from `history` and records the true amax. "verify" then returns at
    once if that scale neither clipped a value nor wasted over three bits of range, and casts again if it
    did. "given" takes its scale from `scale_out`, and "wide" has none.
    """
    if ALIGNED:
        N = N // 16 * 16  # tells the compiler that it may use wide loads
    height, width = M, N
    if OP == "swiglu_grad":
        width = 2 * N
    if MODE != "wide":
        height, width = (height + 15) // 16 * 16, (width + 15) // 16 * 16

    if MODE == "wide":
        scale = 1.0
    elif MODE == "given":
        scale = 1 / tl.load(scale_out)
    else:
        exponent = _exponent_for(tl.load(history), LIMIT_BITS) - (0 if EXACT else 1)
        if MODE == "verify":
            seen = tl.load(amax)
            best = _exponent_for(seen, LIMIT_BITS)
            finite = seen < 0x7F800000
            held = finite & (exponent <= best) & (exponent >= best - (0 if EXACT else 3))
            exponent = tl.where(held, exponent, best)
            tiles = tl.where(held, 0, tiles)
            scale = tl.where(finite, _power_of_two(exponent), float("nan"))
            if tl.program_id(0) == 0:
                tl.store(scale_out, tl.where(finite, _power_of_two(-exponent), float("nan")))
                tl.atomic_max(history + 1, tl.where(finite, seen, 0), sem="relaxed")
        else:
            scale = _power_of_two(exponent)

    # "verify" has few programs, so that it costs nothing when it has nothing to do. The others have one for
    # each tile, and bounds that let the compiler drop the loop.
    for turn in range(tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if MODE == "verify" else 1):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        rows = tile // across * BM + tl.arange(0, BM)
        cols = tile % across * BN + tl.arange(0, BN)
        inside = (rows < M)[:, None] & (cols < N)[None, :]  # elsewhere the values are zero: the padding
        if OP == "swiglu_grad":
            gate, up = _load(a, rows, cols, 2 * N, inside), _load(a + N, rows, cols, 2 * N, inside)
            grad, sigmoid = _load(b, rows, cols, N, inside), tl.sigmoid(gate)
            silu = gate * sigmoid
            if hidden_t is not None:
                in_hidden = cols < (N + 15) // 16 * 16
                _store(silu * up, 1 / tl.load(hidden_scale), None, hidden_t, rows, cols, in_hidden, height, N)
            peak = _store(grad * silu, scale, out, out_t, rows, cols + N, cols + N < width, height, width)
            values = grad * up * (sigmoid + silu * (1 - sigmoid))
            peak = tl.maximum(peak, _store(values, scale, out, out_t, rows, cols, cols < N, height, width))
        else:
            if OP == "swiglu":
                gate = _load(a, rows, cols, 2 * N, inside)
                values = gate * tl.sigmoid(gate) * _load(a + N, rows, cols, 2 * N, inside)
            elif OP == "norm":
                rstd = tl.load(b + rows, mask=rows < M, other=0.0)
                gain = tl.load(c + cols, mask=cols < N, other=0.0).to(tl.float32)
                values = _load(a, rows, cols, N, inside) * rstd[:, None] * gain[None, :]
            elif OP == "softmax_grad":
                log_sum_exp = tl.load(b + rows, mask=rows < M, other=0.0)
                targets = tl.load(c + rows, mask=rows < M, other=-1).to(tl.int32)
                values = tl.exp(_load(a, rows, cols, N, inside) - log_sum_exp[:, None])
                values -= (targets[:, None] == cols[None, :]).to(tl.float32)
                values = tl.where(inside & (targets >= 0)[:, None], values, 0.0)
            elif b is None:
                values = _load(a, rows, cols, N, inside)
            else:
                values = _load(a, rows, cols, N, inside & (rows < a_height)[:, None])
                in_b = (rows >= a_height) & (rows < ab_height)
                values += _load(b, rows - a_height, cols, N, inside & in_b[:, None])
                if c is not None:
                    values += _load(c, rows - ab_height, cols, N, inside & (rows >= ab_height)[:, None])
            peak = _store(values, scale, out, out_t, rows, cols, cols < width, height, width)
        if MODE == "guess":
            tl.atomic_max(amax, peak, sem="relaxed")
