"""Rendering a chat with its template, finding the replies in the text, and checking that nothing is lost."""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from fp8lightning.app.data.marks import MARK, with_marks
from fp8lightning.app.data.messages import BOOKKEEPING, Chat, Message
from fp8lightning.app.data.readers import MAX_RECORD_CHARACTERS, require_size
from fp8lightning.app.errors import UserError, require

# Some templates write today's date. Tokens must not change overnight, or a run could not resume.
_TODAY = datetime(2026, 1, 1)
# Templates move and re-space these marks.
_THINKING_MARKS = re.compile(r"</?think>|/(?:no_)?think")
_MAX_RENDERED_CHARACTERS = 4 * MAX_RECORD_CHARACTERS
_CHECKED = {"content", "tool_calls", "reasoning_content", "thinking", *BOOKKEEPING}
_OTHER_TEMPLATE = "Remove it, or choose a template that has it: data.chat_template=plain, a file or a model."


@dataclass(slots=True)
class Example:
    text: str
    spans: list[tuple[int, int]]  # the characters that carry loss


@dataclass(slots=True)
class _Turn:
    """A chat up to the end of a reply."""

    text: str
    start: int  # of the reply
    stop: str  # the token that ends it


class Template:
    """A reply is what the template adds to the prompt that the model would be given for it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str) -> None:
        self.stops: set[str] = set()  # the tokens that the replies so far have ended with
        self.unused: Counter[str] = Counter()  # fields of messages
        # apply_chat_template would copy and check each chat twice, which takes longer than rendering it.
        self._compiled = _compile_jinja_template(source)
        self._compiled.globals = dict(self._compiled.globals)  # each render would flatten a ChainMap
        self._variables: dict[str, Any] = tokenizer.special_tokens_map | {"tools": None, "documents": None}
        self._variables["strftime_now"] = _TODAY.strftime
        self._eos = str(tokenizer.eos_token)
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        self.usual_stop, self._closing = self._find_ending(added)
        self._enders = [self.usual_stop, self._eos, *(token for token, special in added.items() if special)]

    def _find_ending(self, added: dict[str, bool]) -> tuple[str, str]:
        """The token that ends a plain reply, and the text after it that only closes a whole chat."""
        chat = [{"role": role, "content": f"({n})"} for n, role in enumerate(["user", "assistant"] * 2)]
        try:
            last, inner = (self._render(chat[:end], {}).partition("(1)")[2] for end in (2, 4))
        except UserError:  # it needs a system message, say, and each reply will show its own end
            return self._eos, ""
        for ending in (last[: _shared_length(last, inner)], last):
            if found := [token for token in added if token.strip() and token in ending]:
                stop = min(found, key=lambda t: (t != self._eos, not added[t], ending.index(t), -len(t)))
                return stop, last.partition(stop)[2].lstrip()
        return self._eos, last

    def examples(self, chat: Chat) -> list[Example]:
        """One example, or one for each reply that the template rewrites once later messages follow it."""
        messages = chat.messages
        require_size(sum(len(message["content"]) for message in messages))
        replies = [
            index for index, message in enumerate(messages) if index and message["role"] == "assistant"
        ]
        if not any(messages[index].get("weight", 1) for index in replies):
            raise UserError(
                "no assistant message that carries loss follows a prompt, so there is nothing to learn. "
                "Remove this chat."
            )
        examples = self._in_one_pass(chat, replies) or self._reply_by_reply(chat, replies)
        self._require_marked_parts(chat)
        for name, value in chat.variables.items():
            if name in ("tools", "documents"):
                for text in _tool_texts(value) if name == "tools" else _strings(value):
                    _find(text, examples[-1].text, 0, f"the {name}")
        for message in messages:
            if len(message) > 2:
                for key in message.keys() - _CHECKED:
                    self.unused[key] += not all(
                        text in examples[-1].text for text in _strings(message[key]) or "\0"
                    )
        return [example for example in examples if example.spans]

    def _require_marked_parts(self, chat: Chat) -> None:
        """Finding a tool's name in the text proves nothing, since a message may spell it too."""
        marked, marks = with_marks(chat)
        if not marks:
            return
        written = set(MARK.findall(self._render(marked.messages, marked.variables)))
        for mark, (end, what) in marks.items():
            # A template may write a part only while its reply is the last, as Qwen3's does reasoning.
            if mark not in written and mark not in self._render(marked.messages[:end], marked.variables):
                raise UserError(f"the chat template leaves out {what}. {_OTHER_TEMPLATE}")

    def _in_one_pass(self, chat: Chat, replies: list[int]) -> list[Example] | None:
        """Render each exchange as if it followed the first, which takes linear time.

        The pieces count only if they add up to the text of the whole chat.
        """
        messages, first = chat.messages, replies[0] + 1
        head = self._turn(messages[:first], chat)
        whole = head.text if first == len(messages) else self._render(messages, chat.variables)
        if not whole.startswith(head.text):
            return None
        places, end = [(head, 0, 0)], len(head.text)  # each turn, and where it lies in its text and the whole
        for previous, index in pairwise(replies):
            try:
                turn = self._turn(messages[:first] + messages[previous + 1 : index + 1], chat)
            except UserError:  # as for a tool's result whose call is not in the first exchange
                return None
            added = turn.text[len(head.text) :]
            if not (turn.text.startswith(head.text) and whole.startswith(added, end)):
                return None
            places.append((_Turn(added, max(0, turn.start - len(head.text)), turn.stop), previous + 1, end))
            end += len(added)
        example = Example(whole[:end], [])
        for (turn, after, offset), index in zip(places, replies, strict=True):
            self._add_reply(example, turn, messages[after : index + 1], 0, offset)
        return [self._with_last_messages(example, messages[replies[-1] + 1 :], whole)]

    def _reply_by_reply(self, chat: Chat, replies: list[int]) -> list[Example]:
        messages, examples, size = chat.messages, [Example("", [])], 0
        for previous, index in pairwise([-1, *replies]):
            turn, earlier = self._turn(messages[: index + 1], chat), examples[-1].text
            shared = _shared_length(earlier, turn.text)
            if shared < len(earlier):
                examples.append(Example("", []))
                size += len(earlier)
                require(
                    size <= _MAX_RENDERED_CHARACTERS,
                    "the chat template needs an example for each reply, and together they would hold over "
                    f"{_MAX_RENDERED_CHARACTERS:,} characters. Split this chat.",
                )
            examples[-1].text = turn.text
            self._add_reply(examples[-1], turn, messages[previous + 1 : index + 1], shared, 0)
        if last := messages[replies[-1] + 1 :]:
            # They carry no loss, so their place matters more than what the template would do before them.
            whole = self._render(messages, chat.variables)
            texts = (whole.rfind(message["content"].strip()) for message in last)
            self._with_last_messages(examples[-1], last, examples[-1].text + whole[max(0, min(texts)) :])
        return examples

    def _with_last_messages(self, example: Example, last: list[Message], whole: str) -> Example:
        if last:
            _find_messages(last, whole, len(example.text))
            example.text = whole
        return example

    def _add_reply(
        self, example: Example, turn: _Turn, exchange: list[Message], cursor: int, offset: int
    ) -> None:
        """Check the exchange's messages in the turn's text from `cursor`, and mark the reply."""
        *prompt, reply = exchange
        cursor = _find_messages(prompt, turn.text, cursor, example.text)
        _find_messages([reply], turn.text, cursor)
        if reply.get("weight", 1):
            example.spans.append((offset + max(turn.start, cursor), offset + len(turn.text)))
            self.stops.add(turn.stop)

    def _turn(self, messages: list[Message], chat: Chat) -> _Turn:
        prompt = self._render(messages[:-1], chat.variables, add_generation_prompt=True)
        text = self._render(messages, chat.variables).removesuffix(self._closing)
        start, trimmed = _shared_length(prompt, text), text.rstrip()
        for stop in self._enders:
            if trimmed.endswith(stop):
                return _Turn(text, min(start, len(trimmed) - len(stop)), stop)
        return _Turn(text + self._eos, start, self._eos)

    def _render(
        self, messages: list[Message], variables: dict[str, Any], add_generation_prompt: bool = False
    ) -> str:
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._compiled.render(self._variables | variables | given)
        except Exception as error:
            raise UserError(
                f"the chat template refuses this: {error} Change the chat, or data.chat_template."
            ) from error


def _shared_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    return bisect_left(range(len(one)), True, key=lambda end: not other.startswith(one[: end + 1]))


def _find_messages(messages: list[Message], text: str, cursor: int, whole: str = "") -> int:
    """Where the last of the messages ends in the text. Raises unless all of each is there, in order."""
    for message in messages:
        role, start = message["role"], cursor
        if role in ("system", "developer"):  # some templates move it
            _find(message["content"], whole or text, 0, f"the {role} message")
        else:
            cursor = _find(message["content"], text, cursor, f"the {role}'s message")
        if len(message) > 2:
            _find(message.get("reasoning_content", ""), text, start, "the reasoning")
            for call in message.get("tool_calls", ()):
                for part in (call["function"]["name"], *_strings(call["function"]["arguments"])):
                    _find(part, text, start, "the tool call")
    return cursor


def _find(wanted: str, text: str, cursor: int, what: str) -> int:
    """Where `wanted` first ends in the text after `cursor`, as it is or inside a string of JSON."""
    for part in _THINKING_MARKS.split(wanted) if "think" in wanted else (wanted,):
        for spelling in _spellings(part.strip()):
            if (start := text.find(spelling, cursor)) >= 0:
                cursor = start + len(spelling)
                break
        else:
            raise UserError(f"the chat template leaves out {what} ({wanted!r:.40}). {_OTHER_TEMPLATE}")
    return cursor


def _spellings(text: str) -> Iterator[str]:
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _tool_texts(tools: list[dict[str, Any]]) -> list[str]:
    """The names and descriptions of tools. Templates restate the rest of a schema in their own words."""
    return _strings([[tool["function"]["name"], tool["function"].get("description")] for tool in tools])
