"""The start of each half of a block: a norm, then one matmul for all the projections that read it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8lightning.layers.gradient_sums import deliver
from fp8lightning.layers.linear import matrix_of
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.layers.norm import is_fused_norm
from fp8lightning.ops.cast import cast_again
from fp8lightning.ops.fp8 import FP8Tensor
from fp8lightning.ops.producers.rms_norm import RMS_NORM, rms_norm_backward


def projection_obstacle(norm: Any, layers: Sequence[Any]) -> str | None:
    """What keeps the layers, and the norm before them, from running as one matrix."""
    for layer in layers:
        if not is_plain_fp8(layer):
            return "a projection is excluded or has an adapter"
    width, has_bias = layers[0].in_features, layers[0].bias is not None
    for layer in layers[1:]:
        if (layer.bias is not None) != has_bias:
            return "only some of its projections have biases"
    return None if is_fused_norm(norm, width) else "its norm's forward is not one that has been tested"


def is_plain_fp8(layer: Any) -> bool:
    matrix = matrix_of(layer)
    return type(matrix) is FP8Matrix and not matrix.stored_transposed


def joined_bias(layers: Sequence[Any]) -> Tensor | None:
    return None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


def normed_projection_backward(
    matrix: FP8Matrix,
    dy: FP8Tensor,
    w8: FP8Tensor,
    weights: Sequence[Tensor],
    needed: Sequence[bool],
    x: Tensor,
    norm_weight: Tensor,
    normed_scale: Tensor,
    eps: float,
    skip_grad: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    """For y = norm(x) W^T, the gradients of x, the norm's weight and `weights`. `needed` is for the last two.

    `skip_grad` is added to x's. The normalized x was not kept, and is cast again.
    """
    normed_grad = matrix.input_grad(dy, w8, (x.shape[0], x.shape[1]), dtype)
    x_grad, norm_grad, rstd = rms_norm_backward(normed_grad, x, norm_weight, skip_grad, eps)
    del normed_grad
    weight_grads: list[Tensor | None] = [None] * len(weights)
    if any(needed[1:]):
        normed = cast_again(matrix.input, RMS_NORM, (x, norm_weight, rstd, eps), normed_scale, False, True)
        weight_grads = matrix.weight_grads(dy, normed, weights, needed[1:])
    return x_grad, deliver(matrix.gradient_sums, norm_weight, norm_grad) if needed[0] else None, *weight_grads
