"""GELU, exact and in its tanh approximation. Gated, it makes the GeGLU of Gemma."""
# mypy: disable-error-code="no-untyped-def"

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fp8lightning.ops.jit import jit, tl
from fp8lightning.ops.producers.activation import Activation

_SPELLED_OUT = (
    "return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))"
)


def _approximation(module: Any, code: str) -> str | None:
    """`F.gelu`'s `approximate` for what the module computes, or None if that is no GELU."""
    if code == "return torch.nn.functional.gelu(x, approximate=self.approximate)":
        return module.approximate
    if code == "return self.act(x)":
        act = module.act
        if isinstance(act, functools.partial) and act.func is F.gelu and not act.args:
            return act.keywords.get("approximate", "none")
        return "none" if act is F.gelu else None
    return "tanh" if code == _SPELLED_OUT else None


def _exact_definition(x: Tensor) -> tuple[Tensor, Tensor]:
    """x times the normal distribution function."""
    share = 0.5 + 0.5 * (x * 0.7071067811865476).erf()
    return x * share, share + x * 0.3989422804014327 * (-0.5 * x * x).exp()


@jit
def _exact(x):
    share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x * share, share + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)


def _tanh_definition(x: Tensor) -> tuple[Tensor, Tensor]:
    """(1 + tanh(z)) / 2 is sigmoid(2 z), and z is sqrt(2 / pi) (x + 0.044715 x ** 3)."""
    share = (1.5957691216057308 * x * (1 + 0.044715 * x * x)).sigmoid()
    return x * share, share + x * share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)


@jit
def _tanh(x):
    share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    return x * share, share + x * share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)


ACTIVATIONS = [
    Activation("gelu", _exact_definition, _exact, lambda *module: _approximation(*module) == "none"),
    Activation("gelu_tanh", _tanh_definition, _tanh, lambda *module: _approximation(*module) == "tanh"),
]
