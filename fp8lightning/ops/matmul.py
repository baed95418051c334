"""The FP8 matmul. Its kernel is cuBLASLt's."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.ops.dispatch import agrees_on, op
from fp8lightning.ops.fp8 import FP8Tensor, to_float32
from fp8lightning.ops.launch import Launcher, dense

_TENSORWISE = F.ScalingType.TensorWise


def scaled_matmul(
    a: FP8Tensor,
    b: FP8Tensor,
    shape: tuple[int, int],
    dtype: torch.dtype,
    fast_accum: bool,
    bias: Tensor | None = None,
) -> Tensor:
    """`a @ b.T + bias` from the operands' data, cut from its padded size down to `shape`."""
    assert a.data is not None and b.data is not None
    (height, width), late_bias = shape, None
    if bias is not None:
        bias = F.pad(bias, (0, b.data.shape[0] - bias.shape[0]))  # a copy, and so aligned as cuBLASLt wants
        # It adds a bias only to a 16-bit output.
        bias, late_bias = (None, bias[:width]) if dtype == torch.float32 else (bias.to(dtype), None)
    operands = a.data, b.data, a.scale, b.scale, fast_accum, dtype, bias
    if torch.compiler.is_compiling() and a.data.is_cuda:
        product = _scaled_mm(None, *operands)
    else:
        product = _multiply(*operands)
    if height % 16 or width % 16:
        product = product[:height, :width].contiguous()
    return product if late_bias is None else product + late_bias


def scaled_matmul_add(total: Tensor, a: FP8Tensor, b: FP8Tensor, fast_accum: bool, in_place: bool) -> Tensor:
    """`total + a @ b.T` in `total`'s dtype. The matmul itself adds, unless the operands are padded."""
    assert a.data is not None and b.data is not None
    height, width = total.shape
    is_padded = height % 16 or width % 16
    if torch.compiler.is_compiling() or is_padded or ((addend := dense(total)) is not total and in_place):
        product = scaled_matmul(a, b, (height, width), total.dtype, fast_accum)
        return total.add_(product) if in_place else total + product
    return _multiply_add(a.data, b.data, a.scale, b.scale, fast_accum, addend, in_place)


def _product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        # Not in place: selective activation checkpointing may keep the matmul's result.
        return (to_float32(a) @ to_float32(b).t()) * (a_scale * b_scale)


def _scaled_mm(
    _: Launcher | None,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    fast_accum: bool,
    dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    return F.scaled_mm(
        a, b.t(), a_scale, _TENSORWISE, b_scale, _TENSORWISE,
        bias=bias, output_dtype=dtype, use_fast_accum=fast_accum,
    )  # fmt: skip


def _scaled_addmm(
    _: Launcher,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    fast_accum: bool,
    total: Tensor,
    in_place: bool,
) -> Tensor:
    addmm = F.scaled_addmm_ if in_place else F.scaled_addmm
    return addmm(total, a, b.t(), a_scale, _TENSORWISE, b_scale, _TENSORWISE, use_fast_accum=fast_accum)


def _sample(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Small integers, whose sums are exact in any order and with fast accumulation."""
    generator = torch.Generator().manual_seed(0)

    def integers(like: Tensor, *shape: int) -> Tensor:
        return torch.randint(-2, 3, shape, generator=generator, device="cpu").float().to(like)

    operands = integers(a, 48, 64), integers(b, 32, 64), a_scale.new_full((), 4), b_scale.new_full((), 0.5)
    return *operands, *(integers(x, *(48, 32)[-x.ndim :]) if isinstance(x, Tensor) else x for x in rest)


def _variant(
    a: Tensor, b: Tensor, _: Tensor, __: Tensor, fast_accum: bool, dtype: torch.dtype, bias: Tensor | None
) -> Hashable:
    return a.dtype, b.dtype, fast_accum, dtype, bias is None


def _add_variant(
    a: Tensor, b: Tensor, _: Tensor, __: Tensor, fast_accum: bool, total: Tensor, in_place: bool
) -> Hashable:
    return a.dtype, b.dtype, fast_accum, total.dtype, in_place


@op(_scaled_mm, _variant, agrees_on(_sample))
def _multiply(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    fast_accum: bool,
    dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    product = _product(a, b, a_scale, b_scale)
    return (product if bias is None else product.add_(bias)).to(dtype)


@op(_scaled_addmm, _add_variant, agrees_on(_sample))
def _multiply_add(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, fast_accum: bool, total: Tensor, in_place: bool
) -> Tensor:
    product = _product(a, b, a_scale, b_scale)
    return total.add_(product) if in_place else product.add_(total).to(total.dtype)
