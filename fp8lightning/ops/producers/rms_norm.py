"""RMS normalization, and its backward pass."""
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops.dispatch import agrees_on, dtypes_of, op, sample_like
from fp8lightning.ops.jit import jit, tl
from fp8lightning.ops.launch import Launcher, dense, resident_programs
from fp8lightning.ops.producers.base import Inputs, Producer, inside, load_tile
from fp8lightning.ops.tiles import TILES, Tile, of_full_rows


def _rstd(x: Tensor, eps: float) -> Tensor:
    """The reciprocal of each row's RMS."""
    return (x.float().square().mean(1) + eps).rsqrt()


@jit
def _rstd_of_tile(x, N, eps):
    return tl.rsqrt(tl.sum(x * x, axis=1) / N + eps)


@jit
def _rms_norm(arguments, rows, cols, M, N):
    x, weight, rstd_at, eps = arguments
    x = load_tile(x, rows, cols, N, inside(rows, cols, M, N))
    if arguments[2] is None:
        rstd = tl.where(rows < M, _rstd_of_tile(x, N, eps), 0.0)
    else:
        rstd = tl.load(rstd_at + rows, mask=rows < M, other=0.0)
    return (x * rstd[:, None] * tl.load(weight + cols, mask=cols < N, other=0.0).to(tl.float32)[None, :],)


class RMSNorm(Producer):
    """Of (x, weight, rstd or None, eps).

    Without `rstd` a program takes full rows. That suits the data, but would scatter the transposed data.
    """

    function = staticmethod(_rms_norm)

    def values(self, inputs: Inputs) -> Tensor:
        x, weight, rstd, eps = inputs
        return x.float() * (_rstd(x, eps) if rstd is None else rstd)[:, None] * weight.float()

    def for_rows(self, inputs: Inputs, rows: slice) -> Inputs:
        x, weight, rstd, eps = inputs
        return x[rows], weight, None if rstd is None else rstd[rows], eps

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        x, weight, rstd, eps = inputs
        return dense(x), dense(weight), None if rstd is None else dense(rstd), eps

    def tile(self, inputs: Inputs) -> Tile:
        x, _, rstd, _ = inputs
        return of_full_rows(TILES["norm"], max(16, x.shape[1])) if rstd is None else TILES["elementwise"]

    def variant(self, inputs: Inputs) -> Hashable:
        x, weight, rstd, _ = inputs
        return x.dtype, weight.dtype, x.shape[1] if rstd is None else None

    def sample(self, inputs: Inputs, height: int, width: int) -> Inputs:
        x, weight, rstd, _ = inputs
        width = x.shape[1] if rstd is None else width
        rstd = None if rstd is None else sample_like(rstd, height, seed=2)
        return sample_like(x, height, width), sample_like(weight, width, seed=1), rstd, 0.1


RMS_NORM = RMSNorm("rms_norm")


@jit
def _backward(
    grad, x, weight, skip_grad, x_grad, weight_grads, rstd_at, M, eps,
    N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    cols = tl.arange(0, BN)
    weights = tl.load(weight + cols, mask=cols < N, other=0.0).to(tl.float32)
    weight_grad = tl.zeros((BM, BN), tl.float32)
    for start in range(tl.program_id(0) * BM, M, tl.num_programs(0) * BM):
        rows = start + tl.arange(0, BM)
        mask = inside(rows, cols, M, N)
        values, grads = load_tile(x, rows, cols, N, mask), load_tile(grad, rows, cols, N, mask)
        rstd = tl.where(rows < M, _rstd_of_tile(values, N, eps), 0.0)
        tl.store(rstd_at + rows, rstd, mask=rows < M)
        unit, scaled = values * rstd[:, None], grads * weights[None, :]
        weight_grad += grads * unit
        result = (scaled - unit * (tl.sum(scaled * unit, axis=1) / N)[:, None]) * rstd[:, None]
        if skip_grad is not None:
            result += load_tile(skip_grad, rows, cols, N, mask)
        at = rows.to(tl.int64)[:, None] * N + cols[None, :]
        tl.store(x_grad + at, result.to(x_grad.dtype.element_ty), mask=mask)
    tl.store(weight_grads + tl.program_id(0) * N + cols, tl.sum(weight_grad, axis=0), mask=cols < N)


def _backward_kernel(
    launch: Launcher, grad: Tensor, x: Tensor, weight: Tensor, skip_grad: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, (height, width) = dense(x), x.shape
    tile = of_full_rows(TILES["norm_backward"], width)
    programs = min(-(-height // tile.height), launch.resident_programs)
    x_grad, rstd = torch.empty_like(x), x.new_empty(height, dtype=torch.float32)
    weight_grads = rstd.new_empty(programs, width)
    launch(
        "rms_norm_backward", _backward, (programs, 1, 1), tile.warps,
        dense(grad), x, dense(weight), None if skip_grad is None else dense(skip_grad),
        x_grad, weight_grads, rstd, height, eps, width, tile.height, tile.width,
    )  # fmt: skip
    return x_grad, weight_grads.sum(0), rstd


def _backward_sample(grad: Tensor, x: Tensor, weight: Tensor, skip_grad: Tensor | None, _: float) -> Any:
    width = x.shape[1]
    height = resident_programs(x.device) * of_full_rows(TILES["norm_backward"], width).height + 3  # some loop
    return (
        sample_like(grad, height, width),
        sample_like(x, height, width, seed=1),
        sample_like(weight, width, seed=2),
        None if skip_grad is None else sample_like(skip_grad, height, width, seed=3),
        0.1,
    )


@op(_backward_kernel, lambda *args: (args[1].shape[1], dtypes_of(*args[:4])), agrees_on(_backward_sample))
def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, skip_grad: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of x, with that of its skip connection added; the weight's, in float32; and `rstd`."""
    rstd = _rstd(x, eps)
    unit, scaled = x.float() * rstd[:, None], grad.float() * weight.float()
    x_grad = (scaled - unit * (scaled * unit).mean(1, keepdim=True)) * rstd[:, None]
    if skip_grad is not None:
        x_grad += skip_grad
    return x_grad.to(x.dtype), (grad.float() * unit).sum(0), rstd
