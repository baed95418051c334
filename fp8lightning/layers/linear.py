"""The FP8 linear layer."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fp8lightning.layers.autograd import compute_dtype, fresh, refuse_double_backward
from fp8lightning.layers.converted import Converted
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.ops.cast import cast_gradient
from fp8lightning.ops.fp8 import transposed_only
from fp8lightning.ops.producers.stack import STACK


class _LinearFunction(torch.autograd.Function):
    """x [tokens, in] @ weight.T + bias. Only x's FP8 cast is kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        matrix: FP8Matrix,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        offset, bias = matrix.centre(x, weight, bias)
        x8 = matrix.cast_input(x, offset, training and ctx.needs_input_grad[1])
        w8 = matrix.cast_weights((weight,), training)
        ctx.save_for_backward(x8.data_t, x8.scale_t, w8.data_t, w8.scale_t, weight)
        ctx.matrix, ctx.x_width, ctx.x_dtype = matrix, x.shape[1], x.dtype
        shape = x.shape[0], weight.shape[1 if matrix.stored_transposed else 0]
        return fresh(matrix.output(x8, w8, shape, dtype, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x_t, x_scale, w_t, w_scale, weight = ctx.saved_tensors
        matrix, (for_x, for_weight, for_bias) = ctx.matrix, ctx.needs_input_grad[:3]
        dy, _, bias_grad = cast_gradient(matrix.grad, STACK, (grad,), for_x, for_weight, for_bias)
        (weight_grad,) = matrix.weight_grads(dy, transposed_only(x_t, x_scale), (weight,), (for_weight,))
        x_grad = None
        if for_x:
            w8 = matrix.recast_weights((weight,), transposed_only(w_t, w_scale))
            x_grad = matrix.input_grad(dy, w8, (grad.shape[0], ctx.x_width), ctx.x_dtype)
        return x_grad, weight_grad, bias_grad, None, None, None


class Engine(Protocol):
    """What a back end gives each layer that it converts."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The layer's output in `dtype`, for x [tokens, in] with at least one token."""


class NativeEngine:
    def __init__(self, matrix: FP8Matrix) -> None:
        self.matrix = matrix

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _LinearFunction.apply(x, weight, bias, self.matrix, dtype, torch.is_grad_enabled())


def stores_transposed(layer: nn.Module) -> bool:
    """Whether the layer's weight is [in, out], as in GPT-2's Conv1D."""
    return not isinstance(layer, nn.Linear)


class FP8Linear(Converted):
    """Mixed into an `nn.Linear` or a `Conv1D`, this hands its matmuls to a back end's engine."""

    fp8_engine: Engine
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def name_for(cls, base: type[nn.Module]) -> str:
        return f"FP8{base.__name__}"

    def forward(self, input: Tensor) -> Tensor:
        if not self.runs_fp8() or input.is_nested or input.numel() == 0:
            return super().forward(input)
        weight, width = self.weight, input.shape[-1]
        expected = weight.shape[0 if stores_transposed(self) else 1]
        if width != expected:  # padding could hide it
            raise RuntimeError(f"This layer takes {expected} features, but its input has {width}.")
        output = self.fp8_engine(input.reshape(-1, width), weight, self.bias, compute_dtype(input))
        return output.view(*input.shape[:-1], output.shape[1])


def matrix_of(layer: object) -> FP8Matrix | None:
    """The layer's own matrix, if the native back end has converted it."""
    if isinstance(layer, FP8Linear) and layer.fp8_origin is not None:
        engine = layer.fp8_engine
        return engine.matrix if isinstance(engine, NativeEngine) else None
    return None
