"""The output layer and its cross entropy, in chunks of tokens, so that whole logits never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.layers.matmuls import Matmuls, fresh, refuse_double_backward
from fp8lightning.ops.cast import cast, evaluate
from fp8lightning.ops.fp8 import padded
from fp8lightning.ops.softmax import log_sum_exp


class _WideHead:
    """The head's matmuls in the compute dtype. `weight_grad` sums the chunks' gradients times `damping`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, for_weight: bool, damping: float) -> None:
        self.vocab, self.damping, self.for_weight = len(weight), damping, for_weight
        self.weight = weight.to(dtype)
        if self.vocab % 16:  # cuBLAS and our kernels are several times slower on unaligned rows
            self.weight = F.pad(self.weight, (0, 0, 0, padded(self.vocab) - self.vocab))
        self.weight_grad: Tensor | None = None

    def logits(self, x: Tensor) -> Tensor:
        self.x = x.to(self.weight.dtype)
        return self.x @ self.weight.t()

    def backward(self, *softmax: Tensor) -> Tensor:
        grad = evaluate("softmax_grad", *softmax, dtype=self.weight.dtype)
        if self.for_weight:
            beta = 0 if self.weight_grad is None else 1
            self.weight_grad = torch.empty_like(self.weight) if self.weight_grad is None else self.weight_grad
            self.weight_grad.addmm_(grad.t(), self.x, beta=beta, alpha=self.damping)
        return grad @ self.weight


class _FP8Head:
    """The same in FP8."""

    def __init__(
        self,
        weight: Tensor,
        dtype: torch.dtype,
        for_weight: bool,
        damping: float,
        matmuls: Matmuls,
        training: bool,
    ) -> None:
        self.weight, self.dtype, self.for_weight, self.damping = weight, dtype, for_weight, damping
        self.matmuls, self.weight8 = matmuls, matmuls.cast_weights([weight], training, columns=training)
        self.weight_grad: Tensor | None = None

    def logits(self, x: Tensor) -> Tensor:
        x8, self.x8, bias = self.matmuls.cast_input(x, self.weight, None, self.for_weight)
        self.shape = x.shape
        return self.matmuls.output(x8, self.weight8, (len(x), padded(len(self.weight))), self.dtype, bias)

    def backward(self, *softmax: Tensor) -> Tensor:
        grad8 = cast(self.matmuls.grad, "softmax_grad", *softmax, columns=self.for_weight)
        damped = grad8._replace(scale=grad8.scale * self.damping)
        (part,) = self.matmuls.weight_grads(damped, self.x8, [self.weight], [self.for_weight])
        if part is not None:
            self.weight_grad = part if self.weight_grad is None else self.weight_grad.add_(part)
        return self.matmuls.input_grad(grad8, self.weight8, (self.shape[0], self.shape[1]), self.dtype)


class HeadLoss(torch.autograd.Function):
    """The summed cross entropy of `x @ weight.T` over the targets that are not `ignore_index`.

    Each chunk's gradients are computed while its logits exist, in the forward pass. The backward pass only
    multiplies them by the loss's own gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        ignore_index: int,
        matmuls: Matmuls | None,
        chunk: int,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        vocab, ignored = len(weight), targets == ignore_index
        training = training and any(ctx.needs_input_grad)
        ctx.damping = 2.0 ** -(len(x).bit_length() // 2)  # keeps a sum over all tokens within fp16's range
        arguments = weight, dtype, training and ctx.needs_input_grad[1], ctx.damping
        head = _WideHead(*arguments) if matmuls is None else _FP8Head(*arguments, matmuls, training)
        losses, x_grads = [], []
        for rows, wanted, skipped in zip(*(t.split(chunk) for t in (x, targets, ignored)), strict=True):
            logits = head.logits(rows)
            logits[:, vocab:] = -torch.inf
            normalizer = log_sum_exp(logits)
            # gather refuses a target outside the vocabulary, as cross_entropy does.
            hit = logits[:, :vocab].gather(1, wanted.masked_fill(skipped, 0)[:, None])[:, 0]
            losses.append((normalizer - hit).masked_fill(skipped, 0))
            if training:
                x_grads.append(head.backward(logits, normalizer, wanted.masked_fill(skipped, -1)))
            del logits
        if training:
            ctx.save_for_backward(torch.cat(x_grads), head.weight_grad)
            ctx.vocab, ctx.dtypes = vocab, (x.dtype, weight.dtype)
        return fresh(torch.cat(losses).sum())

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x_grad, weight_grad = ctx.saved_tensors
        x_grad = _times(x_grad, loss_grad, ctx.dtypes[0])
        if weight_grad is not None:
            weight_grad = _times(weight_grad[: ctx.vocab], loss_grad / ctx.damping, ctx.dtypes[1])
        return x_grad, weight_grad, None, None, None, None, None, None


def _times(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass and in float32: a factor with no dimensions would first be rounded to grad's dtype."""
    return torch.mul(grad, factor.view(1), out=torch.empty_like(grad, dtype=dtype))
