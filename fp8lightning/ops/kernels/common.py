"""What the kernels' launchers share.

Triton compiles a kernel anew for each pattern of aligned pointers and of sizes divisible by 16. Launchers
align their inputs and switch that off for sizes, so a batch of another length compiles nothing, and a
variant's check runs the very binary that training does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# For `dispatch.op`: a call's variant, and what builds small arguments for the same variant.
Sample = tuple[tuple[Any, ...], Callable[[], tuple[Any, ...]]]


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous and 16-byte aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@functools.cache
def resident_programs(device: torch.device) -> int:
    """How many programs fill the device, for kernels whose programs loop over the work."""
    return 4 * (
        torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    )


def sample_like(tensor: Tensor, *shape: int, seed: int = 0) -> Tensor:
    """Normal random values of `tensor`'s dtype and device. The global generator is left alone."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(tensor.device, tensor.dtype)


def dtypes_of(*tensors: Tensor | None) -> tuple[torch.dtype | None, ...]:
    return tuple(None if tensor is None else tensor.dtype for tensor in tensors)
