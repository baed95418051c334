"""Choosing between an op's definition and its kernel, and checking the kernel before it is trusted.

GPU compilers have miscompiled these kernels without a word (docs/architecture.md), so every variant
runs once beside its definition before it touches a user's tensor.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Definition = TypeVar("Definition", bound=Callable[..., Any])

_KERNEL_DEVICES = {"cuda"}
_checked: set[Hashable] = set()
_on_launch: Callable[[str, int], None] | None = None


class KernelMismatchError(RuntimeError):
    """A kernel and its PyTorch definition gave different results."""


def runs_kernels(tensor: Tensor) -> bool:
    """Whether ops on this tensor run their kernels rather than their definitions.

    torch.compile gets the definitions, which it fuses with their neighbours.
    """
    return not torch.compiler.is_compiling() and (tensor.device.type in _KERNEL_DEVICES or is_dry_run())


@contextmanager
def dry_run(on_launch: Callable[[str, int], None]) -> Iterator[None]:
    """Ops take their GPU path on any tensor, but each launch only calls `on_launch(name, bytes_moved)`."""
    global _on_launch
    before, _on_launch = _on_launch, on_launch
    try:
        yield
    finally:
        _on_launch = before


def is_dry_run() -> bool:
    return _on_launch is not None


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, moves_data: bool = True, **options: Any) -> Any:
    """Launch a Triton kernel. `moves_data` is false for one that usually returns without reading `args`."""
    if _on_launch is None:
        return kernel[grid](*args, **options)
    moved = sum(arg.nbytes for arg in args if isinstance(arg, Tensor)) if moves_data else 0
    return _on_launch(kernel.__name__, moved)


def op(kernel_module: str) -> Callable[[Definition], Definition]:
    """Mark a definition whose kernel is the function of the same name in `kernels.<kernel_module>`.

    That module also has `sample_<name>`, which takes a call's arguments and returns the variant that
    they select, and a function that builds small arguments for the same variant.
    """

    def decorate(definition: Definition) -> Definition:
        name = definition.__name__

        @functools.wraps(definition)
        def dispatch(*args: Any) -> Any:
            if not runs_kernels(args[0]):
                return definition(*args)
            kernels = import_module(f"fp8lightning.ops.kernels.{kernel_module}")
            kernel = getattr(kernels, name)
            variant, sample = getattr(kernels, f"sample_{name}")(*args)
            with torch.cuda.device_of(args[0]):
                check_once((name, *variant), lambda: _assert_close(kernel(*sample()), definition(*sample())))
                return kernel(*args)

        return cast(Definition, dispatch)

    return decorate


def _assert_close(actual: Tensor | tuple[Tensor, ...], expected: Tensor | tuple[Tensor, ...]) -> None:
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        rtol = max(2 * torch.finfo(expected.dtype).eps, 1e-4)
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-5 * expected.abs().max().item())
    else:
        for pair in zip(actual, expected, strict=True):
            _assert_close(*pair)


def check_once(variant: Hashable, check: Callable[[], None]) -> None:
    """Run `check` the first time that `variant` is used. It raises AssertionError on a mismatch.

    `variant` names all that selects a compiled binary: the op, dtypes, flags and alignment.
    """
    if variant in _checked or is_dry_run():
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
