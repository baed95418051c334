"""FP8 training for PyTorch Lightning."""

# Imported on first use: `--help` needs no torch, and the optimizer no Lightning.
__lazy_modules__ = [
    "fp8lightning.backends.conversion",
    "fp8lightning.backends.pickling",
    "fp8lightning.distributed.plain_checkpoint",
    "fp8lightning.optim.adam",
    "fp8lightning.plugins.check",
    "fp8lightning.plugins.ddp",
    "fp8lightning.plugins.fabric",
    "fp8lightning.plugins.fsdp",
    "fp8lightning.plugins.monitor",
    "fp8lightning.plugins.precision",
]

from fp8lightning.backends.conversion import convert, revert
from fp8lightning.backends.pickling import restore_module
from fp8lightning.distributed.plain_checkpoint import leave_fp8
from fp8lightning.optim.adam import FP8Adam, FP8AdamW
from fp8lightning.plugins.check import check_layers
from fp8lightning.plugins.ddp import FP8DDPStrategy
from fp8lightning.plugins.fabric import FP8FabricPrecision
from fp8lightning.plugins.fsdp import FP8FSDPStrategy
from fp8lightning.plugins.monitor import FP8Monitor
from fp8lightning.plugins.precision import FP8Precision

__all__ = [
    "FP8Adam",
    "FP8AdamW",
    "FP8DDPStrategy",
    "FP8FSDPStrategy",
    "FP8FabricPrecision",
    "FP8Monitor",
    "FP8Precision",
    "check_layers",
    "convert",
    "leave_fp8",
    "restore_module",
    "revert",
]
