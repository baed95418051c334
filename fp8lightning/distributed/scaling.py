"""Powers of two that keep gradients inside fp16's range."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8lightning.ops.fp8 import E5M2, scale_for


def amaxes(tensors: Sequence[Tensor]) -> Tensor:
    """The largest magnitude of each tensor in fp32: 0 for an empty one, inf for one that holds a NaN.

    A collective's maximum may drop a NaN, and differently on each rank. It never drops an inf.
    """
    filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    largest = torch.stack(torch._foreach_norm(filled, torch.inf)).float()
    return largest.nan_to_num(nan=torch.inf, posinf=torch.inf)


def fp16_scale(amax: Tensor) -> Tensor:
    return scale_for(amax, E5M2)  # it has fp16's exponents, and a limit just under fp16's
