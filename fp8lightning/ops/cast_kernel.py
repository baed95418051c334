"""The kernel that computes a producer's matrix and casts it, guessing its scale and then verifying it."""
# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import torch
from torch import Tensor

from fp8lightning.ops.flushed_rows import KEPT_PER_FLUSHED
from fp8lightning.ops.fp8 import E4M3, LIMIT_BITS, SMALLEST_NORMAL, FP8Tensor, empty_padded, padded
from fp8lightning.ops.jit import jit, tl
from fp8lightning.ops.launch import Launcher
from fp8lightning.ops.producers.base import Inputs, Producer
from fp8lightning.ops.quantizer import Quantizer


class Request(NamedTuple):
    """One cast."""

    quantizer: Quantizer
    producer: Producer
    inputs: Inputs
    data: bool
    data_t: bool
    scale: Tensor | None = None  # None: from the matrix's amax
    byproduct_scale: Tensor | None = None  # given, the producer's byproduct is cast too
    sum_columns: bool = False


class Outputs(NamedTuple):
    """What one pass over a matrix gives."""

    matrix: FP8Tensor
    byproduct_t: Tensor | None  # the producer's byproduct, as transposed data in E4M3
    column_sums: Tensor | None  # in float32: for a gradient, that of the layer's bias


@jit
def _store(values, scale, data, data_t, rows, cols, keep, height, width):
    """Store the columns `keep` of a tile in the layouts asked for. Conversions saturate, and keep NaN."""
    mask = (rows < height)[:, None] & keep[None, :]
    if data is not None:
        at = rows.to(tl.int64)[:, None] * width + cols[None, :]
        tl.store(data + at, (values * scale).to(data.dtype.element_ty), mask=mask)
    if data_t is not None:
        # ptxas 12.8 miscompiles a single conversion that feeds both a packed and a transposed store.
        # No compiler knows that this factor is 1, so each store gets a conversion of its own.
        apart = tl.where(height > 0, 1.0, 0.0)
        at = cols.to(tl.int64)[None, :] * height + rows[:, None]
        tl.store(data_t + at, (values * (scale * apart)).to(data_t.dtype.element_ty), mask=mask)


@jit
def _exponent_for(amax_bits, LIMIT_BITS: tl.constexpr):
    return tl.minimum((LIMIT_BITS - amax_bits) >> 23, 126)


@jit
def _power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@jit
def _flushed_less_kept(values, scale, SMALLEST_NORMAL: tl.constexpr, KEPT_PER_FLUSHED: tl.constexpr):
    """A tile's share of the count in `flushed_rows.flushes_rows`."""
    peaks = tl.max(tl.abs(values), axis=1)
    cost = tl.where(scale < 1, KEPT_PER_FLUSHED, 1)
    return tl.sum(tl.where(peaks > 0, tl.where(peaks * scale < SMALLEST_NORMAL, cost, -1), 0))


@jit
def _finish_verifying(workspace, history, flushed, finite_amax):
    """The last program to finish judges the rows, and leaves the workspace zero for the next cast."""
    if flushed != 0:
        tl.atomic_add(workspace + 2, flushed)
    tl.debug_barrier()  # every thread has read the amax
    if tl.atomic_add(workspace + 1, 1) == tl.num_programs(0) - 1:
        if tl.atomic_xchg(workspace + 2, 0) > 0:
            tl.store(history + 2, 1)
        else:  # a huge row must not become the guess, or the next one would go unchecked
            tl.atomic_max(history + 1, finite_amax, sem="relaxed")
        tl.store(workspace + tl.arange(0, 2), 0)


@jit
def _cast(
    arguments,  # the producer's
    data, data_t, byproduct_t, byproduct_scale, column_sums,
    scale_at, workspace, history,  # `workspace` holds the amax's bits, and counts of programs and rows
    M, N, tiles, across,  # the size of one part; how many tiles there are in all, and side by side
    PRODUCE: tl.constexpr, PARTS: tl.constexpr, LIMIT_BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr,
    KEPT_PER_FLUSHED: tl.constexpr, EXACT: tl.constexpr, ALIGNED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    """MODE "guess" casts with a scale from `history` and records the true amax. "verify" then returns at
    once if that scale neither clipped a value nor wasted over three bits of range, and otherwise casts
    again and checks the rows. "given" takes its scale from `scale_at`. "high_precision" has no scale or
    padding.
    """
    if ALIGNED:
        N = N // 16 * 16  # tells the compiler that it may vectorize
    height, width = M, PARTS * N
    if MODE != "high_precision":
        height, width = (height + 15) // 16 * 16, (width + 15) // 16 * 16

    if MODE == "high_precision":
        scale = 1.0
    elif MODE == "given":
        scale = 1 / tl.load(scale_at)
    else:
        exponent = _exponent_for(tl.load(history), LIMIT_BITS) - (0 if EXACT else 1)
        if MODE == "verify":
            amax = tl.load(workspace)
            best = _exponent_for(amax, LIMIT_BITS)
            finite = amax < 0x7F800000
            held = finite & (exponent <= best) & (exponent >= best - (0 if EXACT else 3))
            exponent = tl.where(held, exponent, best)
            tiles = tl.where(held, 0, tiles)
            scale = tl.where(finite, _power_of_two(exponent), float("nan"))
            if tl.program_id(0) == 0:
                tl.store(scale_at, tl.where(finite, _power_of_two(-exponent), float("nan")))
        else:
            scale = _power_of_two(exponent)

    # "verify" has few programs, so that it costs nothing when it has nothing to do. The others have one for
    # each tile, and bounds that let the compiler drop the loop.
    flushed = 0
    for turn in range(tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if MODE == "verify" else 1):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        rows = tile // across * BM + tl.arange(0, BM)
        cols = tile % across * BN + tl.arange(0, BN)
        values = PRODUCE(arguments, rows, cols, M, N)
        if byproduct_t is not None and MODE != "verify":
            keep = cols < (N + 15) // 16 * 16
            _store(
                values[PARTS], 1 / tl.load(byproduct_scale), None, byproduct_t, rows, cols, keep, height, N
            )
        peak = 0
        for part in tl.static_range(PARTS):
            at = part * N + cols
            keep = at < width if part == PARTS - 1 else cols < N  # the last part's zeros are the padding
            _store(values[part], scale, data, data_t, rows, at, keep, height, width)
            # As integers, NaN ranks above infinity, so neither is lost.
            peak = tl.maximum(peak, tl.max(values[part].to(tl.int32, bitcast=True) & 0x7FFFFFFF))
            if MODE == "verify":
                flushed += _flushed_less_kept(values[part], scale, SMALLEST_NORMAL, KEPT_PER_FLUSHED)
            if column_sums is not None and MODE != "verify":
                sums_at = column_sums + (tile // across).to(tl.int64) * (PARTS * N) + at
                tl.store(sums_at, tl.sum(values[part], axis=0), mask=cols < N)
        if MODE == "guess":
            tl.atomic_max(workspace, peak, sem="relaxed")
    if MODE == "verify":
        _finish_verifying(workspace, history, flushed, tl.where(finite, amax, 0))


# Zero between casts. One is taken out while it is in use, so that threads and streams never share one.
_workspaces: dict[tuple[torch.device, int], Tensor] = {}


def cast_kernel(launch: Launcher, first: Tensor, request: Request) -> Outputs:
    quantizer, producer, inputs, with_data, with_data_t, scale, byproduct_scale, sum_columns = request
    (height, width), tile, dtype = producer.shape(inputs), producer.tile(inputs), quantizer.dtype
    part, shape = width // producer.parts, (padded(height), padded(width))
    down = -(-shape[0] // tile.height)
    across = -(-(part if part % 16 == 0 else part + 15) // tile.width)  # tiles cover the padding too
    tiles = down * across

    data = first.new_empty(shape, dtype=dtype) if with_data else None
    data_t = first.new_empty(shape[::-1], dtype=dtype) if with_data_t else None
    byproduct_t = None if byproduct_scale is None else empty_padded(first, part, height, E4M3)
    sums = first.new_empty(down, width, dtype=torch.float32) if sum_columns else None
    before = producer.arguments(inputs), data, data_t, byproduct_t, byproduct_scale, sums
    after = (
        height, part, tiles, across, producer.function, producer.parts,
        LIMIT_BITS[dtype], SMALLEST_NORMAL[dtype], KEPT_PER_FLUSHED[quantizer.role], quantizer.exact,
        part % 16 == 0, tile.height, tile.width,
    )  # fmt: skip
    if scale is not None:
        launch(producer.name, _cast, (tiles, 1, 1), tile.warps, *before, scale, None, None, *after, "given")
    else:
        scale = first.new_empty((), dtype=torch.float32)  # not a view: cuBLASLt wants it 16-byte aligned
        key = launch.device, launch.stream()
        workspace = _workspaces.pop(key, None)
        if workspace is None:
            workspace = first.new_zeros(3, dtype=torch.int32)
        args = *before, scale, workspace, quantizer.history(launch.device), *after
        launch(producer.name, _cast, (tiles, 1, 1), tile.warps, *args, "guess")
        few = min(tiles, launch.resident_programs), 1, 1
        launch("verify", _cast, few, tile.warps, *args, "verify", idle=True)
        _workspaces[key] = workspace
    return Outputs(FP8Tensor(data, scale, data_t, scale), byproduct_t, None if sums is None else sums.sum(0))


def evaluate_kernel(
    launch: Launcher, first: Tensor, producer: Producer, inputs: Inputs, dtype: torch.dtype
) -> Tensor:
    (height, width), tile = producer.shape(inputs), producer.tile(inputs)
    part, out = width // producer.parts, first.new_empty(height, width, dtype=dtype)
    across = -(-part // tile.width)
    tiles = -(-height // tile.height) * across
    launch(
        producer.name, _cast, (tiles, 1, 1), tile.warps, producer.arguments(inputs), out, *[None] * 7,
        height, part, tiles, across, producer.function, producer.parts,
        0, 0, 0, False, part % 16 == 0, tile.height, tile.width, "high_precision",
    )  # fmt: skip
    return out
