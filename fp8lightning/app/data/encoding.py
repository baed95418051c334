"""Turning records into tokens, and marking the tokens that the model is to predict."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8lightning.app.data.records import Record, require_size
from fp8lightning.app.errors import UserError, as_user_error, require
from fp8lightning.app.tokenizer import BYTES, starts_with_bos

MAX_MESSAGES = 1000
# The tokenizer spreads a batch over every core.
_BATCH_CHARACTERS = 2**18 * min(os.cpu_count() or 1, 32)
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass
class Passage:
    """A document, a piece of a text file, or an example."""

    tokens: np.ndarray
    targets: np.ndarray | None = None  # one flag for each token; None: all of them


def encode(
    records: Iterable[Record], data_format: str, tokenizer: PreTrainedTokenizerBase
) -> Iterator[Passage]:
    encoder = {"text": _Text, "chat": _Chat, "prompt_response": _PromptResponse}[data_format]
    if encoder is _PromptResponse and tokenizer.chat_template:
        encoder, records = _Chat, map(_as_chat, records)
    return encoder(tokenizer).encode(records)


class _Text:
    """Each record is rendered as texts, which are tokenized in batches and then assembled."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.start = np.array([tokenizer.bos_token_id] if starts_with_bos(tokenizer) else [], np.uint32)
        self.end = np.array([tokenizer.eos_token_id], np.uint32)

    def render(self, record: Record) -> Iterable[str]:
        text = _text(record.values[0] if record.values[0] is not None else "", record.where)
        is_blank = record.first and record.last and not text.strip()
        return [] if is_blank else [text]

    def assemble(self, record: Record, parts: Iterator[np.ndarray]) -> Iterator[Passage]:
        for tokens in parts:
            yield Passage(np.concatenate([self.start] * record.first + [tokens] + [self.end] * record.last))

    def encode(self, records: Iterable[Record]) -> Iterator[Passage]:
        for record, parts in groupby(self._tokenized(records), key=itemgetter(0)):
            yield from self.assemble(record, (tokens for _, tokens in parts))

    def _tokenized(self, records: Iterable[Record]) -> Iterator[tuple[Record, np.ndarray]]:
        owners: list[Record] = []
        texts: list[str] = []
        size = 0
        for record in records:
            for text in self.render(record):
                owners.append(record)
                texts.append(text)
                size += len(text) + 100  # what the tokenizer spends on even an empty text
                if size >= _BATCH_CHARACTERS:
                    yield from zip(owners, self._tokenize(texts), strict=True)
                    owners, texts, size = [], [], 0
        yield from zip(owners, self._tokenize(texts) if texts else [], strict=True)

    def _tokenize(self, texts: list[str]) -> list[np.ndarray]:
        if self.tokenizer.name_or_path == BYTES and type(self) is _Text:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(tokens, np.uint32) for tokens in batch["input_ids"]]


class _PromptResponse(_Text):
    def render(self, record: Record) -> Iterable[str]:
        return [_text(value, record.where) for value in record.values]

    def assemble(self, record: Record, parts: Iterator[np.ndarray]) -> Iterator[Passage]:
        prompt, response = parts
        tokens = np.concatenate([self.start, prompt, response, self.end])
        yield Passage(tokens, np.arange(len(tokens)) >= len(self.start) + len(prompt))


class _Chat(_Text):
    """A response is what the template adds to the prompt that the model would be given for it."""

    def render(self, record: Record) -> Iterator[str]:
        messages = _messages(record)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index:
                for end in (index, index + 1):
                    with as_user_error(f"{record.where}: the tokenizer's chat template refuses this"):
                        text = self.tokenizer.apply_chat_template(
                            messages[:end], tokenize=False, add_generation_prompt=end == index
                        )
                    yield str(text)

    def assemble(self, record: Record, parts: Iterator[np.ndarray]) -> Iterator[Passage]:
        tokens, targets = np.empty(0, np.uint32), np.empty(0, bool)
        for prompt, answered in zip(parts, parts, strict=True):
            if _shared_length(tokens, answered) < len(tokens):
                # The template rewrites earlier turns, say to drop their reasoning: they go on their own.
                yield Passage(tokens, targets)
                targets = targets[:0]
            earlier = targets
            tokens, targets = answered, np.arange(len(answered)) >= _shared_length(prompt, answered)
            targets[: len(earlier)] = earlier
        yield Passage(tokens, targets)


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def _as_chat(record: Record) -> Record:
    turns = zip(("user", "assistant"), record.values, strict=True)
    return Record([[{"role": role, "content": content} for role, content in turns]], record.where)


def _messages(record: Record) -> list[dict[str, Any]]:
    value, where = record.values[0], record.where
    require(
        isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value),
        f'{where}: a chat must be a list like [{{"role": "user", "content": "..."}}, ...].',
    )
    require(len(value) <= MAX_MESSAGES, f"{where}: a chat may hold {MAX_MESSAGES} messages. Split it.")
    messages = []
    for turn in value:
        require(
            turn["role"] in _ROLES, f"{where}: the role {turn['role']!r} is not one of {', '.join(_ROLES)}."
        )
        content = turn.get("content") or "" if turn.get("tool_calls") else turn.get("content")
        # Parquet gives every message the fields of all the others, as nulls.
        messages.append({key: field for key, field in turn.items() if field is not None})
        messages[-1]["content"] = _text(content, where)
    require_size(sum(len(message["content"]) for message in messages), where)
    require(
        any(message["role"] == "assistant" for message in messages[1:]),
        f"{where}: no assistant message follows a prompt, so there is nothing to learn. Remove this chat.",
    )
    return messages


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text and found {value!r:.40}. Check the record, and data.column.")
    require_size(len(value), where)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text holds half of a surrogate pair. Repair or remove it.") from None
    return value.removeprefix("\ufeff").replace("\r\n", "\n")
