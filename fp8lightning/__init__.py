"""FP8 training for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8lightning.backends.conversion import convert as convert
    from fp8lightning.backends.conversion import revert as revert
    from fp8lightning.optim.adam import FP8Adam as FP8Adam
    from fp8lightning.optim.adam import FP8AdamW as FP8AdamW
    from fp8lightning.plugins.check import check_layers as check_layers
    from fp8lightning.plugins.ddp import FP8DDPStrategy as FP8DDPStrategy
    from fp8lightning.plugins.fabric import FP8FabricPrecision as FP8FabricPrecision
    from fp8lightning.plugins.fsdp import FP8FSDPStrategy as FP8FSDPStrategy
    from fp8lightning.plugins.monitor import FP8Monitor as FP8Monitor
    from fp8lightning.plugins.precision import FP8Precision as FP8Precision

# Imported on first use: `--help` needs no torch, and the optimizer no Lightning.
_HOMES = {
    "FP8Adam": "optim.adam",
    "FP8AdamW": "optim.adam",
    "FP8DDPStrategy": "plugins.ddp",
    "FP8FSDPStrategy": "plugins.fsdp",
    "FP8FabricPrecision": "plugins.fabric",
    "FP8Monitor": "plugins.monitor",
    "FP8Precision": "plugins.precision",
    "check_layers": "plugins.check",
    "convert": "backends.conversion",
    "revert": "backends.conversion",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
