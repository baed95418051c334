"""The check before training, on the model and the first batches that train.py would use."""

# Help and wrong arguments need no torch, and the libraries must load after `set_library_defaults`.
__lazy_modules__ = [
    "torch",
    "fp8lightning.app.data.batches",
    "fp8lightning.app.data.prepare",
    "fp8lightning.app.model",
    "fp8lightning.app.module",
    "fp8lightning.app.tokenizer",
    "fp8lightning.app.trainer",
    "fp8lightning.backends.options",
    "fp8lightning.plugins.check",
]

import argparse
import json
import shlex
from dataclasses import fields
from pathlib import Path

import torch

from fp8lightning.app.configs import compose
from fp8lightning.app.data.batches import Batches
from fp8lightning.app.data.prepare import prepare_data
from fp8lightning.app.errors import as_user_error, require
from fp8lightning.app.libraries import set_library_defaults
from fp8lightning.app.model import build_model, load_config
from fp8lightning.app.module import mean_loss
from fp8lightning.app.settings import Settings
from fp8lightning.app.tokenizer import load_tokenizer
from fp8lightning.app.trainer import build_precision, device_type, weight_dtype
from fp8lightning.backends.options import Options
from fp8lightning.plugins.check import check_layers


def check(settings: Settings, count: int, rows: int) -> str:
    build_precision(settings)  # refuses a wrong option before any data is read
    options = {
        key: value for key, value in settings.precision.items() if key in {f.name for f in fields(Options)}
    }
    options["weight_dtype"] = weight_dtype(settings)
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer)
    data, size = prepare_data(settings, tokenizer, config), settings.data.micro_batch_size
    batches = Batches(data.training, range(count), size, settings.data.seq_len, seed=settings.seed)
    # The layers have the names that they have inside train.py's LightningModule.
    module = torch.nn.ModuleDict({"model": build_model(settings, config, weight_dtype(settings))})
    with as_user_error("The check failed"):
        result = check_layers(
            module.to(device_type(settings)),
            batches,
            lambda copy, batch: mean_loss(copy.model, batch),
            max_batches=count,
            **options,
        )
    if result.exclude == list(options.get("exclude") or ()):
        return f"{result.table(rows)}\nNo layer is over the limits: nothing more to exclude."
    override = shlex.quote(f"precision.exclude={json.dumps(result.exclude)}")
    return f"{result.table(rows)}\nTo keep the layers over the limits out of FP8, train with:\n{override}"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("train.py check", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py, such as model=smollm2_135m")
    parser.add_argument("--batches", type=int, default=4, help="micro-batches to run (default: 4)")
    parser.add_argument("--rows", type=int, default=10, help="layers to list (default: 10)")
    parser.add_argument(
        "--recipes", action="append", type=Path, default=[], help="a folder of your own recipes"
    )
    options = parser.parse_intermixed_args(arguments)
    require(options.batches > 0 and options.rows > 0, "--batches and --rows must be 1 or more.")
    with as_user_error("Cannot read the settings"):
        settings = compose(options.overrides, options.recipes)
    require("backend" in settings.precision, "The check needs an FP8 precision, such as precision=fp8.")
    set_library_defaults()
    print(check(settings, options.batches, options.rows))
