"""The second half of a decoder block: x + mlp(norm(x)), gated or not."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from fp8lightning.layers.autograd import as_residual, compute_dtype, fresh, refuse_double_backward
from fp8lightning.layers.converted import has_hooks
from fp8lightning.layers.forward_code import UNTESTED, code_of
from fp8lightning.layers.linear import matrix_of
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.layers.normed_input import (
    is_plain_fp8,
    joined_bias,
    normed_projection_backward,
    projection_obstacle,
)
from fp8lightning.ops.cast import cast, cast_again, cast_gradient
from fp8lightning.ops.fp8 import FP8Tensor, transposed_only
from fp8lightning.ops.producers.activation import Activated, Activation
from fp8lightning.ops.producers.rms_norm import RMS_NORM
from fp8lightning.ops.producers.stack import STACK

_ACTIVATION_FILES = ["silu", "gelu"]  # in ops/producers/
ACTIVATIONS: list[Activation] = [
    each
    for file in _ACTIVATION_FILES
    for each in import_module(f"fp8lightning.ops.producers.{file}").ACTIVATIONS
]

# The body of the forward, and whether it is gated.
TESTED_MLPS = {
    "_2 = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))\nreturn _2": True,
    "return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))": True,
    "return self.down_proj(self.act_fn(self.up_proj(x)))": False,
}


class _MLP(torch.autograd.Function):
    """All of x + down(activation(up(norm(x)))) but its last matmul, for x [tokens, width].

    It returns x, which stands for the output in the graph, and the operands of `_AddDown`. That matmul is
    apart so that activation checkpointing, which stops at the last saved tensor, need not repeat it.

    Neither the normalized x nor the activation exists outside FP8. The backward pass casts them again, from
    x and from `hidden`, the first matmul's output. With `recompute` it multiplies that out again too.
    """

    @staticmethod
    def forward(
        ctx: Any,
        up: FP8Matrix,
        down: FP8Matrix,
        activation: Activated,
        eps: float,
        dtype: torch.dtype,
        training: bool,
        recompute: bool,
        x: Tensor,
        up_bias: Tensor | None,
        down_weight: Tensor,
        norm_weight: Tensor,
        *up_weights: Tensor,
    ) -> tuple[Tensor, FP8Tensor, FP8Tensor]:
        normed = cast(up.input, RMS_NORM, (x, norm_weight, None, eps), True, False)
        up8 = up.cast_weights(up_weights, training)
        shape = x.shape[0], len(up_weights) * up_weights[0].shape[0]
        hidden = up.output(normed, up8, shape, dtype, up_bias)
        activated = cast(down.input, activation, (hidden,), True, False)
        down8 = down.cast_weights((down_weight,), training)
        ctx.save_for_backward(
            x, None if recompute else hidden, normed.scale, activated.scale,
            up8.data if recompute and up8.data_t is not None else None, up8.data_t, up8.scale,
            down8.data_t, down8.scale, up_bias, down_weight, norm_weight, *up_weights,
        )  # fmt: skip
        ctx.up, ctx.down, ctx.activation, ctx.eps, ctx.dtype = up, down, activation, eps, dtype
        return fresh(x), activated, down8

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, hidden, normed_scale, activated_scale, up_data, up_t, up_scale, *rest = ctx.saved_tensors
        down_t, down_scale, up_bias, down_weight, norm_weight, *up_weights = rest
        up, down, eps, dtype = ctx.up, ctx.down, ctx.eps, ctx.dtype
        for_up_bias, for_down, *needed = ctx.needs_input_grad[8:]
        tokens, inner = x.shape[0], up_weights[0].shape[0]

        up8 = up.recast_weights(up_weights, FP8Tensor(up_data, up_scale, up_t, up_scale), hidden is None)
        if hidden is None:
            normed = cast_again(up.input, RMS_NORM, (x, norm_weight, None, eps), normed_scale, True, False)
            hidden = up.output(normed, up8, (tokens, len(up_weights) * inner), dtype, up_bias)
            del normed

        dy = cast(down.grad, STACK, (grad,), True, for_down)
        down8 = down.recast_weights((down_weight,), transposed_only(down_t, down_scale))
        inputs = hidden, down.input_grad(dy, down8, (tokens, inner), dtype)
        hidden_grad, activated_t, up_bias_grad = cast_gradient(
            up.grad, ctx.activation.grad, inputs, True, any(needed[1:]), for_up_bias,
            activated_scale if for_down else None,
        )  # fmt: skip
        del hidden, inputs, down8
        activated = transposed_only(activated_t, activated_scale)
        down_grads = down.weight_grads(dy, activated, (down_weight,), (for_down,))
        del dy, activated, activated_t

        x_grad, *grads = normed_projection_backward(
            up, hidden_grad, up8, up_weights, needed, x, norm_weight, normed_scale, eps, grad, dtype
        )
        return *[None] * 7, x_grad, up_bias_grad, *down_grads, *grads


class _AddDown(torch.autograd.Function):
    """The last matmul of `_MLP`, whose backward pass does all the work."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: FP8Matrix, activated: FP8Tensor, down8: FP8Tensor) -> Tensor:
        return fresh(down.output_plus(x, activated, down8))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


def up_layers(mlp: Any) -> tuple[Any, ...]:
    return (mlp.gate_proj, mlp.up_proj) if TESTED_MLPS[code_of(mlp).body] else (mlp.up_proj,)


def mlp_obstacle(norm: nn.Module, mlp: Any) -> str | None:
    """What keeps this half, as it is now, from running fused."""
    if code_of(mlp).body not in TESTED_MLPS:
        return UNTESTED
    layers, out, act_fn = up_layers(mlp), mlp.down_proj, mlp.act_fn
    if not is_plain_fp8(out):
        return "a projection is excluded or has an adapter"
    if obstacle := projection_obstacle(norm, layers):
        return obstacle
    if layers[0].out_features != layers[-1].out_features:
        return "its gate has another width"
    if _activation_of(act_fn) is None:
        return "its activation is not one that has been tested"
    return "a module inside it has hooks" if has_hooks(norm, mlp, act_fn, out, *layers) else None


def mlp_half(x: Tensor, norm: Any, mlp: Any, up: FP8Matrix, recompute: bool) -> Tensor:
    """x and the result are [tokens, width]."""
    layers, out, activation = up_layers(mlp), mlp.down_proj, _activation_of(mlp.act_fn)
    assert activation is not None
    down, dtype = matrix_of(out), compute_dtype(x)
    rows, activated, down8 = _MLP.apply(
        up, down, activation.gated if len(layers) == 2 else activation.plain,
        float(norm.variance_epsilon), dtype, torch.is_grad_enabled(), recompute,
        as_residual(x, dtype), joined_bias(layers), out.weight, norm.weight,
        *[layer.weight for layer in layers],
    )  # fmt: skip
    rows = _AddDown.apply(rows, down, activated, down8)
    return rows if out.bias is None else rows + out.bias.to(rows.dtype)


def _activation_of(module: Any) -> Activation | None:
    if isinstance(module, nn.Module):
        body = code_of(module).body
        for activation in ACTIVATIONS:
            if activation.is_computed_by(module, body):
                return activation
    return None
