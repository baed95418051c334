"""Kernels of `ops.norm`. A program holds whole rows."""
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8lightning.ops.dispatch import launch
from fp8lightning.ops.kernels.common import Sample, dense, dtypes_of, resident_programs, sample_like


@triton.jit(do_not_specialize=["M"])
def _add_and_rstd(x, delta, total, rstd, M, eps, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows, cols = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.arange(0, BN)
    at, inside = rows[:, None] * N + cols[None, :], (rows < M)[:, None] & (cols < N)[None, :]
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if delta is not None:
        rounded = (values + tl.load(delta + at, mask=inside, other=0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(total + at, rounded, mask=inside)
        values = rounded.to(tl.float32)
    tl.store(rstd + rows, tl.rsqrt(tl.sum(values * values, axis=1) / N + eps), mask=rows < M)


@triton.jit(do_not_specialize=["M"])
def _norm_backward(
    grad, x, rstd, gain, skip_grad, x_grad, gain_grads, M, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    cols = tl.arange(0, BN)
    gains = tl.load(gain + cols, mask=cols < N, other=0.0).to(tl.float32)
    gain_grad = tl.zeros((BM, BN), tl.float32)
    for start in range(tl.program_id(0) * BM, M, tl.num_programs(0) * BM):
        rows = (start + tl.arange(0, BM)).to(tl.int64)
        at, inside = rows[:, None] * N + cols[None, :], (rows < M)[:, None] & (cols < N)[None, :]
        factor = tl.load(rstd + rows, mask=rows < M, other=0.0)[:, None]
        unit = tl.load(x + at, mask=inside, other=0.0).to(tl.float32) * factor
        grads = tl.load(grad + at, mask=inside, other=0.0).to(tl.float32)
        gain_grad += grads * unit
        scaled = grads * gains[None, :]
        result = (scaled - unit * (tl.sum(scaled * unit, axis=1) / N)[:, None]) * factor
        if skip_grad is not None:
            result += tl.load(skip_grad + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(x_grad + at, result.to(x_grad.dtype.element_ty), mask=inside)
    tl.store(gain_grads + tl.program_id(0) * N + cols, tl.sum(gain_grad, axis=0), mask=cols < N)


def _tiling(width: int) -> dict[str, Any]:
    """Tiles of at least 2048 elements, 16 for each thread."""
    tile_width = triton.next_power_of_2(width)
    tile_height = max(1, 2048 // tile_width)
    warps = min(16, tile_height * tile_width // 512)
    return {"N": width, "BM": tile_height, "BN": tile_width, "num_warps": warps}


def add_and_rstd(x: Tensor, delta: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    x, delta = dense(x), None if delta is None else dense(delta)
    total = x if delta is None else torch.empty_like(x)
    rstd, tiling = x.new_empty(len(x), dtype=torch.float32), _tiling(x.shape[1])
    launch(
        _add_and_rstd,
        (triton.cdiv(len(x), tiling["BM"]),),
        x,
        delta,
        total,
        rstd,
        len(x),
        float(eps),
        **tiling,
    )
    return total, rstd


def sample_add_and_rstd(x: Tensor, delta: Tensor | None, eps: float) -> Sample:
    shape = 37, x.shape[1]
    return (shape[1], dtypes_of(x, delta)), lambda: (
        sample_like(x, *shape),
        None if delta is None else sample_like(delta, *shape, seed=1),
        0.1,
    )


def norm_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, gain: Tensor, skip_grad: Tensor | None
) -> tuple[Tensor, Tensor]:
    x, tiling = dense(x), _tiling(x.shape[1])
    programs = min(triton.cdiv(len(x), tiling["BM"]), resident_programs(x.device))
    x_grad, gain_grads = torch.empty_like(x), x.new_empty((programs, x.shape[1]), dtype=torch.float32)
    skip_grad = None if skip_grad is None else dense(skip_grad)
    launch(
        _norm_backward,
        (programs,),
        dense(grad),
        x,
        dense(rstd),
        dense(gain),
        skip_grad,
        x_grad,
        gain_grads,
        len(x),
        **tiling,
    )
    return x_grad, gain_grads.sum(0)


def sample_norm_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, gain: Tensor, skip_grad: Tensor | None
) -> Sample:
    width = x.shape[1]
    height = resident_programs(x.device) * _tiling(width)["BM"] + 3  # some programs loop
    return (width, dtypes_of(grad, x, gain, skip_grad)), lambda: (
        sample_like(grad, height, width),
        sample_like(x, height, width, seed=1),
        sample_like(rstd, height, seed=2),
        sample_like(gain, width, seed=3),
        None if skip_grad is None else sample_like(skip_grad, height, width, seed=4),
    )
