"""RMS normalization in one kernel forward and one backward."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8lightning.layers.autograd import fresh, refuse_double_backward
from fp8lightning.layers.converted import Converted, is_active
from fp8lightning.layers.forward_code import code_of
from fp8lightning.ops.cast import evaluate
from fp8lightning.ops.producers.rms_norm import RMS_NORM, rms_norm_backward

TESTED_NORMS = {"2859811df4317932"}  # LlamaRMSNorm


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return fresh(evaluate(RMS_NORM, (x, weight, None, eps), dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, weight = ctx.saved_tensors
        x_grad, weight_grad, _ = rms_norm_backward(grad, x, weight, None, ctx.eps)
        return x_grad, weight_grad, None, None


class FusedRMSNorm(Converted):
    """Mixed into a module that has the code of Llama's norm."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        if (
            not self.runs_fp8()
            or hidden_states.numel() == 0
            or not is_fused_norm(self, hidden_states.shape[-1])
        ):
            return super().forward(hidden_states)
        return self.normalize(hidden_states, torch.promote_types(hidden_states.dtype, self.weight.dtype))

    def normalize(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return _NormFunction.apply(rows, self.weight, float(self.variance_epsilon), dtype).view(x.shape)


def is_fused_norm(norm: Any, width: int) -> bool:
    """Whether our kernels compute what `norm` does to rows of `width`."""
    return is_active(norm, FusedRMSNorm) and is_tested_norm(norm) and norm.weight.shape == (width,)


def is_tested_norm(module: nn.Module) -> bool:
    return code_of(module).digest in TESTED_NORMS
