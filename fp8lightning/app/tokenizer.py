"""The run's tokenizer: bytes, or any from Hugging Face."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fp8lightning.app.errors import UserError, as_user_error, require
from fp8lightning.app.settings import Settings

BYTES = "bytes"

# For chats and a tokenizer that has no template. It is exported with the model.
# Jinja's sandbox looks up message['role'] much faster than message.role.
_PLAIN_CHAT_TEMPLATE = (
    "{% for title, entries in (('Tools', tools), ('Documents', documents)) if entries %}"
    "{{ title }}:\n{% for entry in entries %}{{ entry | tojson }}\n{% endfor %}{{ '\\n' }}"
    "{% endfor %}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n"
    "{% if 'reasoning_content' in message %}<think>{{ message['reasoning_content'] }}</think>\n{% endif %}"
    "{{ message['content'] or '' }}"
    "{% if 'tool_calls' in message %}{% for call in message['tool_calls'] or [] %}"
    "{% set arguments = call['function']['arguments'] %}"
    "{{ '\\n' if message['content'] or not loop.first }}"
    "{{ call['function']['name'] }}({{ arguments if arguments is string else arguments | tojson }})"
    "{% endfor %}{% endif %}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def load_tokenizer(settings: Settings) -> PreTrainedTokenizerBase:
    name = settings.data.tokenizer or settings.model.name or BYTES
    tokenizer = byte_tokenizer() if name == BYTES else _from_pretrained(name)
    if settings.model.name and name != settings.model.name:
        require(
            _own_vocabulary(settings.model.name) in (None, tokenizer.get_vocab()),
            f"data.tokenizer={name} is not the tokenizer that {settings.model.name} was trained with. "
            "Set data.tokenizer=null.",
        )
    require(
        tokenizer.eos_token_id is not None or tokenizer.sep_token_id is not None,
        f"The tokenizer {name} has no token to end a document with. Choose another data.tokenizer.",
    )
    if tokenizer.eos_token_id is None:
        tokenizer.eos_token = tokenizer.sep_token
    if choice := settings.data.chat_template:
        tokenizer.chat_template = plain_template(tokenizer) if choice == "plain" else _read_template(choice)
    return tokenizer


def plain_template(tokenizer: PreTrainedTokenizerBase) -> str:
    return "{{ bos_token }}" * starts_with_bos(tokenizer) + _PLAIN_CHAT_TEMPLATE


def _read_template(choice: str) -> Any:
    is_missing = choice.endswith((".jinja", ".jinja2", ".j2")) and not Path(choice).is_file()
    require(not is_missing, f"data.chat_template: {Path(choice).absolute()} does not exist.")
    with as_user_error(f"Cannot read data.chat_template={choice}", "Give plain, a Jinja file or a model."):
        if Path(choice).is_file():
            return Path(choice).read_text(encoding="utf-8-sig")
        template = AutoTokenizer.from_pretrained(choice, trust_remote_code=False).chat_template
    require(template, f"data.chat_template={choice} has no chat template. Name an instruction-tuned model.")
    return template


def starts_with_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id


def _from_pretrained(name: str) -> PreTrainedTokenizerBase:
    advice = "Check the name in model= or data.tokenizer=. A new model can use data.tokenizer=bytes, offline."
    with as_user_error(f"Cannot load the tokenizer {name}", advice):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Given a folder with only a model's config, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary.")
    return tokenizer


def _own_vocabulary(model_name: str) -> dict[str, int] | None:
    try:
        return _from_pretrained(model_name).get_vocab()
    except UserError:  # a folder of weights alone
        return None


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """Token n is byte n of the UTF-8 text, and token 256 ends a document."""
    core = Tokenizer(models.BPE({character: byte for byte, character in bytes_to_unicode().items()}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return TokenizersBackend(tokenizer_object=core, eos_token="<|endoftext|>", name_or_path=BYTES)


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Changes whenever the tokenizer's output could, whatever its name."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    rules = (
        json.loads(core.to_str()) | {"padding": None, "truncation": None} if core else tokenizer.get_vocab()
    )
    parts = [rules, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.chat_template]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
