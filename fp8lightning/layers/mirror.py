"""Showing observers the casts that another library makes out of sight, by making them again."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops.observers import is_observed, show
from fp8lightning.ops.site import Site

Rounding = Callable[[Site, Tensor], Tensor]  # a float32 matrix as it is after the library's cast


class _MirroredSite(Site):
    def __init__(self, name: str, role: str, dtype: torch.dtype, rounding: Rounding) -> None:
        super().__init__(name, role, dtype)
        self.rounding = rounding

    def __reduce__(self) -> tuple[Any, ...]:
        return _MirroredSite, (self.name, self.role, self.dtype, self.rounding)


class Mirror:
    """For one layer. `dtypes` are those of its "input", "weight" and "gradient"."""

    def __init__(self, name: str, dtypes: Mapping[str, torch.dtype], rounding: Rounding) -> None:
        self.sites = {role: _MirroredSite(name, role, dtype, rounding) for role, dtype in dtypes.items()}

    def __call__(self, output: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """The `output` of `x @ weight.T`, unchanged. Unobserved, this adds nothing to a compiled graph."""
        if not is_observed():
            return output
        zero = _show(self.sites["input"].handle, x.detach())
        zero = zero + _show(self.sites["weight"].handle, weight.detach())
        return _ShowGradient.apply(output, zero, self.sites["gradient"].handle)


class _ShowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, zero: Tensor, handle: Tensor) -> Tensor:
        ctx.save_for_backward(handle)
        return output + zero

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad + _show(ctx.saved_tensors[0], grad.detach()), None, None


@torch.library.custom_op("fp8lightning::show", mutates_args=())
def _show(handle: Tensor, matrix: Tensor) -> Tensor:
    """Returns a zero, which the caller adds to a result so that the compiler keeps the call."""
    site, values = Site.of(handle), matrix.float()
    assert isinstance(site, _MirroredSite)
    show(site, values, site.rounding(site, values))
    return matrix.new_zeros(())


@_show.register_fake
def _(handle: Tensor, matrix: Tensor) -> Tensor:
    return matrix.new_empty(())
