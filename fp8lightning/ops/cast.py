"""Computing a producer's matrix and casting it to FP8, in one pass over memory."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fp8lightning.ops.cast_check import check_cast, check_evaluate, matrix_variant
from fp8lightning.ops.cast_kernel import Outputs, Request, cast_kernel, evaluate_kernel
from fp8lightning.ops.dispatch import op
from fp8lightning.ops.flushed_rows import flushes_rows, row_peaks
from fp8lightning.ops.fp8 import E4M3, FP8Tensor, empty_padded, pad_matrix, quantize, scale_for
from fp8lightning.ops.observers import is_observed, show
from fp8lightning.ops.producers.base import Inputs, Producer
from fp8lightning.ops.quantizer import Quantizer


def cast(
    quantizer: Quantizer,
    producer: Producer,
    inputs: Inputs,
    data: bool = True,
    data_t: bool = True,
    scale: Tensor | None = None,
) -> FP8Tensor:
    """The layouts asked for. The scale follows from the matrix's amax, unless one is given."""
    return _run(Request(quantizer, producer, inputs, data, data_t, scale)).matrix


def cast_again(
    quantizer: Quantizer, producer: Producer, inputs: Inputs, scale: Tensor, data: bool, data_t: bool
) -> FP8Tensor:
    """Repeat an earlier cast of the same values, with its scale. Observers have seen it already."""
    return _run(Request(quantizer, producer, inputs, data, data_t, scale), is_new=False).matrix


def cast_gradient(
    quantizer: Quantizer,
    producer: Producer,
    inputs: Inputs,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
    byproduct_scale: Tensor | None = None,
) -> Outputs:
    """What a linear layer needs of its output's gradient. With its scale, the byproduct is cast too."""
    return _run(Request(quantizer, producer, inputs, for_input, for_weight, None, byproduct_scale, for_bias))


def evaluate(producer: Producer, inputs: Inputs, dtype: torch.dtype) -> Tensor:
    """The producer's matrix in high precision, for a layer that stays out of FP8."""
    return _evaluate(inputs[0], producer, inputs, dtype)


def _run(request: Request, is_new: bool = True) -> Outputs:
    quantizer, producer, inputs = request[:3]
    if torch.compiler.is_compiling():
        tensors = [each for each in inputs if not isinstance(each, float)]
        floats = list(inputs[len(tensors) :])
        scale, *made = _opaque_cast(
            quantizer.handle, quantizer.dtype, producer.name, tensors, floats, *request[3:], is_new
        )
        wanted = request.data, request.data_t, request.byproduct_scale is not None, request.sum_columns
        data, data_t, byproduct_t, sums = (made.pop(0) if each else None for each in wanted)
        return Outputs(FP8Tensor(data, scale, data_t, scale), byproduct_t, sums)
    quantizer.used = True
    result = _cast(inputs[0], request)
    if is_new and is_observed():
        _show_observers(quantizer, producer, inputs, result.matrix)
    return result


def _variant(_: Tensor, request: Request) -> Hashable:
    quantizer, producer, inputs, data, data_t, scale, byproduct_scale, sum_columns = request
    flags = data, data_t, scale is None, byproduct_scale is None, sum_columns
    return matrix_variant(producer, inputs), quantizer.dtype, quantizer.role, flags


@op(cast_kernel, _variant, check_cast)
def _cast(first: Tensor, request: Request) -> Outputs:
    quantizer, producer, inputs, with_data, with_data_t, scale, byproduct_scale, sum_columns = request
    values, byproduct_t = producer.values(inputs), None
    if scale is None:
        length = producer.tile(inputs).width
        peaks = torch.cat([row_peaks(part, length) for part in values.chunk(producer.parts, 1)], 1)
        scale = 1 / scale_for(peaks.amax(), quantizer.dtype)
        quantizer.raise_flag(flushes_rows(peaks, quantizer.dtype, quantizer.role))
    data = quantize(pad_matrix(values), 1 / scale, quantizer.dtype)
    if producer.byproduct and byproduct_scale is not None:
        byproduct = pad_matrix(producer.byproduct.values(inputs[:1]))
        byproduct_t = quantize(byproduct, 1 / byproduct_scale, E4M3).t().contiguous()
    matrix = FP8Tensor(
        data.contiguous() if with_data else None, scale, data.t().contiguous() if with_data_t else None, scale
    )
    return Outputs(matrix, byproduct_t, values.sum(0) if sum_columns else None)


@op(evaluate_kernel, lambda _, *args: (matrix_variant(*args[:2]), args[2]), check_evaluate)
def _evaluate(first: Tensor, producer: Producer, inputs: Inputs, dtype: torch.dtype) -> Tensor:
    return producer.values(inputs).to(dtype)


def _show_observers(quantizer: Quantizer, producer: Producer, inputs: Inputs, result: FP8Tensor) -> None:
    def piece(rows: slice) -> tuple[Tensor, Tensor]:
        values = producer.values(producer.for_rows(inputs, rows)).detach()
        return values, result.dequantized(rows)[:, : values.shape[1]]

    show(quantizer, producer.shape(inputs), piece)


@torch.library.custom_op("fp8lightning::cast", mutates_args=())
def _opaque_cast(
    handle: Tensor,
    dtype: torch.dtype,
    producer: str,
    tensors: Sequence[Tensor | None],
    floats: Sequence[float],
    data: bool,
    data_t: bool,
    scale: Tensor | None,
    byproduct_scale: Tensor | None,
    sum_columns: bool,
    is_new: bool,
) -> list[Tensor]:
    """A cast as one node of a compiled graph: the scale, which may not alias an input, and what was asked."""
    subject = Quantizer.of(handle), Producer.by_name[producer], [*tensors, *floats]
    matrix, *others = _run(Request(*subject, data, data_t, scale, byproduct_scale, sum_columns), is_new)
    made = matrix.scale if scale is None else scale.clone(), matrix.data, matrix.data_t, *others
    return [each for each in made if isinstance(each, Tensor)]


@_opaque_cast.register_fake
def _(
    handle: Tensor,
    dtype: torch.dtype,
    producer: str,
    tensors: Sequence[Tensor],
    floats: Sequence[float],
    data: bool,
    data_t: bool,
    scale: Tensor | None,
    byproduct_scale: Tensor | None,
    sum_columns: bool,
    is_new: bool,
) -> list[Tensor]:
    first, named = tensors[0], Producer.by_name[producer]
    height, width = named.shape(tensors)
    made = [
        (True, first.new_empty((), dtype=torch.float32)),
        (data, empty_padded(first, height, width, dtype)),
        (data_t, empty_padded(first, width, height, dtype)),
        (byproduct_scale is not None, empty_padded(first, width // named.parts, height, E4M3)),
        (sum_columns, first.new_empty(width, dtype=torch.float32)),
    ]
    return [tensor for wanted, tensor in made if wanted]
