"""The casts that another library makes out of sight: checking their rows, and showing them to observers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lightning.layers.autograd import fresh
from fp8lightning.ops.flushed_rows import flushes_rows, row_peaks
from fp8lightning.ops.fp8 import quantize, to_float32
from fp8lightning.ops.observers import is_observed, show
from fp8lightning.ops.quantizer import Quantizer, ScaleGuesses
from fp8lightning.ops.tiles import TILES


class Scales(NamedTuple):
    """What a library multiplies a matrix by before it casts it."""

    grid: Tensor  # one for each block
    block: tuple[int, int]  # its height and width


Scaling = Callable[[Quantizer, Tensor], Scales]


class _LibraryQuantizer(Quantizer):
    def __init__(
        self, name: str, role: str, dtype: torch.dtype, scaling: Scaling, guesses: ScaleGuesses
    ) -> None:
        super().__init__(name, role, dtype, guesses)
        self.scaling = scaling


class ObservedCasts:
    """`dtypes` are those of a layer's "input", "weight" and "gradient". One that is left out is not cast."""

    def __init__(
        self, name: str, dtypes: Mapping[str, torch.dtype], scaling: Scaling, guesses: ScaleGuesses
    ) -> None:
        self.quantizers = {
            role: _LibraryQuantizer(name, role, dtype, scaling, guesses) for role, dtype in dtypes.items()
        }
        self.all_quantizers = list(self.quantizers.values())

    def __call__(self, output: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """The `output` of `x @ weight.T`, unchanged."""
        if "input" in self.quantizers:
            peaks = row_peaks(x.detach(), TILES["elementwise"].width)  # the compiler fuses it with the amax
            zero = _check_rows(self.quantizers["input"].handle, peaks)
            output = output + zero if torch.compiler.is_compiling() else output
        if not is_observed():
            return output
        for role, matrix in (("input", x), ("weight", weight)):
            if role in self.quantizers:
                output = output + _show(self.quantizers[role].handle, matrix.detach())
        return (
            _ShowGradient.apply(output, self.quantizers["gradient"].handle)
            if "gradient" in self.quantizers
            else output
        )


class _ShowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, handle: Tensor) -> Tensor:
        ctx.save_for_backward(handle)
        return fresh(output.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad + _show(ctx.saved_tensors[0], grad.detach()), None


@torch.library.custom_op("fp8lightning::check_rows", mutates_args=())
def _check_rows(handle: Tensor, peaks: Tensor) -> Tensor:
    """Returns a zero, which compiled code adds to a result so that the compiler keeps the call."""
    quantizer = Quantizer.of(handle)
    quantizer.raise_flag(flushes_rows(peaks, quantizer.dtype, quantizer.role))
    return peaks.new_zeros(())


@_check_rows.register_fake
def _(handle: Tensor, peaks: Tensor) -> Tensor:
    return peaks.new_empty(())


@torch.library.custom_op("fp8lightning::show", mutates_args=())
def _show(handle: Tensor, matrix: Tensor) -> Tensor:
    """Makes the cast again. Returns a zero, as `_check_rows` does."""
    quantizer, (height, width) = Quantizer.of(handle), matrix.shape
    assert isinstance(quantizer, _LibraryQuantizer)
    grid, block = quantizer.scaling(quantizer, matrix)
    down, across = (
        torch.arange(n, device=matrix.device) // k for n, k in zip(matrix.shape, block, strict=True)
    )

    def piece(rows: slice) -> tuple[Tensor, Tensor]:
        values, scale = matrix[rows].float(), grid[down[rows]][:, across]
        return values, to_float32(quantize(values, scale, quantizer.dtype)) / scale

    show(quantizer, (height, width), piece)
    return matrix.new_zeros(())


@_show.register_fake
def _(handle: Tensor, matrix: Tensor) -> Tensor:
    return matrix.new_empty(())
