"""Marking the parts of a chat that templates drop, to tell each from other text that spells it."""

import re
from typing import Any

from fp8lightning.app.data.messages import Chat, Message

MARK = re.compile(r"zqmark\d+x")


def with_marks(chat: Chat) -> tuple[Chat, dict[str, tuple[int, str]]]:
    """A marked copy, and for each mark the number of messages that must show it and what it is on."""
    marks: dict[str, tuple[int, str]] = {}
    everything = len(chat.messages)

    def marked(text: str, end: int, what: str) -> str:
        marks[mark := f"zqmark{len(marks)}x"] = end, f"{what} ({text!r:.40})"
        return text + mark

    def renamed(tool: dict[str, Any], end: int, what: str) -> dict[str, Any]:
        return tool | {"function": tool["function"] | {"name": marked(tool["function"]["name"], end, what)}}

    def copied(end: int, message: Message) -> Message:
        changes: Message = {}
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [renamed(call, end, "the tool call") for call in calls]
        if (reasoning := message.get("reasoning_content", "")).strip():
            changes["reasoning_content"] = changes["thinking"] = marked(reasoning, end, "the reasoning")
        # Most chats have a system message, so it is marked only where it could be mistaken.
        system = message["content"].strip() if message["role"] == "system" else ""
        if system and sum(system in other["content"] for other in chat.messages) > 1:
            changes["content"] = marked(system, everything, "the system message")
        return message | changes if changes else message

    messages = [copied(end, message) for end, message in enumerate(chat.messages, start=1)]
    tools = [renamed(tool, everything, "the tools") for tool in chat.variables.get("tools") or ()]
    return Chat(messages, chat.variables | {"tools": tools} if tools else chat.variables), marks
