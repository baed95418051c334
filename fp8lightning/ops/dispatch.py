"""Choosing between an op's PyTorch definition and its GPU kernel, and checking the kernel before its use.

GPU compilers have miscompiled these kernels silently (docs/architecture.md), so every variant runs once
beside its definition before it touches a user's tensor.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from fp8lightning.ops.launch import CountingLauncher, Launcher

# Takes the kernel, the definition and a call's arguments. It raises AssertionError if the two differ.
Check = Callable[..., None]


class KernelMismatchError(RuntimeError):
    """A kernel and its PyTorch definition gave different results."""


@dataclass
class KernelTarget:
    """Where kernels run, and the variants that have run there."""

    device_type: Literal["cuda", "cpu"] = "cuda"
    make_launcher: Callable[[torch.device], Launcher] = Launcher
    checks: bool = True
    launchers: dict[Hashable, Launcher] = field(default_factory=dict)


_target = KernelTarget()


@contextmanager
def targeting(target: KernelTarget) -> Iterator[None]:
    global _target
    before, _target = _target, target
    try:
        yield
    finally:
        _target = before


@contextmanager
def dry_run(on_launch: Callable[[str, int], None]) -> Iterator[None]:
    """Ops take their GPU path on CPU tensors, but each launch only calls `on_launch(name, bytes_moved)`."""
    with targeting(KernelTarget("cpu", functools.partial(CountingLauncher, on_launch=on_launch), False)):
        yield


def op[**P, R](
    kernel: Callable[..., Any], variant: Callable[..., Hashable], check: Check
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Give a definition a kernel, which runs when the first argument is on a GPU.

    `kernel` takes a `Launcher` and then the definition's arguments. `variant` takes those arguments, and
    returns all that selects a compiled binary. torch.compile gets the definition, which it can fuse.
    """

    def decorate(definition: Callable[P, R]) -> Callable[P, R]:
        def first_use(key: Hashable, device: torch.device, args: tuple[Any, ...]) -> Launcher:
            launcher = _target.make_launcher(device)
            if _target.checks:
                _check(key, lambda: check(functools.partial(kernel, launcher), definition, *args))
            _target.launchers[key] = launcher
            return launcher

        @functools.wraps(definition)
        def dispatch(*args: Any) -> Any:
            first = args[0]  # a tensor's flags and index are read much faster than its `device.type`
            is_on_target = first.is_cuda if _target.device_type == "cuda" else first.is_cpu
            if torch.compiler.is_compiling() or not is_on_target:
                return definition(*args)  # type: ignore[call-arg]
            index = first.get_device()  # -1 on a CPU
            if index >= 0 and index != torch.cuda.current_device():
                with torch.cuda.device(index):
                    return dispatch(*args)
            key = definition.__name__, index, variant(*args)
            return kernel(_target.launchers.get(key) or first_use(key, first.device, args), *args)

        return dispatch  # type: ignore[return-value]

    return decorate


def _check(variant: Hashable, check: Callable[[], None]) -> None:
    try:
        with torch.no_grad(), torch.autocast(_target.device_type, enabled=False):
            check()
    except AssertionError as mismatch:
        raise KernelMismatchError(
            f"The GPU kernel {variant} disagrees with its PyTorch definition, so the run stops here rather "
            f"than train on wrong values. The compiler is the usual cause: install another release of "
            f"torch and Triton (this is torch {torch.__version__}), or point TRITON_PTXAS_PATH at a newer "
            f"ptxas, and report it.\n{mismatch}"
        ) from mismatch


def agrees_on(sample: Callable[..., tuple[Any, ...]]) -> Check:
    """The usual check. From a call's arguments, `sample` makes small ones of the same variant."""

    def check(kernel: Callable[..., Any], definition: Callable[..., Any], *args: Any) -> None:
        actual, expected = kernel(*sample(*args)), definition(*sample(*args))
        for pair in (
            [(actual, expected)] if isinstance(actual, Tensor) else zip(actual, expected, strict=True)
        ):
            rtol = max(2 * torch.finfo(pair[1].dtype).eps, 1e-4)
            torch.testing.assert_close(*pair, rtol=rtol, atol=1e-5 * pair[1].abs().max().item())

    return check


def sample_like(tensor: Tensor, *shape: int, seed: int = 0) -> Tensor:
    """Normal random values of `tensor`'s dtype and device. The global generator is left alone."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(tensor.device, tensor.dtype)


def dtypes_of(*arguments: Any) -> tuple[torch.dtype | None, ...]:
    """None for an argument that is no tensor."""
    return tuple([getattr(argument, "dtype", None) for argument in arguments])
