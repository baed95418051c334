"""Writing a checkpoint as a folder that `from_pretrained` loads."""

# Help and wrong arguments need no torch, and the libraries must load after `set_library_defaults`.
__lazy_modules__ = [
    "fp8lightning.app.model",
    "fp8lightning.app.tokenizer",
    "fp8lightning.distributed.checkpoint",
]

import argparse
from pathlib import Path

from fp8lightning.app.errors import require
from fp8lightning.app.libraries import set_library_defaults
from fp8lightning.app.model import build_model, load_config
from fp8lightning.app.run_folder import RunFolder
from fp8lightning.app.settings import Settings, read_settings
from fp8lightning.app.tokenizer import load_tokenizer
from fp8lightning.distributed import atomic
from fp8lightning.distributed.checkpoint import load_whole


def export(settings: Settings, checkpoint: Path, destination: Path, adapter: Path | None = None) -> None:
    """Write the model and its tokenizer. LoRA is merged into the weights, and also saved to `adapter`."""
    saved = load_whole(checkpoint, model_only=True)["state_dict"]
    weights = {key.removeprefix("model."): value for key, value in saved.items()}
    dtype = next(value.dtype for value in weights.values() if value.is_floating_point())
    tokenizer = load_tokenizer(settings)
    model = build_model(settings, load_config(settings, tokenizer), dtype, device="meta")
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    if settings.lora.rank:
        if adapter:
            with atomic.replacing(adapter) as draft:
                model.save_pretrained(draft)
        model = model.merge_and_unload()
    with atomic.replacing(destination) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("train.py export", description="Export a run's latest checkpoint.")
    parser.add_argument("run", type=Path, help="the run's output_dir")
    parser.add_argument("destination", type=Path, help="a new folder for the model and its tokenizer")
    options = parser.parse_args(arguments)
    folder = RunFolder(options.run)
    checkpoints = folder.saved_checkpoints()
    require(checkpoints and folder.record(), f"{options.run} holds no checkpoint. Name a run's output_dir.")
    require(not options.destination.exists(), f"{options.destination} exists. Name a new folder.")
    set_library_defaults()
    export(read_settings(folder.record()["settings"]), checkpoints[-1], options.destination.absolute())
    print(f"Exported {checkpoints[-1]} to {options.destination}")
