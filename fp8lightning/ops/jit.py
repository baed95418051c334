"""Triton's names, for files that hold a kernel beside its PyTorch definition.

torch ships Triton wherever it supports CUDA. Elsewhere, as on macOS, those files still load, and only their
definitions run.
"""

from importlib.util import find_spec
from typing import Any

triton: Any = None
tl: Any = None

if find_spec("triton"):
    import triton  # type: ignore[no-redef]
    import triton.language as tl  # type: ignore[no-redef]


def jit(function: Any) -> Any:
    return triton.jit(function) if triton else function


def constexpr(value: Any) -> Any:
    """A value that is compiled into a kernel: a global, or a member of a tuple argument."""
    return tl.constexpr(value) if triton else value
