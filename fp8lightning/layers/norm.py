"""RMS normalization in two kernels forward and one backward."""

from typing import Any

import torch
from torch import Tensor

from fp8lightning.layers.matmuls import fresh, refuse_double_backward
from fp8lightning.layers.mixin import Mixin
from fp8lightning.ops.cast import evaluate
from fp8lightning.ops.norm import add_and_rstd, norm_backward


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        _, rstd = add_and_rstd(x, None, eps)
        ctx.save_for_backward(x, rstd, gain)
        return fresh(evaluate("norm", x, rstd, gain, dtype=dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, rstd, gain = ctx.saved_tensors
        return *norm_backward(grad, x, rstd, gain, None), None, None


class FusedRMSNorm(Mixin):
    """Mixed into the RMSNorm of a Llama-like Hugging Face model."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.fp8 is None or hidden_states.numel() == 0:
            return super().forward(hidden_states)
        return self.normalize(hidden_states, torch.promote_types(hidden_states.dtype, self.weight.dtype))

    def normalize(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return _NormFunction.apply(rows, self.weight, self.variance_epsilon, dtype).view(x.shape)
