"""The migration of models that 0.1.0 and 0.2.0 pickled.

Their pickles name the classes of those releases. Each such name gets a stand-in that only keeps what pickle
gives it, and a module's settings are then read from its stand-ins. Pickle asks first for
`layers.mixin._new_module`, which imports this file.
"""

import functools
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from fp8lightning.backends.pickling import AwaitingState
from fp8lightning.ops.fp8 import E4M3

_OLD_NAMES = {
    "backends.torchao": ["TorchaoLinear"],
    "backends.transformer_engine": ["TransformerEngineLinear"],
    "layers.block": ["BlockState"],
    "layers.centred": ["CentredLinear"],
    "layers.families": ["Family", "_window_of_layer", "_window_of_model"],
    "layers.linear": ["NativeLinear"],
    "layers.matmuls": ["Matmuls"],
    "layers.mirror": ["Mirror", "_MirroredSite"],
    "ops.site": ["Site"],
}


class _StandIn:
    _scales = None  # a method that was pickled by its name

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments  # of a Site: name, role and dtype


def open_old_module(mixin: type, plain_class: type[nn.Module]) -> nn.Module:
    return AwaitingState.of(plain_class, lambda state: _settings(mixin.__name__, state.pop("fp8")))


def _settings(mixin: str, old: Any) -> dict[str, Any] | None:
    """From the `fp8` attribute, which was None in a reverted module."""
    name, options = "", _native_options()
    match mixin, type(old).__name__:
        case _, "NoneType":
            return None
        case "FusedRMSNorm", _:
            kind = "norm"
        case "FusedCausalLM", _:
            kind, options = "causal_lm", _native_options(head_chunk=old)
        case "FusedBlock", _:
            kind, name = "block", old.qkv.input.arguments[0].removesuffix(".self_attn.qkv_proj")
            options = _native_options(*_choices(old.qkv), recompute_mlp=old.recompute_mlp)
        case _, "NativeLinear" | "CentredLinear" as engine:
            kind = "linear" if engine == "NativeLinear" else "lm_head"
            name, options = old.input.arguments[0], _native_options(*_choices(old))
        case _, engine:
            kind, mirror = "linear", getattr(old, "mirror", None)  # 0.1.0 kept no name
            name = next(iter(mirror.sites.values())).arguments[0] if mirror else ""
            if engine == "TorchaoLinear":
                options = {"backend": "torchao", "scaling": old.on_gpu[1]}
            else:
                options = {"backend": "transformer_engine", "scaling": old.recipe}
    return {"kind": kind, "name": name, "options": options}


def _choices(matmuls: Any) -> tuple[str, str]:
    fast_accum = "all" if matmuls.fast_backward else "forward" if matmuls.fast_forward else "none"
    return fast_accum, "e4m3" if matmuls.grad.arguments[2] == E4M3 else "e5m2"


@functools.cache  # layers that have the same options share a back end
def _native_options(fast_accum: str = "forward", grad_format: str = "e5m2", **others: Any) -> dict[str, Any]:
    return {"backend": "native", "fast_accum": fast_accum, "grad_format": grad_format, **others}


def _install_stand_ins() -> None:
    for path, names in _OLD_NAMES.items():
        try:
            module = import_module(f"fp8lightning.{path}")
        except ImportError as error:
            if error.name != f"fp8lightning.{path}":
                continue  # a back end that is not installed, which says so if the pickle needs it
            module = sys.modules[error.name] = ModuleType(error.name)
        vars(module).update({name: type(name, (_StandIn,), {}) for name in names})


_install_stand_ins()
