"""The first half of a decoder block: x + attention(norm(x)), with one matmul for q, k and v."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8lightning.layers.autograd import as_residual, compute_dtype, fresh, refuse_double_backward
from fp8lightning.layers.converted import has_hooks
from fp8lightning.layers.forward_code import UNTESTED, code_of
from fp8lightning.layers.linear import matrix_of
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.layers.norm import is_fused_norm
from fp8lightning.layers.normed_input import (
    is_plain_fp8,
    joined_bias,
    normed_projection_backward,
    projection_obstacle,
)
from fp8lightning.ops.cast import cast, cast_again, cast_gradient
from fp8lightning.ops.fp8 import transposed_only
from fp8lightning.ops.producers.rms_norm import RMS_NORM
from fp8lightning.ops.producers.rope import QKV_GRAD, rope
from fp8lightning.ops.producers.stack import STACK

# Transformers leaves this hook on attention modules once any hidden state has been asked for.
_RECORDER = "output_capturing_hook"
_OWN_ARGUMENTS = ("position_embeddings", "attention_mask", "cache", "past_key_values")


class AttentionKind(NamedTuple):
    """How an attention's forward differs from Llama's."""

    sliding_window: Callable[[Any], int | None] | None = None  # the window that it passes on
    head_norms: bool = False  # queries and keys are normalized head by head


_LLAMA = AttentionKind()
_MISTRAL = AttentionKind(lambda attention: getattr(attention.config, "sliding_window", None))
_QWEN2 = AttentionKind(lambda attention: attention.sliding_window)
_QWEN3 = _QWEN2._replace(head_norms=True)
# By the digest of the forward's code. The second of each pair calls the cache `past_key_values`.
TESTED_ATTENTIONS = {
    **dict.fromkeys(("fcd8dcbfb413dcc0", "fb3b7c6e08d14893"), _LLAMA),
    **dict.fromkeys(("d6c0bc4f6d2be5ec", "561afc73166f84ac"), _MISTRAL),
    **dict.fromkeys(("1a674de17b11fe9b", "17e1563b34656eff"), _QWEN2),
    **dict.fromkeys(("17d613c0ca1a2279", "d5eda2a8fc35137c"), _QWEN3),
}


class _ProjectQKV(torch.autograd.Function):
    """From x [batch, length, width] to q, k and v [batch, heads, length, size], with RoPE if `cos` is given.

    It also returns x's rows, for the skip connection: that gradient is then added inside the norm's kernel.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        v_weight: Tensor,
        bias: Tensor | None,
        cos: Tensor | None,
        sin: Tensor | None,
        matrix: FP8Matrix,
        size: int,
        eps: float,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        batch, length, _ = x.shape
        rows, weights = x.flatten(0, 1), (q_weight, k_weight, v_weight)
        heads = [weight.shape[0] // size for weight in weights]
        normed = cast(matrix.input, RMS_NORM, (rows, norm_weight, None, eps), True, False)
        w8 = matrix.cast_weights(weights, training)
        qkv = matrix.output(normed, w8, (batch * length, sum(heads) * size), dtype, bias)
        qkv = qkv.view(batch, length, sum(heads), size)
        if cos is not None and sin is not None:
            qk = qkv.narrow(2, 0, heads[0] + heads[1])
            rope(qk, cos, sin, qk, False)
        ctx.save_for_backward(x, norm_weight, cos, sin, normed.scale, w8.data_t, w8.scale_t, *weights)
        ctx.matrix, ctx.eps = matrix, eps
        q, k, v = qkv.transpose(1, 2).split_with_sizes(heads, 1)
        return fresh(q), fresh(k), fresh(v), fresh(rows)

    @staticmethod
    def backward(
        ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, skip_grad: Tensor
    ) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, norm_weight, cos, sin, normed_scale, w_t, w_scale, *weights = ctx.saved_tensors
        matrix, needed = ctx.matrix, ctx.needs_input_grad
        inputs = q_grad.transpose(1, 2), k_grad.transpose(1, 2), v_grad.transpose(1, 2), cos, sin
        dy, _, bias_grad = cast_gradient(matrix.grad, QKV_GRAD, inputs, True, any(needed[2:5]), needed[5])
        w8 = matrix.recast_weights(weights, transposed_only(w_t, w_scale))
        x_grad, *grads = normed_projection_backward(
            matrix, dy, w8, weights, needed[1:5],
            x.flatten(0, 1), norm_weight, normed_scale, ctx.eps, skip_grad, q_grad.dtype,
        )  # fmt: skip
        assert x_grad is not None
        return x_grad.view_as(x), *grads, bias_grad, *[None] * 7


class _ProjectOut(torch.autograd.Function):
    """residual + x @ weight.T. Attention keeps x for its own backward pass, so no cast of it is kept."""

    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, x: Tensor, weight: Tensor, matrix: FP8Matrix, training: bool
    ) -> Tensor:
        x8, w8 = matrix.cast_input(x, None, False), matrix.cast_weights((weight,), training)
        ctx.save_for_backward(x, x8.scale, w8.data_t, w8.scale_t, weight)
        ctx.matrix = matrix
        return fresh(matrix.output_plus(residual, x8, w8))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, x_scale, w_t, w_scale, weight = ctx.saved_tensors
        matrix, for_weight, weight_grad = ctx.matrix, ctx.needs_input_grad[2], None
        dy = cast(matrix.grad, STACK, (grad,), True, for_weight)
        if for_weight:
            x8 = cast_again(matrix.input, STACK, (x,), x_scale, False, True)
            (weight_grad,) = matrix.weight_grads(dy, x8, (weight,), (True,))
        w8 = matrix.recast_weights((weight,), transposed_only(w_t, w_scale))
        return grad, matrix.input_grad(dy, w8, (x.shape[0], x.shape[1]), x.dtype), weight_grad, None, None


class _RoPE(torch.autograd.Function):
    """RoPE alone, for models that normalize each head before it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return fresh(rope(x, cos, sin, x.new_empty(x.shape), False))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return rope(grad, cos, sin, grad.new_empty(grad.shape), True), None, None


def qkv_layers(attention: Any) -> tuple[nn.Module, ...]:
    return attention.q_proj, attention.k_proj, attention.v_proj


def attention_obstacle(norm: nn.Module, attention: Any) -> str | None:
    """What keeps this half, as it is now, from running fused."""
    kind = TESTED_ATTENTIONS.get(code_of(attention).digest)
    if kind is None:
        return UNTESTED
    layers = qkv_layers(attention)
    if obstacle := projection_obstacle(norm, layers):
        return obstacle
    head_norms = (attention.q_norm, attention.k_norm) if kind.head_norms else ()
    for each in head_norms:
        if not is_fused_norm(each, attention.head_dim):
            return "its norm's forward is not one that has been tested"
    if has_hooks(attention, harmless=_RECORDER) or has_hooks(norm, *layers, *head_norms):
        return "a module inside it has hooks"
    return None


def can_serve(attention: Any, x: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether this call is one that the fused half computes."""
    angles, cache = kwargs.get("position_embeddings"), _cache(kwargs)
    if angles is None or x.dim() != 3:
        return False
    (cos, sin), (batch, length, _) = angles, x.shape
    return (
        cos.shape == sin.shape
        and cos.shape[1:] == (length, attention.head_dim)
        and cos.shape[0] in (1, batch)
        and not (cos.requires_grad or sin.requires_grad)
        # Most configs make such a cache even in training, so it must not cost the fast path.
        and (cache is None or type(cache).__name__ == "DynamicCache")
        # The attention weights are collected by a hook on the module.
        and not (
            attention._forward_hooks and kwargs.get("output_attentions", attention.config.output_attentions)
        )
    )


def attention_half(x: Tensor, norm: Any, attention: Any, matrix: FP8Matrix, kwargs: dict[str, Any]) -> Tensor:
    """The result's rows, [tokens, width]. `kwargs` are those of the attention's forward."""
    code, layers = code_of(attention), qkv_layers(attention)
    kind, home = TESTED_ATTENTIONS[code.digest], sys.modules[code.home]
    dtype, training, angles = compute_dtype(x), torch.is_grad_enabled(), kwargs["position_embeddings"]
    q, k, v, residual = _ProjectQKV.apply(
        x, norm.weight, *[layer.weight for layer in layers], joined_bias(layers),
        *((None, None) if kind.head_norms else angles),
        matrix, attention.head_dim, float(norm.variance_epsilon), dtype, training,
    )  # fmt: skip
    if kind.head_norms:
        q = _RoPE.apply(attention.q_norm.normalize(q.transpose(1, 2), dtype), *angles).transpose(1, 2)
        k = _RoPE.apply(attention.k_norm.normalize(k.transpose(1, 2), dtype), *angles).transpose(1, 2)
    if (cache := _cache(kwargs)) is not None:
        k, v = cache.update(k, v, attention.layer_idx)

    passed_on = {key: value for key, value in kwargs.items() if key not in _OWN_ARGUMENTS}
    if kind.sliding_window is not None:
        passed_on["sliding_window"] = kind.sliding_window(attention)
    attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, home.eager_attention_forward
    )
    dropout = attention.attention_dropout if attention.training else 0.0
    mixed, _ = attend(
        attention,
        q,
        k,
        v,
        kwargs.get("attention_mask"),
        dropout=dropout,
        scaling=attention.scaling,
        **passed_on,
    )

    out = attention.o_proj
    if not is_plain_fp8(out) or out.bias is not None or has_hooks(out):
        return residual + out(mixed.reshape(x.shape[0], x.shape[1], -1)).flatten(0, 1)
    mixed, residual = mixed.reshape(residual.shape[0], -1), as_residual(residual, dtype)
    return _ProjectOut.apply(residual, mixed, out.weight, matrix_of(out), training)


def _cache(kwargs: dict[str, Any]) -> Any:
    cache = kwargs.get("cache")
    return kwargs.get("past_key_values") if cache is None else cache
