"""Resuming a run that 0.1 or 0.2 started, whose data may now be read as other tokens."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from fp8lightning.app.data.cache import Corpus, find_corpus
from fp8lightning.app.settings import DataSettings
from fp8lightning.app.tokenizer import starts_with_bos

# What those releases gave a tokenizer that had no template. The run's model knows this one.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def restore_template(tokenizer: PreTrainedTokenizerBase, released: dict[str, Any]) -> None:
    if released["format"] == "chat" and not tokenizer.chat_template:
        tokenizer.chat_template = "{{ bos_token }}" * starts_with_bos(tokenizer) + _PLAIN_TEMPLATE


def released_corpus(data: DataSettings, released: dict[str, Any]) -> Corpus | None:
    """The run's own token cache, if it is still there and the settings name the same data."""
    is_same = all(getattr(data, key) == released[key] for key in ("path", "name", "subset", "split")) and all(
        getattr(data, key) in (None, released[key]) for key in ("column", "prompt_column")
    )
    if not is_same or data.format not in ("auto", released["format"]) or data.sources:
        return None
    return find_corpus([data.cache_dir, released["cache_dir"]], 1, released["digest"])


def advice(released: dict[str, Any]) -> str:
    blank_lines = released["format"] == "text" and not released["keep_blank_lines"]
    return (
        "An earlier release started this run. Its token cache is gone, or the settings name other data, "
        "and the data now gives other tokens: it has changed, or is read more faithfully. To go on:\n"
        "  Restore the run's tokens-v1-* folder to data.cache_dir, and give "
        f"data.{'name' if released['name'] else 'path'}={released['name'] or released['path'] or 'null'}.\n"
        + "  Or give data.keep_blank_lines=false, which was the default.\n"
        * blank_lines
        + "  Or start a new run from its weights: `train.py export RUN FOLDER`, then model=FOLDER "
        "with a new output_dir."
    )
