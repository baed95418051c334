"""The three matmuls of one weight matrix, and the cache of its FP8 cast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8lightning.ops.cast import cast
from fp8lightning.ops.fp8 import E4M3, Cast
from fp8lightning.ops.matmul import scaled_matmul
from fp8lightning.ops.site import Site


class Matmuls:
    """y = x @ W.T and its two gradients, where W is one weight or several stacked ones.

    It holds no weights, so each call sees whatever the module holds now, sharded or swapped.
    """

    reads_wide_weight = False  # W's cast is not all that it needs of W

    def __init__(self, name: str, grad_dtype: torch.dtype, fast_accum: str, transposed: bool = False) -> None:
        self.input = Site(name, "input", E4M3)
        self.weight = Site(name, "weight", E4M3)
        self.grad = Site(name, "gradient", grad_dtype)
        self.fast_forward, self.fast_backward = fast_accum != "none", fast_accum == "all"
        self.transposed = transposed  # the weight is stored as [in, out]
        self.may_cache = True
        self._caching = False
        self._cached: tuple[list[tuple[int, int, int]], Cast] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_caching": False, "_cached": None}

    def set_caching(self, on: bool) -> None:
        """While on, the weights are cast once. `weight.data.copy_` would go unnoticed in that time."""
        self._caching = on and self.may_cache
        if not self._caching:
            self._cached = None

    def cast_input(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, for_weight: bool
    ) -> tuple[Cast, Cast, Tensor | None]:
        """The rows of x for the output, its columns if W needs a gradient, and the output's bias."""
        x8 = cast(self.input, "plain", x, columns=for_weight)
        return x8, x8, bias

    def cast_weights(self, weights: Sequence[Tensor], training: bool, columns: bool = False) -> Cast:
        """W's rows, and its columns too if they are asked for or cached."""
        # Frozen weights are those that people update through `.data`, as in an averaged teacher.
        if (
            torch.compiler.is_compiling()
            or not (self._caching and training)
            or not all(isinstance(weight, nn.Parameter) and weight.requires_grad for weight in weights)
        ):
            return self._cast(weights, rows=True, columns=columns)
        key = [(id(weight), weight._version, weight.data_ptr()) for weight in weights]
        if self._cached is None or self._cached[0] != key:
            self._cached = key, self._cast(weights, rows=True, columns=True)
        return self._cached[1]

    def recast_weights(self, weights: Sequence[Tensor], saved: Cast, rows: bool = False) -> Cast:
        """W's columns for the backward pass: those that the forward pass saved, or the same cast again."""
        if saved.columns is not None:
            return saved
        return self._cast(weights, rows=rows, columns=True, scale=saved.scale)

    def _cast(
        self, weights: Sequence[Tensor], rows: bool, columns: bool, scale: Tensor | None = None
    ) -> Cast:
        if self.transposed:
            return cast(self.weight, "plain", *weights, rows=columns, columns=rows, scale=scale).transposed()
        return cast(self.weight, "plain", *weights, rows=rows, columns=columns, scale=scale)

    def output(
        self, x: Cast, weight: Cast, shape: tuple[int, int], dtype: torch.dtype, bias: Tensor | None = None
    ) -> Tensor:
        return scaled_matmul(x, weight, shape, dtype, self.fast_forward, bias)

    def input_grad(self, grad: Cast, weight: Cast, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return scaled_matmul(grad, weight.transposed(), shape, dtype, self.fast_backward)

    def weight_grads(
        self, grad: Cast, x: Cast, weights: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """One gradient for each weight, in its dtype. Rows of frozen weights are not computed."""
        heights, width, dtype = [len(weight) for weight in weights], weights[0].shape[1], weights[0].dtype

        def product(a: Cast, b: Cast, height: int) -> Tensor:
            return scaled_matmul(a.transposed(), b.transposed(), (height, width), dtype, self.fast_backward)

        if not any(needed):
            return [None] * len(weights)
        if self.transposed:
            return [product(x, grad, heights[0])]
        if all(needed):
            return list(product(grad, x, sum(heights)).split(heights))
        assert grad.columns is not None
        parts = grad.columns[: sum(heights)].split(heights)
        return [
            product(Cast(None, part, grad.scale), x, len(part)) if need else None
            for part, need in zip(parts, needed, strict=True)
        ]


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which an ordinary linear layer would give its output for `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def fresh(output: Tensor) -> Tensor:
    """What every autograd function here returns from its forward pass: the same data as a new tensor.

    Autograd forbids in-place changes to a returned view. And torch.compile in torch 2.11 silently gives
    a zero gradient to a result that an in-place or no-op call has passed through.
    """
    return output.detach()


def refuse_double_backward() -> None:
    """Call first in a backward. Autograd would otherwise take its results for constants, without a word."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "FP8 layers have no second derivative, and this backward pass has create_graph=True, as for a "
            "gradient penalty. Keep the layers that it goes through in high precision with `exclude`."
        )
