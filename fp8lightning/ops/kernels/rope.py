"""The kernel of `ops.rope`. A program rotates some heads of one token."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from fp8lightning.ops.dispatch import launch
from fp8lightning.ops.kernels.common import Sample, dense, dtypes_of, sample_like

_STRIDES = ["x_batch", "x_token", "x_head", "out_batch", "out_token", "out_head", "angle_batch"]


@triton.jit(do_not_specialize=["length", "heads", *_STRIDES])
def _rotate(
    x, cos, sin, out, length, heads,
    x_batch, x_token, x_head, out_batch, out_token, out_head, angle_batch,  # strides, in heads
    BACKWARD: tl.constexpr, SIZE: tl.constexpr, BH: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    batch, token = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    head, cols = (tl.program_id(1) * BH + tl.arange(0, BH)).to(tl.int64), tl.arange(0, BN)
    HALF: tl.constexpr = SIZE // 2
    inside = (head < heads)[:, None] & (cols < HALF)[None, :]

    angle = (batch * angle_batch + token) * SIZE + cols
    cos_low = tl.load(cos + angle, mask=cols < HALF).to(tl.float32)[None, :]
    cos_high = tl.load(cos + angle + HALF, mask=cols < HALF).to(tl.float32)[None, :]
    sin_low = tl.load(sin + angle, mask=cols < HALF).to(tl.float32)[None, :]
    sin_high = tl.load(sin + angle + HALF, mask=cols < HALF).to(tl.float32)[None, :]
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low

    source = x + ((batch * x_batch + token * x_token + head * x_head) * SIZE)[:, None] + cols[None, :]
    low, high = (
        tl.load(source, mask=inside).to(tl.float32),
        tl.load(source + HALF, mask=inside).to(tl.float32),
    )
    # In place, a thread that holds a copy of an element must read it before another overwrites it.
    tl.debug_barrier()
    target = out + ((batch * out_batch + token * out_token + head * out_head) * SIZE)[:, None] + cols[None, :]
    tl.store(target, (low * cos_low - high * sin_low).to(out.dtype.element_ty), mask=inside)
    tl.store(target + HALF, (high * cos_high + low * sin_high).to(out.dtype.element_ty), mask=inside)


def _is_whole_heads(x: Tensor) -> bool:
    """Whether x is aligned, contiguous heads, each a whole number of heads from the next."""
    *outer, inner = x.stride()
    return inner == 1 and x.data_ptr() % 16 == 0 and all(stride % x.shape[3] == 0 for stride in outer)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool) -> Tensor:
    if not _is_whole_heads(out):
        return out.copy_(rotate(x, cos, sin, out.new_empty(out.shape), backward))
    if not _is_whole_heads(x):
        x = x.new_empty(x.shape).copy_(x)
    batch, length, heads, size = x.shape
    tile_width = triton.next_power_of_2(size // 2)
    tile_heads = max(1, 512 // tile_width)
    launch(
        _rotate, (batch * length, triton.cdiv(heads, tile_heads)),
        x, dense(cos), dense(sin), out, length, heads,
        *(stride // size for stride in (*x.stride()[:3], *out.stride()[:3])), length if len(cos) > 1 else 0,
        backward, size, tile_heads, tile_width, num_warps=2,
    )  # fmt: skip
    return out


def sample_rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool) -> Sample:
    size = x.shape[3]
    return (size, backward, dtypes_of(x, cos, sin, out)), lambda: (
        sample_like(x, 2, 3, 19, size),
        sample_like(cos, 2, 3, size, seed=1),
        sample_like(sin, 2, 3, size, seed=2),
        sample_like(out, 2, 3, 21, size, seed=3)[:, :, :19],
        backward,
    )
