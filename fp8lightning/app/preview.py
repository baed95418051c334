"""What a run would learn from its data, without training: examples, lengths and counts."""

# Help and wrong arguments need no torch, and the libraries must load after `set_library_defaults`.
__lazy_modules__ = [
    "numpy",
    "transformers",
    "fp8lightning.app.data.layouts",
    "fp8lightning.app.data.prepare",
    "fp8lightning.app.data.report",
    "fp8lightning.app.data.split",
    "fp8lightning.app.model",
    "fp8lightning.app.packing",
    "fp8lightning.app.tokenizer",
]

import argparse
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8lightning.app.configs import compose
from fp8lightning.app.data.layouts import IGNORED
from fp8lightning.app.data.prepare import prepare_data
from fp8lightning.app.data.report import describe, histogram, printable
from fp8lightning.app.data.split import Row
from fp8lightning.app.errors import as_user_error, require
from fp8lightning.app.libraries import quiet_libraries, set_library_defaults
from fp8lightning.app.model import load_config
from fp8lightning.app.packing import choose_packing
from fp8lightning.app.run_folder import RunFolder
from fp8lightning.app.schedule import total_steps
from fp8lightning.app.settings import Settings
from fp8lightning.app.tokenizer import load_tokenizer


def preview(settings: Settings, count: int) -> str:
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer)
    data = prepare_data(settings, tokenizer, config, RunFolder(settings.output_dir).released_data())
    sections = []
    for part in data.parts:
        name, size = part.name or part.settings.label, len(part.training)
        for index in np.linspace(0, size - 1, min(count, size), dtype=int):
            title = f"{name}, sequence {index + 1:,} of {size:,}. The loss is on what ⟦ ⟧ enclose."
            sections.append(f"{title}\n{marked(part.training[index], tokenizer)}")
        sections.append(f"Lengths in {name}, in tokens, before any cut:\n{histogram(part.corpus)}")
    sections.append(describe(data, settings, total_steps(settings, len(data.training)), names=None))
    sections.append(choose_packing(settings.data, config, data, tokenizer.eos_token_id).notice or "")
    return printable("\n\n".join(sections).rstrip())


def marked(row: Row, tokenizer: PreTrainedTokenizerBase) -> str:
    """The sequence as text, with its targets in brackets."""
    tokens, labels = row
    is_target = labels != IGNORED

    def text_before(end: int) -> str:
        return str(tokenizer.decode(tokens[:end].tolist(), clean_up_tokenization_spaces=False))

    # A run of tokens decoded alone could lose its first space, or part of a character.
    ends = [*(np.flatnonzero(np.diff(is_target)) + 1), len(tokens)]
    text, start, parts = text_before(len(tokens)), 0, []
    for end in ends:
        stop = max(start, len(text_before(end).rstrip("\ufffd")) if end < len(tokens) else len(text))
        parts.append(f"⟦{text[start:stop]}⟧" if is_target[end - 1] else text[start:stop])
        start = stop
    return "".join(parts)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("train.py data", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", help="as for train.py, such as recipe=finetune data.path=chats.jsonl")
    add("--examples", type=int, default=3, help="sequences to show from each source (default: 3)")
    add("--recipes", action="append", type=Path, default=[], help="a folder of your own recipes")
    options = parser.parse_intermixed_args(arguments)
    require(options.examples >= 0, "--examples must be 0 or more.")
    with as_user_error("Cannot read the settings"):
        settings = compose(options.overrides, options.recipes)
    set_library_defaults()
    quiet_libraries()
    print(preview(settings, options.examples))
