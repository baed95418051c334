"""The FP8 linear layer."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fp8lightning.layers.matmuls import Matmuls, compute_dtype, fresh, refuse_double_backward
from fp8lightning.layers.mixin import Mixin
from fp8lightning.ops.cast import cast
from fp8lightning.ops.fp8 import Cast


class _LinearFunction(torch.autograd.Function):
    """x [tokens, in] @ weight.T + bias. Only the FP8 cast of x is kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        matmuls: Matmuls,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        x8, kept, bias = matmuls.cast_input(x, weight, bias, training and ctx.needs_input_grad[1])
        weight8 = matmuls.cast_weights([weight], training)
        ctx.save_for_backward(kept.columns, kept.scale, weight8.columns, weight8.scale, weight)
        ctx.matmuls, ctx.x_width, ctx.x_dtype = matmuls, x.shape[1], x.dtype
        shape = x.shape[0], weight.shape[1 if matmuls.transposed else 0]
        return fresh(matmuls.output(x8, weight8, shape, dtype, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x_columns, x_scale, weight_columns, weight_scale, weight = ctx.saved_tensors
        matmuls, (for_x, for_weight, for_bias) = ctx.matmuls, ctx.needs_input_grad[:3]
        x_grad = weight_grad = None
        if for_x or for_weight:
            grad8 = cast(matmuls.grad, "plain", grad, rows=for_x, columns=for_weight)
            (weight_grad,) = matmuls.weight_grads(
                grad8, Cast(None, x_columns, x_scale), [weight], [for_weight]
            )
        if for_x:
            weight8 = matmuls.recast_weights([weight], Cast(None, weight_columns, weight_scale))
            x_grad = matmuls.input_grad(grad8, weight8, (grad.shape[0], ctx.x_width), ctx.x_dtype)
        bias_grad = grad.sum(0, dtype=torch.float32) if for_bias else None
        return x_grad, weight_grad, bias_grad, None, None, None


class Engine(Protocol):
    """What a back end gives each layer that it converts."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The layer's output in `dtype`, for x [tokens, in] with at least one token."""


class NativeLinear(Matmuls):
    """The native back end's engine."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _LinearFunction.apply(x, weight, bias, self, dtype, torch.is_grad_enabled())


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer stores its weight as [in, out], as GPT-2's Conv1D does."""
    return not isinstance(layer, nn.Linear)


class FP8Linear(Mixin):
    """Mixed into an `nn.Linear` or a `Conv1D`, this hands its matmuls to a back end's engine."""

    fp8: Engine | None
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def name_for(cls, base: type[nn.Module]) -> str:
        return f"FP8{base.__name__}"

    def forward(self, input: Tensor) -> Tensor:
        if self.fp8 is None or input.numel() == 0:
            return super().forward(input)
        weight, width = self.weight, input.shape[-1]
        expected = weight.shape[0 if is_transposed(self) else 1]
        if width != expected:  # padding could hide it
            raise RuntimeError(f"This layer takes {expected} features, but its input has {width}.")
        output = self.fp8(input.reshape(-1, width), weight, self.bias, compute_dtype(input))
        return output.view(*input.shape[:-1], output.shape[1])
