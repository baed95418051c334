"""The second half of a decoder block: residual add, norm, gated MLP and residual add."""

from typing import Any

import torch
from torch import Tensor

from fp8lightning.layers.matmuls import Matmuls, fresh, refuse_double_backward
from fp8lightning.ops.cast import cast, cast_swiglu_backward
from fp8lightning.ops.fp8 import Cast
from fp8lightning.ops.norm import add_and_rstd, norm_backward


class GatedMLP(torch.autograd.Function):
    """x + down(silu(gate(norm(x))) * up(norm(x))), where x = residual + delta, both [..., width].

    Neither the normalized x nor the gated product exists outside FP8: the backward pass casts them
    again from x and from `gate_up`, and with `recompute` it multiplies out `gate_up` again too.
    """

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        delta: Tensor,
        gain: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        first: Matmuls,
        second: Matmuls,
        eps: float,
        dtype: torch.dtype,
        training: bool,
        recompute: bool,
    ) -> Tensor:
        x, rstd = add_and_rstd(residual.flatten(0, -2), delta.flatten(0, -2), eps)
        normed = cast(first.input, "norm", x, rstd, gain, columns=False)
        first8 = first.cast_weights([gate, up], training)
        gate_up = first.output(normed, first8, (x.shape[0], 2 * gate.shape[0]), dtype)
        hidden = cast(second.input, "swiglu", gate_up, columns=False)
        second8 = second.cast_weights([down], training)
        ctx.save_for_backward(
            x, rstd, gain, gate, up, down, None if recompute else gate_up, normed.scale, hidden.scale,
            first8.rows if recompute and first8.columns is not None else None,
            first8.columns, first8.scale, second8.columns, second8.scale,
        )  # fmt: skip
        ctx.first, ctx.second, ctx.dtype = first, second, dtype
        return fresh((x + second.output(hidden, second8, (x.shape[0], x.shape[1]), dtype)).view_as(residual))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, rstd, gain, gate, up, down, gate_up, normed_scale, hidden_scale, *weights8 = ctx.saved_tensors
        first, second, dtype, needed = ctx.first, ctx.second, ctx.dtype, ctx.needs_input_grad
        shape, grad = grad.shape, grad.flatten(0, -2)
        tokens, inner, recompute = x.shape[0], gate.shape[0], gate_up is None

        normed = cast(first.input, "norm", x, rstd, gain, rows=recompute, scale=normed_scale)
        first8 = first.recast_weights([gate, up], Cast(*weights8[:3]), rows=recompute)
        if recompute:
            gate_up = first.output(normed, first8, (tokens, 2 * inner), dtype)

        grad8 = cast(second.grad, "plain", grad)
        second8 = second.recast_weights([down], Cast(None, *weights8[3:]))
        hidden_grad = second.input_grad(grad8, second8, (tokens, inner), dtype)
        gate_up_grad, hidden = cast_swiglu_backward(
            first.grad, second.input, gate_up, hidden_grad, hidden_scale
        )
        del gate_up, hidden_grad, second8
        down_grads = second.weight_grads(grad8, hidden, [down], needed[5:6])
        del grad8, hidden

        first_grads = first.weight_grads(gate_up_grad, normed, [gate, up], needed[3:5])
        normed_grad = first.input_grad(gate_up_grad, first8, x.shape, dtype)
        x_grad, gain_grad = norm_backward(normed_grad, x, rstd, gain, grad)
        x_grad = x_grad.view(shape)
        return x_grad, x_grad, gain_grad, *first_grads, *down_grads, *[None] * 6
