"""Building Lightning's Trainer from the settings."""

import os
from typing import Any

import torch
from hydra.utils import get_class, instantiate
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import LightningEnvironment

from fp8lightning.app.errors import as_user_error, require_choice
from fp8lightning.app.libraries import OWN_RANKS
from fp8lightning.app.schedule import accumulation
from fp8lightning.app.settings import Settings
from fp8lightning.ops.dtypes import HIGH_PRECISION_DTYPES
from fp8lightning.plugins.precision import FP8Precision


def device_type(settings: Settings) -> str:
    accelerator = settings.trainer["accelerator"]
    require_choice("trainer.accelerator", accelerator, ["auto", "cpu", "gpu", "cuda"])
    return (
        "cuda"
        if accelerator in ("gpu", "cuda") or (accelerator == "auto" and torch.cuda.is_available())
        else "cpu"
    )


def weight_dtype(settings: Settings) -> torch.dtype:
    """With `auto`, bf16 on a GPU, and fp32 on a CPU, whose bf16 matmuls are slow."""
    name = settings.precision.get("weight_dtype") or "fp32"
    require_choice("precision.weight_dtype", name, ["auto", *HIGH_PRECISION_DTYPES])
    return HIGH_PRECISION_DTYPES.get(name) or (
        torch.bfloat16 if device_type(settings) == "cuda" else torch.float32
    )


def build_precision(settings: Settings) -> Precision:
    arguments = dict(settings.precision)
    if "weight_dtype" in arguments:
        arguments["weight_dtype"] = weight_dtype(settings)
    if arguments.get("device") == "auto":
        arguments["device"] = device_type(settings)
    return _build("precision", arguments)


def build_trainer(settings: Settings) -> Trainer:
    """A Trainer with no logger or callbacks yet, so that a wrong setting shows before any data is read."""
    plugins: list[Any] = [build_precision(settings)]
    if OWN_RANKS in os.environ:
        plugins.append(LightningEnvironment())  # else Lightning would look for SLURM's tasks
    strategy = _build("strategy", settings.strategy)
    # The run is one epoch, and callbacks of our own show progress and save checkpoints, in optimizer steps.
    ours = {
        "accelerator": device_type(settings),
        "accumulate_grad_batches": 1,
        "max_steps": -1,
        "max_epochs": 1,
        "check_val_every_n_epoch": None,
        "val_check_interval": settings.trainer["val_check_interval"] or 1,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "use_distributed_sampler": False,
        "default_root_dir": settings.output_dir,
    }
    quiet = {"num_sanity_val_steps": 0, "enable_model_summary": False, "enable_autolog_hparams": False}
    with as_user_error("trainer"):
        arguments = instantiate(quiet | settings.trainer | ours, _convert_="all")
        trainer = Trainer(**arguments, plugins=plugins, strategy=strategy, logger=False)
    if isinstance(plugins[0], FP8Precision):
        with as_user_error("precision"):
            for index in trainer.device_ids:
                plugins[0].conversion.backend.check_device(torch.device(device_type(settings), index))
    trainer.accumulate_grad_batches = accumulation(settings, trainer.world_size)
    if settings.trainer["val_check_interval"] is None:
        trainer.val_check_interval = settings.validation.every_n_steps * trainer.accumulate_grad_batches
    return trainer


def _build(group: str, arguments: dict[str, Any]) -> Any:
    with as_user_error(group):
        options = {key: value for key, value in arguments.items() if key != "_target_"}
        return get_class(arguments["_target_"])(**options)
