"""Writing a checkpoint as a folder that `from_pretrained` loads."""

# Help and wrong arguments need no torch, and the libraries must load after `set_library_defaults`.
__lazy_modules__ = [
    "fp8lightning.app.data.released",
    "fp8lightning.app.data.templates",
    "fp8lightning.app.model",
    "fp8lightning.app.tokenizer",
    "fp8lightning.distributed.checkpoint",
]

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from fp8lightning.app.data.released import restore_template
from fp8lightning.app.data.templates import Template
from fp8lightning.app.errors import require
from fp8lightning.app.libraries import set_library_defaults
from fp8lightning.app.model import build_model, load_config
from fp8lightning.app.run_folder import RunFolder
from fp8lightning.app.settings import Settings, read_settings
from fp8lightning.app.tokenizer import load_tokenizer
from fp8lightning.distributed import atomic
from fp8lightning.distributed.checkpoint import load_whole


def export(settings: Settings, run: RunFolder, destination: Path, adapter: Path | None = None) -> None:
    """Write the run's latest model and its tokenizer. LoRA is merged in, and also saved to `adapter`."""
    saved = load_whole(run.saved_checkpoints()[-1], model_only=True)["state_dict"]
    weights = {key.removeprefix("model."): value for key, value in saved.items()}
    dtype = next(value.dtype for value in weights.values() if value.is_floating_point())
    generation = run.record().get("generation", {})
    # The run's record has the template, whose file may be gone.
    tokenizer = load_tokenizer(replace(settings, data=replace(settings.data, chat_template=None)))
    tokenizer.chat_template = generation.get("chat_template") or tokenizer.chat_template
    stops = generation.get("stop_tokens", [])
    if released := run.released_data():
        restore_template(tokenizer, released)
        if released["format"] != "text" and tokenizer.chat_template:
            stop = Template(tokenizer, tokenizer.get_chat_template()).usual_stop
            stops = [*stops, tokenizer.convert_tokens_to_ids(stop)]
    model = build_model(settings, load_config(settings, tokenizer), dtype, device="meta")
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    _stop_at(model.generation_config, [*stops, tokenizer.eos_token_id])
    if settings.lora.rank:
        if adapter:
            with atomic.replacing(adapter) as draft:
                model.save_pretrained(draft)
        model = model.merge_and_unload()
    with atomic.replacing(destination) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)


def _stop_at(generation_config: Any, tokens: list[int]) -> None:
    own = generation_config.eos_token_id
    own = [own] if isinstance(own, int) else own or []
    if not set(tokens) <= set(own):
        generation_config.eos_token_id = list(dict.fromkeys([*own, *tokens]))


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
    export(read_settings(folder.record()["settings"]), folder, options.destination.absolute())
    print(f"Exported {checkpoints[-1]} to {options.destination}")
