"""An MLP's activation and its gradient, gated or not, for any elementwise function."""
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops.jit import constexpr, jit
from fp8lightning.ops.launch import dense
from fp8lightning.ops.producers.base import Inputs, Producer, inside, load_tile


class Activation:
    """An elementwise function that is zero at zero, with the producers of an MLP that uses it.

    `definition` and `function` give its value and its derivative, in PyTorch and in Triton. `is_computed_by`
    takes a module and the body of its forward, as `layers.forward_code` writes it.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[[Tensor], tuple[Tensor, Tensor]],
        function: Any,
        is_computed_by: Callable[[Any, str], bool],
    ) -> None:
        self.name, self.definition, self.function = name, definition, function
        self.is_computed_by = is_computed_by
        self.plain, self.gated = Activated(self, gated=False), Activated(self, gated=True)


@jit
def _activated(arguments, rows, cols, M, N):
    mask = inside(rows, cols, M, N)
    if arguments[2]:
        value, _ = arguments[1](load_tile(arguments[0], rows, cols, 2 * N, mask))
        value *= load_tile(arguments[0] + N, rows, cols, 2 * N, mask)
    else:
        value, _ = arguments[1](load_tile(arguments[0], rows, cols, N, mask))
    return (value,)


@jit
def _activated_grad(arguments, rows, cols, M, N):
    mask = inside(rows, cols, M, N)
    grad = load_tile(arguments[1], rows, cols, N, mask)
    if arguments[3]:
        value, slope = arguments[2](load_tile(arguments[0], rows, cols, 2 * N, mask))
        up = load_tile(arguments[0] + N, rows, cols, 2 * N, mask)
        tiles = grad * up * slope, grad * value, value * up
    else:
        value, slope = arguments[2](load_tile(arguments[0], rows, cols, N, mask))
        tiles = grad * slope, value
    return tiles


class Activated(Producer):
    """f(x) of (x,); or, if gated, f(gate) * up, where x holds gate and up side by side."""

    function = staticmethod(_activated)

    def __init__(self, activation: Activation, gated: bool) -> None:
        super().__init__(f"gated_{activation.name}" if gated else activation.name)
        self.activation, self.gated = activation, gated
        self.constants = activation.function, constexpr(gated)
        self.grad = ActivatedGrad(self)

    def values(self, inputs: Inputs) -> Tensor:
        x = inputs[0].float()
        if not self.gated:
            return self.activation.definition(x)[0]
        gate, up = x.chunk(2, dim=1)
        return self.activation.definition(gate)[0] * up

    def shape(self, inputs: Inputs) -> tuple[int, int]:
        height, width = inputs[0].shape
        return height, width // 2 if self.gated else width

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        return dense(inputs[0]), *self.constants


class ActivatedGrad(Producer):
    """The gradient of x, of (x, the gradient of the activated values)."""

    function = staticmethod(_activated_grad)
    tile_name = "activation_grad"
    byproduct: Activated

    def __init__(self, forward: Activated) -> None:
        super().__init__(f"{forward.name}_grad")
        self.byproduct, self.parts = forward, 2 if forward.gated else 1

    def values(self, inputs: Inputs) -> Tensor:
        x, grad, definition = inputs[0].float(), inputs[1], self.byproduct.activation.definition
        if not self.byproduct.gated:
            return grad * definition(x)[1]
        gate, up = x.chunk(2, dim=1)
        value, slope = definition(gate)
        return torch.cat((grad * up * slope, grad * value), dim=1)

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        return dense(inputs[0]), dense(inputs[1]), *self.byproduct.constants
