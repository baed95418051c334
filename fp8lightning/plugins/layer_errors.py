"""One layer's own FP8 error, measured on the inputs and gradients of a high-precision pass.

Errors do not travel from layer to layer here, so a bad layer is not hidden among those that it harms.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8lightning.backends.conversion import Conversion
from fp8lightning.layers.linear import stores_transposed


class LayerError(NamedTuple):
    name: str
    output: float
    gradient: float  # the larger of the input's and the weight's


class LayerProbe:
    """Hooks a plain layer, and repeats each of its matmuls in fp32 and with `engine`."""

    def __init__(self, name: str, layer: nn.Module, engine: Any, conversion: Conversion) -> None:
        self.name, self.engine, self.conversion = name, engine, conversion
        self._outputs: list[float] = []
        self._gradients: list[float] = []
        layer.register_forward_hook(self._after_forward, with_kwargs=True, prepend=True)

    @property
    def has_run(self) -> bool:
        return bool(self._outputs)

    def error(self) -> LayerError:
        output, gradient = (sum(errors) / max(1, len(errors)) for errors in (self._outputs, self._gradients))
        return LayerError(self.name, output, gradient)

    def _after_forward(self, layer: Any, args: tuple, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        x = (*args, *kwargs.values())[0]
        if x.numel() == 0:
            return output
        for_x, x = x.requires_grad, x.detach().reshape(-1, x.shape[-1])
        with torch.no_grad():
            fp8, exact = self._multiply(layer, x, layer.weight)
        self._outputs.append(_row_error(fp8, exact))
        if output.requires_grad:
            output.register_hook(lambda grad: self._after_backward(layer, x, for_x, grad))
        return output.clone()  # an in-place activation could drop the hook

    def _after_backward(self, layer: Any, x: Tensor, for_x: bool, grad: Tensor) -> None:
        inputs = x.detach().requires_grad_(), layer.weight.detach().requires_grad_()
        with torch.enable_grad():
            outputs = self._multiply(layer, *inputs)
        (x_fp8, w_fp8), (x_exact, w_exact) = (
            torch.autograd.grad(y, inputs, grad.reshape(y.shape).float()) for y in outputs
        )
        # Tokens differ widely in their gradients, and small ones matter little. Adam, though, gives every
        # row and column of a weight a step of the same size.
        errors = [_row_error(x_fp8.reshape(1, -1), x_exact.reshape(1, -1))] if for_x else []
        if layer.weight.requires_grad:
            errors += [_row_error(w_fp8, w_exact), _row_error(w_fp8.t(), w_exact.t())]
        self._gradients.append(max(errors, default=0.0))

    def _multiply(self, layer: nn.Module, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """In FP8 and in fp32, without the bias."""
        with self.conversion.forward_context():
            fp8 = self.engine(x, weight, None, self.conversion.compute_dtype or x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return fp8.float(), x.float() @ (weight if stores_transposed(layer) else weight.t()).float()


def _row_error(actual: Tensor, expected: Tensor) -> float:
    """The mean of the rows' relative errors, so that one huge row cannot hide the loss of the others."""
    sizes = expected.float().norm(dim=1)
    live = sizes != 0
    errors = (actual.float() - expected.float()).norm(dim=1)[live] / sizes[live]
    # One row whose true value nearly cancels must not decide the mean.
    mean = errors.clamp(max=1).sum().item() / max(1, len(errors))
    return mean if actual.isfinite().all() and math.isfinite(mean) else math.inf
