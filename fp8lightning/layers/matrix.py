"""One weight matrix in FP8: its three matmuls, its quantizers and its cached cast."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fp8lightning.layers.gradient_sums import GradientSums, deliver, stacked_sum, sum_dtype
from fp8lightning.ops.cast import cast, cast_again
from fp8lightning.ops.fp8 import E4M3, FP8Tensor, transposed_only
from fp8lightning.ops.matmul import scaled_matmul, scaled_matmul_add
from fp8lightning.ops.producers.stack import STACK
from fp8lightning.ops.quantizer import Quantizer, ScaleGuesses

Shape = tuple[int, int]


class FP8Matrix:
    """W [out, in] is one weight, or several that are stacked. x is [tokens, in], and y is [tokens, out].

    It holds no weights, so each call sees whatever the module holds now, sharded or swapped.
    """

    reads_high_precision_weight = False  # W's cast is not all that the layer needs of W

    def __init__(
        self,
        name: str,
        guesses: ScaleGuesses,
        grad_dtype: torch.dtype,
        fast_accum: str,
        stored_transposed: bool = False,  # as [in, out]
    ) -> None:
        self.input = Quantizer(name, "input", E4M3, guesses)
        self.weight = Quantizer(name, "weight", E4M3, guesses)
        self.grad = Quantizer(name, "gradient", grad_dtype, guesses)
        self.all_quantizers = [self.input, self.weight, self.grad]
        self.fast_forward, self.fast_backward = fast_accum != "none", fast_accum == "all"
        self.stored_transposed = stored_transposed
        self.gradient_sums: GradientSums | None = None  # while set, dW goes there and not to autograd
        self.may_cache = True
        self._caching = False
        self._cached: tuple[object, FP8Tensor] | None = None

    # The three matmuls. scaled_matmul(a, b) is a b^T, as an FP8 matmul reads both along the inner size.

    def output(
        self, x: FP8Tensor, w: FP8Tensor, shape: Shape, dtype: torch.dtype, bias: Tensor | None = None
    ) -> Tensor:
        """y = x W^T + bias"""
        return scaled_matmul(x, w, shape, dtype, self.fast_forward, bias)

    def input_grad(self, dy: FP8Tensor, w: FP8Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
        """dx = dy W"""
        return scaled_matmul(dy, w.t(), shape, dtype, self.fast_backward)

    def weight_grad(self, dy: FP8Tensor, x: FP8Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
        """dW = dy^T x"""
        return scaled_matmul(dy.t(), x.t(), shape, dtype, self.fast_backward)

    # Two of them can add their result to another tensor, which saves a pass over memory.

    def output_plus(self, residual: Tensor, x: FP8Tensor, w: FP8Tensor) -> Tensor:
        """residual + x W^T"""
        return scaled_matmul_add(residual, x, w, self.fast_forward, in_place=False)

    def add_weight_grad(self, total: Tensor, dy: FP8Tensor, x: FP8Tensor) -> None:
        """total += dy^T x"""
        scaled_matmul_add(total, dy.t(), x.t(), self.fast_backward, in_place=True)

    def weight_grads(
        self, dy: FP8Tensor, x: FP8Tensor, weights: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """For autograd, each weight's part of dW: None if it is frozen, or has gone to `gradient_sums`."""
        heights = [weight.shape[0] for weight in weights]
        if not any(needed):
            return [None] * len(weights)
        if not all(needed):
            assert dy.data_t is not None
            parts = [transposed_only(part, dy.scale_t) for part in dy.data_t[: sum(heights)].split(heights)]
            return [self.weight_grads(parts[i], x, [w], [needed[i]])[0] for i, w in enumerate(weights)]
        if self.stored_transposed:
            dy, x = x, dy
        sums, dtype = self.gradient_sums, sum_dtype(self.gradient_sums, weights)
        if sums and dtype and (total := stacked_sum(sums, weights)) is not None:
            self.add_weight_grad(total, dy, x)
            return [None] * len(weights)
        grad = self.weight_grad(dy, x, (sum(heights), weights[0].shape[1]), dtype or weights[0].dtype)
        grads = grad.split(heights) if len(weights) > 1 else [grad]
        return [deliver(sums, weight, part) for weight, part in zip(weights, grads, strict=True)]

    # The operands.

    def centre(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """An offset for `cast_input` to take from x, and the bias that then gives the same output."""
        return None, bias

    def cast_input(self, x: Tensor, offset: Tensor | None, for_weight: bool) -> FP8Tensor:
        """x's data for the output, and its transposed data if W needs a gradient."""
        return cast(self.input, STACK, (x,), True, for_weight)

    def cast_weights(
        self, weights: Sequence[Tensor], training: bool, data: bool = True, data_t: bool = False
    ) -> FP8Tensor:
        """W in the layouts asked for. From the cache, it always has its transposed data."""
        # Frozen weights are those that people update through `.data`, as in an averaged teacher.
        if (
            torch.compiler.is_compiling()
            or not (self._caching and training)
            or not all(isinstance(weight, nn.Parameter) and weight.requires_grad for weight in weights)
        ):
            return self._cast(weights, data, data_t)
        key = data, [(id(weight), weight._version, weight.data_ptr()) for weight in weights]
        if self._cached is None or self._cached[0] != key:
            self._cached = key, self._cast(weights, data, True)
        return self._cached[1]

    def recast_weights(self, weights: Sequence[Tensor], saved: FP8Tensor, data: bool = False) -> FP8Tensor:
        """W for the backward pass: what the forward pass saved from the cache, or the same cast again."""
        return saved if saved.data_t is not None else self._cast(weights, data, True, saved.scale)

    def set_caching(self, on: bool) -> None:
        """While on, the weights are cast once. `weight.data.copy_` would go unnoticed in that time."""
        self._caching = on and self.may_cache
        if not self._caching:
            self._cached = None

    def _cast(
        self, weights: Sequence[Tensor], data: bool, data_t: bool, scale: Tensor | None = None
    ) -> FP8Tensor:
        layouts = (data_t, data) if self.stored_transposed else (data, data_t)
        if scale is None:
            result = cast(self.weight, STACK, weights, *layouts)
        else:
            result = cast_again(self.weight, STACK, weights, scale, *layouts)
        return result.t() if self.stored_transposed else result
