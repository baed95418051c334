"""The LM head and its cross entropy, in chunks of tokens, so that the full logits never exist."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.layers.autograd import fresh, refuse_double_backward
from fp8lightning.layers.gradient_sums import deliver, stacked_sum, sum_dtype
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.ops.accumulate import add_into, scaled
from fp8lightning.ops.cast import cast, evaluate
from fp8lightning.ops.fp8 import FP8Tensor, padded
from fp8lightning.ops.producers.cross_entropy import SOFTMAX_GRAD, cross_entropy
from fp8lightning.ops.producers.stack import STACK

# No entry of the softmax's gradient is beyond 1, so E5M2 holds it at this scale with no search for its amax.
_SOFTMAX_GRAD_SCALE = 2.0**-15


class _HighPrecisionHead:
    """The head's three matmuls, for one chunk after another."""

    def __init__(self, x: Tensor, weight: Tensor, dtype: torch.dtype, for_weight: bool) -> None:
        self.weight, self.dtype, self.for_weight = weight, dtype, for_weight
        self.vocab = padded(len(weight))  # cuBLAS and our kernels are several times slower on unaligned rows
        self.weight_grad: Tensor | None = None  # the chunks' sum, times `damping`
        # A sum over all tokens could overflow fp16.
        self.damping = 2.0 ** -(len(x).bit_length() // 2) if dtype == torch.float16 else 1.0

    @functools.cached_property
    def padded_weight(self) -> Tensor:
        weight, missing = self.weight.to(self.dtype), self.vocab - len(self.weight)
        return F.pad(weight, (0, 0, 0, missing)) if missing else weight

    def logits(self, x: Tensor, is_last: bool) -> Tensor:
        return x.to(self.dtype) @ self.padded_weight.t()

    def logits_grad(self, *softmax: Tensor) -> Any:
        return evaluate(SOFTMAX_GRAD, softmax, self.dtype)

    def backward(self, x: Tensor, dy: Any, is_last: bool) -> Tensor:
        """The gradient of x. That of the weight is added to `weight_grad`."""
        if self.for_weight:
            beta = 0 if self.weight_grad is None else 1
            if self.weight_grad is None:
                self.weight_grad = torch.empty_like(self.padded_weight)
            self.weight_grad.addmm_(dy.t(), x.to(self.dtype), beta=beta, alpha=self.damping)
        return dy @ self.padded_weight


class _FP8BackwardHead(_HighPrecisionHead):
    """The logits, and so the loss, stay exact."""

    def __init__(
        self, x: Tensor, weight: Tensor, dtype: torch.dtype, for_weight: bool, matrix: FP8Matrix
    ) -> None:
        super().__init__(x, weight, dtype, for_weight)
        self.matrix = matrix
        self.grad_scale = x.new_full((), _SOFTMAX_GRAD_SCALE, dtype=torch.float32)

    @functools.cached_property
    def transposed_weight(self) -> FP8Tensor:
        """Cast when first needed, by when the first logits have been freed."""
        return self.matrix.cast_weights((self.weight,), True, data=False, data_t=True)

    def transposed_input(self, x: Tensor) -> FP8Tensor:
        return cast(self.matrix.input, STACK, (x,), False, True)

    def logits_grad(self, *softmax: Tensor) -> FP8Tensor:
        return cast(self.matrix.grad, SOFTMAX_GRAD, softmax, True, self.for_weight, self.grad_scale)

    def backward(self, x: Tensor, dy: FP8Tensor, is_last: bool) -> Tensor:
        x_grad = self.matrix.input_grad(dy, self.transposed_weight, (len(x), x.shape[1]), self.dtype)
        if is_last:  # with a single chunk, it never exists beside `weight_grad`
            del self.transposed_weight
        if self.for_weight:
            x8 = self.transposed_input(x)
            x8 = x8 if self.damping == 1 else x8._replace(scale_t=x8.scale_t * self.damping)
            if self.weight_grad is None:
                self.weight_grad = self.matrix.weight_grad(dy, x8, (self.vocab, x.shape[1]), self.dtype)
            else:
                self.matrix.add_weight_grad(self.weight_grad, dy, x8)
        return x_grad


class _FP8Head(_FP8BackwardHead):
    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        dtype: torch.dtype,
        for_weight: bool,
        matrix: FP8Matrix,
        training: bool,
    ) -> None:
        super().__init__(x, weight, dtype, for_weight, matrix)
        self.w8 = matrix.cast_weights((weight,), training)
        self.offset, self.bias = matrix.centre(x, weight, None)

    @functools.cached_property
    def transposed_weight(self) -> FP8Tensor:
        return self.matrix.recast_weights((self.weight,), self.w8)

    def transposed_input(self, x: Tensor) -> FP8Tensor:
        return self.x8

    def logits(self, x: Tensor, is_last: bool) -> Tensor:
        self.x8 = self.matrix.cast_input(x, self.offset, self.for_weight)
        logits = self.matrix.output(self.x8, self.w8, (len(x), self.vocab), self.dtype, self.bias)
        if is_last:  # memory peaks next, when the logits and their gradient both exist
            self.w8 = self.w8._replace(data=None)
        return logits


class HeadLoss(torch.autograd.Function):
    """The summed cross entropy of `x @ weight.T`, over the targets that are not negative.

    Each chunk's gradients are computed while its logits exist, in the forward pass. The backward pass only
    multiplies them by the loss's own gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        matrix: FP8Matrix | None,
        fp8_logits: bool,
        chunk: int,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        training = training and any(ctx.needs_input_grad)
        common = x, weight, dtype, training and ctx.needs_input_grad[1]
        if matrix is None:
            head = _HighPrecisionHead(*common)
        else:
            head = _FP8Head(*common, matrix, training) if fp8_logits else _FP8BackwardHead(*common, matrix)
        losses, x_grads = [], []
        for start in range(0, len(x), chunk):
            rows, wanted = x[start : start + chunk], targets[start : start + chunk]
            is_last = start + chunk >= len(x)
            logits = head.logits(rows, is_last)
            if len(weight) < head.vocab:
                logits[:, len(weight) :] = -torch.inf
            loss, log_sum_exp = cross_entropy(logits, wanted)
            losses.append(loss)
            dy = head.logits_grad(logits, wanted, log_sum_exp) if training else None
            del logits
            if training:
                x_grads.append(head.backward(rows, dy, is_last))
            del dy
        if training:
            ctx.save_for_backward(torch.cat(x_grads), head.weight_grad)
            ctx.weight, ctx.matrix, ctx.x_dtype, ctx.damping = weight, matrix, x.dtype, head.damping
        return fresh(torch.cat(losses).sum())

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x_grad, weight_grad = ctx.saved_tensors
        weight, sums = ctx.weight, ctx.matrix and ctx.matrix.gradient_sums
        if weight_grad is not None:
            factor = loss_grad if ctx.damping == 1 else loss_grad / ctx.damping
            weight_grad, dtype = weight_grad[: len(weight)], sum_dtype(sums, [weight])
            if dtype and (total := stacked_sum(sums, [weight])) is not None:
                add_into(total, weight_grad, factor)
                weight_grad = None
            else:
                weight_grad = deliver(sums, weight, scaled(weight_grad, factor, dtype or weight.dtype))
        return scaled(x_grad, loss_grad, ctx.x_dtype), weight_grad, *[None] * 6
