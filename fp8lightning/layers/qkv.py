"""The way into attention: norm, one matmul for queries, keys and values, and their rotation."""

from typing import Any

import torch
from torch import Tensor

from fp8lightning.layers.matmuls import Matmuls, fresh, refuse_double_backward
from fp8lightning.ops.cast import cast
from fp8lightning.ops.fp8 import Cast
from fp8lightning.ops.norm import add_and_rstd, norm_backward
from fp8lightning.ops.rope import rotate


class ProjectQKV(torch.autograd.Function):
    """From x [batch, length, width] to q, k and v [batch, length, heads, size], rotated if `cos` is given.

    It also returns x, for the skip connection: that gradient is then added inside the norm's kernel.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor,
        bias: Tensor | None,
        q_weight: Tensor,
        k_weight: Tensor,
        v_weight: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        matmuls: Matmuls,
        size: int,
        eps: float,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rows, weights = x.flatten(0, 1), [q_weight, k_weight, v_weight]
        heads = [weight.shape[0] // size for weight in weights]
        _, rstd = add_and_rstd(rows, None, eps)
        normed = cast(matmuls.input, "norm", rows, rstd, gain, columns=False)
        weight8 = matmuls.cast_weights(weights, training)
        qkv = matmuls.output(normed, weight8, (rows.shape[0], sum(heads) * size), dtype, bias)
        qkv = qkv.view(x.shape[0], x.shape[1], sum(heads), size)
        if cos is not None and sin is not None:
            qk = qkv[:, :, : heads[0] + heads[1]]
            rotate(qk, cos, sin, qk, False)
        ctx.save_for_backward(x, rstd, gain, cos, sin, normed.scale, weight8.columns, weight8.scale, *weights)
        ctx.matmuls = matmuls
        q, k, v = qkv.split(heads, dim=2)
        return fresh(q), fresh(k), fresh(v), fresh(x)

    @staticmethod
    def backward(
        ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, skip_grad: Tensor
    ) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, rstd, gain, cos, sin, normed_scale, weight_columns, weight_scale, *weights = ctx.saved_tensors
        rows, matmuls, needed = x.flatten(0, 1), ctx.matmuls, ctx.needs_input_grad
        if cos is None:
            grad = torch.cat((q_grad, k_grad, v_grad), dim=2)
        else:
            q_end, k_end = q_grad.shape[2], q_grad.shape[2] + k_grad.shape[2]
            grad = q_grad.new_empty((x.shape[0], x.shape[1], k_end + v_grad.shape[2], q_grad.shape[3]))
            rotate(q_grad, cos, sin, grad[:, :, :q_end], True)
            rotate(k_grad, cos, sin, grad[:, :, q_end:k_end], True)
            grad[:, :, k_end:] = v_grad
        grad = grad.view(rows.shape[0], -1)

        grad8 = cast(matmuls.grad, "plain", grad)
        normed = cast(matmuls.input, "norm", rows, rstd, gain, rows=False, scale=normed_scale)
        weight_grads = matmuls.weight_grads(grad8, normed, weights, needed[3:6])
        weight8 = matmuls.recast_weights(weights, Cast(None, weight_columns, weight_scale))
        normed_grad = matmuls.input_grad(grad8, weight8, rows.shape, grad.dtype)
        x_grad, gain_grad = norm_backward(normed_grad, rows, rstd, gain, skip_grad.flatten(0, 1))
        bias_grad = grad.sum(0, dtype=torch.float32) if needed[2] else None
        return x_grad.view_as(x), gain_grad, bias_grad, *weight_grads, *[None] * 7


class Rotate(torch.autograd.Function):
    """The rotation alone, for models that normalize each head before it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return fresh(rotate(x, cos, sin, x.new_empty(x.shape), False))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return rotate(grad, cos, sin, grad.new_empty(grad.shape), True), None, None
