"""Chats in OpenAI's and ShareGPT's spellings, as the messages and tools that chat templates expect."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from fp8lightning.app.data.readers import require_size
from fp8lightning.app.errors import UserError

MAX_MESSAGES = 1000
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["'](?i:{"|".join(_ROLES)})["']""")
_CONTENT = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
# What a template may leave out: it is not text.
BOOKKEEPING = {"role", "weight", "tool_call_id"}

Message = dict[str, Any]


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # the template's others: tools, documents


class Arguments(dict[str, Any]):
    """A call's arguments. Some templates encode an object, and others paste in a string of JSON."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __radd__(self, text: str) -> str:
        return text + str(self)


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f"expected text and found {value!r:.40}. Check the record, and data.column.")
    require_size(len(value))
    return value.removeprefix("\ufeff").replace("\r\n", "\n")


def decoded(value: Any, what: str) -> Any:
    """A list or an object, which a table holds as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise UserError(f"{what}, or that as a string of JSON. This is {value!r:.40}.") from None


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_chat(value: Any) -> bool:
    """Whether this is meant as a list of messages, which a table holds as a string. It may not be valid."""
    if not isinstance(value, str):
        return isinstance(value, list)
    return bool(_LIST_OF_OBJECTS.fullmatch(value) and _SPEAKER.search(value) and _CONTENT.search(value))


def read_messages(value: Any, is_columnar: bool) -> list[Message]:
    shape = 'a chat must be a list like [{"role": "user", "content": "..."}, ...]'
    turns = decoded(value, shape)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(f"{shape}.")
    if len(turns) > MAX_MESSAGES:
        raise UserError(f"a chat may hold {MAX_MESSAGES} messages. Split it.")
    return [_message(turn, is_columnar) for turn in turns]


def _message(turn: dict[str, Any], is_columnar: bool) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise UserError(f"the role {speaker!r:.40} is not one of {', '.join(_ROLES)}. Rename it.")
    if speaker == "function_call":  # ShareGPT's
        message["tool_calls"], content = content, None
    if message:
        _read_extras(message, is_columnar)
        if not content:
            content = message.pop("refusal", "" if "tool_calls" in message else content)
    if role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = json.dumps(without_nulls(content) if is_columnar else content, ensure_ascii=False)
    elif isinstance(content, list):
        content = "".join(map(_part, content))
    message["role"], message["content"] = role, as_text(content)
    return message


def _read_extras(message: Message, is_columnar: bool) -> None:
    shape = 'tool calls must be a list like [{"function": {"name": "...", "arguments": {...}}}]'
    calls = decoded(message.pop("tool_calls", None) or message.pop("function_call", None), shape)
    if calls:
        calls = without_nulls(calls) if is_columnar else calls
        message["tool_calls"] = [
            _call(call, shape) for call in (calls if isinstance(calls, list) else [calls])
        ]
    if thoughts := [text for key in _REASONING if (text := message.pop(key, None))]:
        # Templates know it by either name.
        message["reasoning_content"] = message["thinking"] = "\n".join(dict.fromkeys(map(as_text, thoughts)))
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"a message's weight must be 0 or 1, and one is {message['weight']!r:.40}.")


def _function(wrapped: Any, shape: str) -> dict[str, Any]:
    function = wrapped.get("function", wrapped) if isinstance(wrapped, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{shape}.")
    return function


def _call(call: Any, shape: str) -> dict[str, Any]:
    function = _function(call, shape)
    what = f"the arguments of {function['name']!r:.40} must be an object"
    given = {key: value for key, value in function.items() if value not in (None, "", {})}
    keys = given.keys() - {"name", "id", "type", "index"}
    if len(keys & {*_ARGUMENTS}) != bool(keys):
        raise UserError(f"{what} named 'arguments'. This call has {sorted(keys)!r:.80}.")
    arguments = decoded(next((given[key] for key in _ARGUMENTS if key in given), None), what) or {}
    if not isinstance(arguments, dict):
        raise UserError(f"{what}.")
    named = {"id": call["id"]} if "id" in call else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": Arguments(arguments)},
    }


def _is_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)
    )


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    if (kind := part.get("type", "text")) not in _TEXT_PARTS:
        raise UserError(f"a message has a part of type {kind!r:.40}, and only text is trained on. Remove it.")
    return as_text(part.get("text"))


def read_tools(value: Any) -> list[dict[str, Any]]:
    shape = 'tools must be a list like [{"type": "function", "function": {"name": "...", ...}}]'
    tools = decoded(value, shape) or []
    tools = tools if isinstance(tools, list) else [tools]
    return [{"type": "function", "function": _function(decoded(tool, shape), shape)} for tool in tools]
