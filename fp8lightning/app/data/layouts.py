"""Recognising a record's layout from its columns, and reading it as a document, an example or tokens."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fp8lightning.app.data.messages import (
    Chat,
    Message,
    as_text,
    decoded,
    is_chat,
    read_messages,
    read_tools,
    without_nulls,
)
from fp8lightning.app.data.readers import Document, Record, require_size
from fp8lightning.app.errors import UserError, require
from fp8lightning.app.settings import SourceSettings

IGNORED = -100
# The columns that make each layout. Where data.format names the layout, the first of them wins.
_MAIN = {
    "text": ("text",),
    "chat": ("messages", "conversations", "conversation"),
    "prompt_response": ("response", "completion", "output", "answer"),
    "tokens": ("input_ids",),
}
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_INPUTS = ("input", "context")
_SYSTEM = ("system", "system_prompt", "system_message")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_OF_A_CHAT = (*_SYSTEM, "history", "tools", "functions", "documents", "chat_template_kwargs")
_OPTIONAL = {
    "text": (),
    "chat": _OF_A_CHAT,
    "prompt_response": (*_OF_A_CHAT, *_INPUTS),
    "tokens": ("labels", "attention_mask", *_MASKS),
}
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_LAYOUTS_KEPT = 1024


@dataclass(slots=True)
class Pair:
    """A prompt and its response, which need no chat template."""

    prompt: str
    response: str


@dataclass(slots=True)
class Passage:
    """The tokens of a document, of a piece of a text file, or of an example."""

    tokens: np.ndarray
    targets: np.ndarray | None = None  # one flag for each token; None: all of them


@dataclass
class Layout:
    format: str
    column: str
    prompt_column: str | None = None
    optional: dict[str, str] = field(default_factory=dict)  # the record's spelling, by ours
    unused: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        prompt = f" data.prompt_column={self.prompt_column}" if self.prompt_column else ""
        return f"data={self.format}{prompt} data.column={self.column}"


def _folded(name: str) -> str:
    return name.strip().lower()


class Layouts:
    """Reads records, and counts the columns that it has no use for."""

    def __init__(self, source: SourceSettings) -> None:
        self.source = source
        self.unused: Counter[str] = Counter()
        self._by_columns: dict[tuple[str, ...], Layout] = {}
        chosen = [_folded(source.column)] if source.column else []
        self._known = set(chosen or (name for names in _MAIN.values() for name in names))

    def recognizes(self, columns: Iterable[str]) -> bool:
        return not self._known.isdisjoint(map(_folded, columns))

    def holds_examples(self, record: Record) -> bool:
        layouts = self._candidates(list(record.columns), record.columns)
        return bool(layouts) and all(layout.format != "text" for layout in layouts)

    def read(self, record: Record) -> Document | Pair | Chat | Passage:
        row = record.columns
        # pandas saves a missing value as NaN, which equals nothing.
        filled = tuple(name for name, value in row.items() if value is not None and value == value)
        if (layout := self._by_columns.get(filled)) is None:
            if len(self._by_columns) == _LAYOUTS_KEPT:
                self._by_columns.clear()
            layout = self._choose(list(filled), row)
            if layout.column in filled and layout.prompt_column in (None, *filled):
                self._by_columns[filled] = layout
        for name in layout.unused:
            if row[name] not in ("", []):
                if layout.format != "text" and _folded(name) in _MEDIA:
                    raise UserError(
                        f"the column {name!r} holds media, and only text is trained on. Remove it."
                    )
                self.unused[name] += 1
        value = row[layout.column]
        if layout.format == "text":
            return Document(as_text(value) if layout.column in filled else "")
        optional = {ours: row[theirs] for ours, theirs in layout.optional.items() if row[theirs] != ""}
        if layout.format == "tokens":
            return _tokens(value, optional, is_example=self.source.wants_examples)
        if layout.prompt_column is None:
            return _chat(read_messages(value, record.is_columnar), optional, record.is_columnar)
        return self._exchange(layout.prompt_column, row[layout.prompt_column], value, optional, record)

    def _exchange(
        self, column: str, prompt: Any, response: Any, optional: dict[str, Any], record: Record
    ) -> Pair | Chat:
        # JSON could have held a list, so a string there that answers plain text is meant as it stands.
        is_literal = record.is_json and isinstance(response, str) and not is_chat(prompt)
        asked = _side(prompt, "user", record)
        answered = [_said("assistant", response)] if is_literal else _side(response, "assistant", record)
        if inputs := [text for name in _INPUTS if (text := _cell(optional.pop(name, ""))).strip()]:
            require(asked, "an input needs a prompt to follow.")
            asked[-1]["content"] = "\n\n".join(filter(None, [asked[-1]["content"], *inputs]))
        is_chosen = self.source.prompt_column and _folded(column) != "instruction"
        # An empty system text must not give its row another format than the file's other rows.
        has_system = any(_folded(name) in _SYSTEM for name in record.columns)
        is_plain = not (optional or has_system or is_chat(prompt) or (is_chat(response) and not is_literal))
        if is_plain and (is_chosen or _folded(column) == "prompt"):
            return Pair(asked[0]["content"], answered[0]["content"])
        for message in asked:
            if message["role"] == "assistant":
                message["weight"] = 0  # only the completion is learned
        return _chat(asked + answered, optional, record.is_columnar)

    def _choose(self, filled: list[str], row: dict[str, Any]) -> Layout:
        layouts = self._candidates(filled, row) or self._candidates(list(row), row)
        columns = f"{list(row)!r:.300}"
        if not layouts:
            wanted = [name for name in (self.source.prompt_column, self.source.column) if name]
            wanted = wanted or ["text"] * (self.source.format == "text")
            missing = " and ".join(map(repr, wanted)) if wanted else "of a known layout"
            raise UserError(
                f"no column {missing} among {columns}. Name a column of text or of chats with "
                "data.column=..., and one of prompts with data.prompt_column=..., or choose data=auto."
            )
        require(
            len(layouts) == 1,
            f"the columns {columns} can be read in {len(layouts)} ways. Choose one:\n  "
            + "\n  ".join(map(str, layouts)),
        )
        layout = layouts[0]
        for name in filled:
            if name not in (layout.column, layout.prompt_column):
                if _folded(name) in _OPTIONAL[layout.format] and _folded(name) not in layout.optional:
                    layout.optional[_folded(name)] = name
                else:
                    layout.unused.append(name)
        return layout

    def _candidates(self, columns: list[str], row: dict[str, Any]) -> list[Layout]:
        source = self.source

        def present(chosen: str | None, usual: tuple[str, ...]) -> list[str]:
            if chosen in columns:
                return [str(chosen)]
            wanted = [_folded(chosen)] if chosen else usual
            return [name for ours in wanted for name in columns if _folded(name) == ours]

        prompts = present(source.prompt_column, _PROMPTS)
        prompts = [name for name in prompts if _folded(name) != "input"] or prompts
        layouts = [
            Layout(kind, column, prompt)
            for kind, usual in _MAIN.items()
            for column in present(source.column, usual)
            if not source.column or kind == self._format_of(row[column], bool(prompts))
            for prompt in (prompts if kind == "prompt_response" else [None])
            if prompt != column
        ]
        wanted = "prompt_response" if source.prompt_column and source.format == "auto" else source.format
        if wanted == "auto":
            return layouts
        if not (preferred := [layout for layout in layouts if layout.format == wanted]):
            return [layout for layout in layouts if source.wants_examples and layout.format != "text"]
        first = preferred[0]
        is_usual = _folded(first.column) == _MAIN[wanted][0] and first.prompt_column in (None, "prompt")
        return [first] if is_usual else preferred

    def _format_of(self, value: Any, has_prompt: bool) -> str:
        """The layout of a column that the user has named."""
        source = self.source
        if source.format in ("text", "prompt_response", "tokens"):
            return source.format
        if source.prompt_column:
            return "prompt_response"
        if isinstance(value, list) and value and isinstance(value[0], int):
            return "tokens"
        if isinstance(value, list) or is_chat(value):
            return "chat"
        return "text" if source.format == "auto" else "prompt_response" if has_prompt else "chat"


def _cell(value: Any) -> str:
    """Text, or a number, which a spreadsheet would have saved as text."""
    return str(value) if type(value) in (int, float) and value == value else as_text(value)


def _side(value: Any, role: str, record: Record) -> list[Message]:
    return read_messages(value, record.is_columnar) if is_chat(value) else [_said(role, value)]


def _said(role: str, text: Any) -> Message:
    return {"role": role, "content": _cell(text)}


def _chat(messages: list[Message], optional: dict[str, Any], is_columnar: bool) -> Chat:
    if not optional:
        return Chat(messages)
    optional = without_nulls(optional) if is_columnar else optional
    shape = 'history must be a list like [["prompt", "response"], ...]'
    history = decoded(optional.get("history"), shape) or []
    require(
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history), f"{shape}."
    )
    own = messages[:1] if messages and messages[0]["role"] == "system" else []
    texts = [*(as_text(optional[name]) for name in _SYSTEM if name in optional), *(m["content"] for m in own)]
    system = "\n\n".join(dict.fromkeys(filter(str.strip, texts)))
    opening = [dict(*own, role="system", content=system)] if system else own
    earlier = [message for pair in history for message in map(_said, ("user", "assistant"), pair)]

    variables = decoded(optional.get("chat_template_kwargs"), "chat_template_kwargs must be an object") or {}
    require(isinstance(variables, dict), "chat_template_kwargs must be an object.")
    lists = {
        "tools": read_tools(optional.get("tools")) + read_tools(optional.get("functions")),
        "documents": decoded(optional.get("documents"), "documents must be a list"),
    }
    given = {name: value for name, value in lists.items() if value}
    return Chat([*opening, *earlier, *messages[len(own) :]], variables | given)


def _tokens(value: Any, optional: dict[str, Any], is_example: bool) -> Passage:
    tokens = _integers(value, "input_ids")
    require_size(len(tokens))
    columns = {name: _integers(column, name) for name, column in optional.items()}
    for name, column in columns.items():
        require(len(column) == len(tokens), f"there are {len(tokens)} input_ids and {len(column)} {name}.")
    masks = [columns[name] != 0 for name in _MASKS if name in columns]
    if (labels := columns.get("labels")) is not None:
        require(
            ((labels == tokens) | (labels == IGNORED)).all(),
            f"each label must be its own token or {IGNORED}. Do not shift them: the model does.",
        )
        masks.append(labels != IGNORED)
    real = columns["attention_mask"] != 0 if "attention_mask" in columns else np.ones(len(tokens), bool)
    targets = np.logical_and.reduce([real, *masks])[real] if masks or is_example else None
    require(targets is None or targets[1:].any(), "no token is a target, so there is nothing to learn.")
    return Passage(tokens[real], targets)


def _integers(value: Any, name: str) -> np.ndarray:
    shape = f"{name} must be a list of whole numbers"
    numbers = decoded(value, shape)
    require(isinstance(numbers, list) and set(map(type, numbers)) <= {int, bool}, f"{shape}.")
    try:
        return np.array(numbers, np.int64)
    except OverflowError:
        raise UserError(f"{shape} that are tokens.") from None
