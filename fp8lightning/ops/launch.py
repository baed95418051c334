"""The one way in which a Triton kernel is launched, and in which launches are counted."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops.jit import triton

_H100_MULTIPROCESSORS = 132


class Launcher:
    """Launches the kernels of one variant of an op on one device, each from the binary of its first launch.

    That skips Triton's search for a binary, which takes longer than a small kernel runs. Integer arguments
    never select a binary, so a batch of a new length compiles nothing. All else that Triton specializes on
    (dtypes, None, constexprs, the alignment of pointers) must be the same at every launch under one name.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._binaries: dict[str, Any] = {}

    def __call__(
        self, name: str, kernel: Any, grid: tuple[int, int, int], warps: int, *args: Any, idle: bool = False
    ) -> None:
        """`args` hold every tensor that the kernel touches. An `idle` launch usually returns at once."""
        binary = self._binaries.get(name)
        if binary is None:
            binary = self._binaries[name] = self.compile(kernel, warps, args)
        # As `binary[grid](*args)`, less the metadata and the two hooks that only Triton's own profiler uses.
        binary.run(*grid, self.stream(), binary.function, binary.packed_metadata, None, None, None, *args)

    @property
    def binaries(self) -> list[Any]:
        return list(self._binaries.values())

    @staticmethod
    def compile(kernel: Any, warps: int, args: tuple[Any, ...]) -> Any:
        general = (a if p.is_constexpr else _general(a) for p, a in zip(kernel.params, args, strict=True))
        return kernel.warmup(*general, grid=(1,), num_warps=warps, enable_fp_fusion=True)

    def stream(self) -> int:
        return self._current_stream()

    @functools.cached_property
    def _current_stream(self) -> Callable[[], int]:
        return functools.partial(triton.runtime.driver.active.get_current_stream, self.device.index)

    @functools.cached_property
    def resident_programs(self) -> int:
        return resident_programs(self.device)


class CountingLauncher(Launcher):
    """Runs nothing, and reports each launch's name and the bytes of its tensors as if on an H100."""

    resident_programs = 4 * _H100_MULTIPROCESSORS

    def __init__(self, device: torch.device, on_launch: Callable[[str, int], None]) -> None:
        super().__init__(device)
        self._on_launch = on_launch

    def __call__(
        self, name: str, kernel: Any, grid: tuple[int, int, int], warps: int, *args: Any, idle: bool = False
    ) -> None:
        self._on_launch(name, 0 if idle else _bytes(args))

    def stream(self) -> int:
        return 0


def resident_programs(device: torch.device) -> int:
    """How many programs fill the device, for kernels whose programs loop over the work."""
    return 4 * (
        torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    )


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous and 16-byte aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _general(argument: Any) -> Any:
    """Triton compiles an integer in if it is 1, and assumes alignment from a multiple of 16. 3 is neither."""
    if type(argument) is tuple:
        return tuple(map(_general, argument))
    return 3 if type(argument) is int else argument


def _bytes(argument: Any) -> int:
    if type(argument) is tuple:
        return sum(map(_bytes, argument))
    return argument.nbytes if isinstance(argument, Tensor) else 0
