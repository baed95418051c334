"""Rotary position embedding (RoPE), and the gradient of the q/k/v projection behind it."""
# mypy: disable-error-code="no-untyped-def, annotation-unchecked"

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops.dispatch import agrees_on, dtypes_of, op, sample_like
from fp8lightning.ops.jit import constexpr, jit, tl
from fp8lightning.ops.launch import Launcher, dense
from fp8lightning.ops.producers.base import Inputs, Producer, inside
from fp8lightning.ops.tiles import TILES, of_full_rows


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    (cos_low, cos_high), (sin_low, sin_high) = (t.float()[:, :, None].chunk(2, dim=-1) for t in (cos, sin))
    if backward:
        sin_low, sin_high = -sin_high, -sin_low
    return torch.cat((low * cos_low - high * sin_low, high * cos_high + low * sin_high), dim=-1)


def _head_strides(x: Tensor) -> tuple[int, int, int] | None:
    """Those of batch, token and head, counted in heads; or None unless heads are aligned and contiguous."""
    (batch, token, head, inner), size = x.stride(), x.shape[3]
    if inner != 1 or x.data_ptr() % 16 or batch % size or token % size or head % size:
        return None
    return batch // size, token // size, head // size


def _with_strides(x: Tensor) -> tuple[Any, ...]:
    strides = _head_strides(x)
    return (x, *strides) if strides else _with_strides(x.new_empty(x.shape).copy_(x))


@jit
def _rope(
    x, x_batch, x_token, x_head, out, out_batch, out_token, out_head, cos, sin, angle_batch, length, heads,
    BACKWARD: tl.constexpr, SIZE: tl.constexpr, BH: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """A program rotates some heads of one token."""
    batch, token = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    head, cols = (tl.program_id(1) * BH + tl.arange(0, BH)).to(tl.int64), tl.arange(0, BN)
    HALF: tl.constexpr = SIZE // 2
    mask = inside(head, cols, heads, HALF)

    angle = (batch * angle_batch + token) * SIZE + cols
    cos_low = tl.load(cos + angle, mask=cols < HALF).to(tl.float32)[None, :]
    cos_high = tl.load(cos + angle + HALF, mask=cols < HALF).to(tl.float32)[None, :]
    sin_low = tl.load(sin + angle, mask=cols < HALF).to(tl.float32)[None, :]
    sin_high = tl.load(sin + angle + HALF, mask=cols < HALF).to(tl.float32)[None, :]
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low

    source = x + ((batch * x_batch + token * x_token + head * x_head) * SIZE)[:, None] + cols[None, :]
    low, high = tl.load(source, mask=mask).to(tl.float32), tl.load(source + HALF, mask=mask).to(tl.float32)
    # In place, a thread that holds a copy of an element must read it before another overwrites it.
    tl.debug_barrier()
    target = out + ((batch * out_batch + token * out_token + head * out_head) * SIZE)[:, None] + cols[None, :]
    tl.store(target, (low * cos_low - high * sin_low).to(out.dtype.element_ty), mask=mask)
    tl.store(target + HALF, (high * cos_high + low * sin_high).to(out.dtype.element_ty), mask=mask)


def _rope_kernel(
    launch: Launcher, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool
) -> Tensor:
    out_strides = _head_strides(out)
    if out_strides is None:
        return out.copy_(_rope_kernel(launch, x, cos, sin, out.new_empty(out.shape), backward))
    batch, length, heads, size = x.shape
    tile = of_full_rows(TILES["rope"], size // 2)
    launch(
        "rope", _rope, (batch * length, -(-heads // tile.height), 1), tile.warps,
        *_with_strides(x), out, *out_strides, dense(cos), dense(sin), length if cos.shape[0] > 1 else 0,
        length, heads, backward, size, tile.height, tile.width,
    )  # fmt: skip
    return out


def _rope_sample(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool) -> tuple[Any, ...]:
    size = x.shape[3]
    return (
        sample_like(x, 2, 3, 19, size),
        sample_like(cos, 2, 3, size, seed=1),
        sample_like(sin, 2, 3, size, seed=2),
        sample_like(out, 2, 3, 21, size, seed=3)[:, :, :19],
        backward,
    )


@op(_rope_kernel, lambda *args: (args[0].shape[3], args[4], dtypes_of(*args[:4])), agrees_on(_rope_sample))
def rope(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool) -> Tensor:
    """Rotate x [batch, length, heads, size] into `out`, which may be x itself or a slice of more heads.

    `cos` and `sin` are [batch or 1, length, size]. `backward` applies the transpose, for gradients.
    """
    return out.copy_(_rotated(x, cos, sin, backward))


@jit
def _of_qkv(head, Q_END, K_END, q, k, v):
    return tl.where(head < Q_END, q, tl.where(head < K_END, k, v))


@jit
def _qkv_grad(arguments, rows, cols, M, N):
    q, q_batch, q_token, q_head, k, k_batch, k_token, k_head, v, v_batch, v_token, v_head = arguments[:12]
    angle_batch, length = arguments[14:16]
    SIZE: tl.constexpr = arguments[16]
    Q_END: tl.constexpr = arguments[17]
    K_END: tl.constexpr = arguments[18]
    batch, token = (rows // length).to(tl.int64)[:, None], (rows % length).to(tl.int64)[:, None]
    head, entry = (cols // SIZE)[None, :], (cols % SIZE)[None, :]
    source = _of_qkv(
        head, Q_END, K_END,
        q + (batch * q_batch + token * q_token + head.to(tl.int64) * q_head) * SIZE,
        k + (batch * k_batch + token * k_token + (head - Q_END).to(tl.int64) * k_head) * SIZE,
        v + (batch * v_batch + token * v_token + (head - K_END).to(tl.int64) * v_head) * SIZE,
    )  # fmt: skip
    if SIZE % 8 == 0:  # the compiler loses the heads' alignment in the choice, and would not vectorize
        source = tl.multiple_of(source, [16, 16])
    mask = inside(rows, cols, M, N)
    values = tl.load(source + entry, mask=mask, other=0.0).to(tl.float32)
    if arguments[12] is not None:
        mask &= head < K_END
        angle = (batch * angle_batch + token) * SIZE
        HALF: tl.constexpr = SIZE // 2
        partner = ((cols + HALF) % SIZE)[None, :]
        values *= tl.load(arguments[12] + angle + entry, mask=mask, other=1.0).to(tl.float32)
        turned = tl.load(source + partner, mask=mask, other=0.0).to(tl.float32)
        turned *= tl.load(arguments[13] + angle + partner, mask=mask, other=0.0).to(tl.float32)
        values += tl.where(entry < HALF, turned, -turned)
    return (values,)


@functools.cache
def _head_constants(size: int, q_heads: int, k_heads: int) -> tuple[Any, ...]:
    return constexpr(size), constexpr(q_heads), constexpr(q_heads + k_heads)


class QKVGrad(Producer):
    """The gradient of the joined projection, [tokens, all heads' entries], of (dq, dk, dv, cos, sin).

    Each gradient is [batch, length, heads, size]. dq and dk are rotated back, unless `cos` is None.
    """

    function = staticmethod(_qkv_grad)
    tile_name = "rope_grad"

    def values(self, inputs: Inputs) -> Tensor:
        q, k, v, cos, sin = inputs
        if cos is not None:
            q, k = _rotated(q, cos, sin, True), _rotated(k, cos, sin, True)
        return torch.cat((q.float(), k.float(), v.float()), dim=2).flatten(2).flatten(0, 1)

    def shape(self, inputs: Inputs) -> tuple[int, int]:
        batch, length, heads, size = inputs[0].shape
        return batch * length, (heads + inputs[1].shape[2] + inputs[2].shape[2]) * size

    def for_rows(self, inputs: Inputs, rows: slice) -> Inputs:
        index, length = torch.arange(rows.start, rows.stop, device=inputs[0].device), inputs[0].shape[1]
        return [None if x is None else x[index // length % len(x), index % length][None] for x in inputs]

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        q, k, v, cos, sin = inputs
        _, length, heads, size = q.shape
        angles = (None, None, 0) if cos is None else (dense(cos), dense(sin), length * (cos.shape[0] > 1))
        return (
            *_with_strides(q), *_with_strides(k), *_with_strides(v), *angles, length,
            *_head_constants(size, heads, k.shape[2]),
        )  # fmt: skip

    def variant(self, inputs: Inputs) -> Hashable:
        return dtypes_of(*inputs), inputs[0].shape[2:], inputs[1].shape[2]

    def sample(self, inputs: Inputs, height: int, width: int) -> Inputs:
        return [
            None if x is None else sample_like(x, 3, height // 3, *x.shape[2:], seed=seed)
            for seed, x in enumerate(inputs)
        ]


QKV_GRAD = QKVGrad("qkv_grad")
