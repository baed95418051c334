"""Choosing between an op's definition and its kernel, and checking the kernel before it is trusted.

GPU compilers have miscompiled these kernels without a word (docs/architecture.md), so every variant
runs once beside its definition before it touches a user's tensor.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

_KERNEL_DEVICES = {"cuda"}
_checked: set[Hashable] = set()


class KernelMismatchError(RuntimeError):
    """A kernel and its PyTorch definition gave different results."""


def runs_kernels(tensor: Tensor) -> bool:
    """Whether ops on this tensor run their kernels rather than their definitions."""
    return tensor.device.type in _KERNEL_DEVICES


def check_once(variant: Hashable, check: Callable[[], None]) -> None:
    """Run `check` the first time that `variant` is used. It raises AssertionError on a mismatch.

    `variant` names all that selects a compiled binary: the op, dtypes, flags and alignment.
    """
    if variant in _checked:
        return
    try:
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            check()
    except AssertionError as mismatch:
        raise KernelMismatchError(
            f"The GPU kernel {variant} disagrees with its PyTorch definition, so the run stops here rather "
            f"than train on wrong values. The compiler is the usual cause: install another release of "
            f"torch and Triton (this is torch {torch.__version__}), or point TRITON_PTXAS_PATH at a newer "
            f"ptxas, and report it.\n{mismatch}"
        ) from mismatch
    _checked.add(variant)
