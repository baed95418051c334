"""SiLU. Gated, it makes the SwiGLU of Llama."""
# mypy: disable-error-code="no-untyped-def"

from torch import Tensor

from fp8lightning.ops.jit import jit, tl
from fp8lightning.ops.producers.activation import Activation

_FORWARDS = ("return torch.nn.functional.silu(x)", "return torch.nn.functional.silu(x, inplace=self.inplace)")


def _definition(x: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = x.sigmoid()
    value = x * sigmoid
    return value, sigmoid + value * (1 - sigmoid)


@jit
def _silu(x):
    sigmoid = tl.sigmoid(x)
    value = x * sigmoid
    return value, sigmoid + value * (1 - sigmoid)


ACTIVATIONS = [Activation("silu", _definition, _silu, lambda _, code: code in _FORWARDS)]
