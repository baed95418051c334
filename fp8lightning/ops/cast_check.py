"""The first-use check of the cast kernel."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops.cast_kernel import Request
from fp8lightning.ops.fp8 import E4M3, FP8Tensor, pad_matrix, quantize, scale_for, transposed_only
from fp8lightning.ops.producers.base import Inputs, Producer
from fp8lightning.ops.quantizer import Quantizer


def matrix_variant(producer: Producer, inputs: Inputs) -> Hashable:
    return producer, producer.variant(inputs), _is_aligned(producer, inputs)


def check_cast(
    kernel: Callable[..., Any], definition: Callable[..., Any], _: Tensor, request: Request
) -> None:
    like, producer, inputs, _data, _data_t, scale, byproduct_scale, sum_columns = request
    inputs, quantizer = _sample(producer, inputs), Quantizer("check", like.role, like.dtype)
    values, byproduct = producer.values(inputs), producer.byproduct
    if scale is not None:
        scale = 1 / scale_for(values.abs().max(), like.dtype)
    if byproduct and byproduct_scale is not None:
        byproduct_scale = 1 / scale_for(byproduct.values(inputs[:1]).abs().max(), E4M3)
    sample = request._replace(
        quantizer=quantizer, inputs=inputs, scale=scale, byproduct_scale=byproduct_scale
    )
    for _turn in range(2 if scale is None else 1):  # the first guess is wrong, and the second holds
        result = kernel(inputs[0], sample)
        assert_is_cast_of(result.matrix, producer, inputs, spare_bits=0 if like.exact else 1)
        if byproduct and byproduct_scale is not None:
            assert_is_cast_of(transposed_only(result.byproduct_t, byproduct_scale), byproduct, inputs[:1], 0)
        if sum_columns:
            torch.testing.assert_close(result.column_sums, values.sum(0), rtol=1e-4, atol=1e-3)
        if quantizer.guesses.flags(values.device).any():
            raise AssertionError("The rows of an ordinary matrix were taken for flushed ones.")
        quantizer.guesses.advance()


def check_evaluate(
    kernel: Callable[..., Tensor],
    definition: Callable[..., Tensor],
    _: Tensor,
    producer: Producer,
    inputs: Inputs,
    dtype: torch.dtype,
) -> None:
    inputs = _sample(producer, inputs)
    low, high = _bounds(producer, inputs)
    _assert_between(kernel(inputs[0], producer, inputs, dtype), low.to(dtype), high.to(dtype))


def assert_is_cast_of(result: FP8Tensor, producer: Producer, inputs: Inputs, spare_bits: int) -> None:
    """Raise unless every layout holds the definition's FP8 values, at a scale near the definition's."""
    amax, bounds = producer.values(inputs).abs().max(), _bounds(producer, inputs)
    transposed = None if result.data_t is None else result.data_t.t()
    for data, scale in ((result.data, result.scale), (transposed, result.scale_t)):
        if data is not None:
            ratio = float(scale_for(amax, data.dtype) * scale)
            if ratio not in [2**bits for bits in range(spare_bits + 1)]:
                raise AssertionError(f"The scale is {ratio} times the definition's.")
            _assert_between(data, *(quantize(pad_matrix(bound), 1 / scale, data.dtype) for bound in bounds))


def _is_aligned(producer: Producer, inputs: Inputs) -> bool:
    return producer.shape(inputs)[1] // producer.parts % 16 == 0


def _sample(producer: Producer, inputs: Inputs) -> Inputs:
    """Small inputs of the same variant, with full tiles and partial ones."""
    return producer.sample(inputs, 69, 144 if _is_aligned(producer, inputs) else 139)


def _bounds(producer: Producer, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The definition's values, less and plus the error of a GPU's approximate functions."""
    values = producer.values(inputs)
    slack = 0 if producer.is_exact else 1e-4 * values.abs() + 1e-6 * values.abs().max() * (values != 0)
    return values - slack, values + slack


def _assert_between(actual: Tensor, low: Tensor, high: Tensor) -> None:
    right = (low.float() <= actual.float()) & (actual.float() <= high.float())
    if not right.all():
        raise AssertionError(f"{int((~right).sum())} of {right.numel()} values are wrong.")
