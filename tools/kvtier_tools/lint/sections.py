"""A prompt as a row of texts that fixes can edit, and back."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from kvtier_router.request import Chat

TOOL_PARTS = ("tool", "tool_schema")
LEADING_PARTS = (*TOOL_PARTS, "system")  # the application writes these, whatever the conversation

Scope = tuple[str, int]


@dataclass(frozen=True, slots=True, repr=False)
class Section:
    part: str
    number: int  # among those of its part, from 1
    index: int  # of its tool or its message in the chat
    text: str
    tool: str | None = None
    cuts: tuple[tuple[str, list[str]], ...] = ()  # each mark in the text, and what was cut out where it stands

    @property
    def scope(self) -> Scope:
        """The sections that one fix covers. Turns move along as a chat grows, so all of a role are one."""
        return self.part, self.number if self.part == "system" else 0


def to_sections(content: str | Chat | bytes) -> list[Section]:
    if not isinstance(content, Chat):
        return [Section("prompt", 1, 0, content)] if isinstance(content, str) else []
    numbers: Counter[str] = Counter()
    sections = []
    for part, index, text, tool in _texts(content):
        numbers[part] += 1
        sections.append(Section(part, numbers[part], index, text, tool))
    return sections


def _texts(chat: Chat) -> Iterator[tuple[str, int, str, str | None]]:
    for index, tool in enumerate(chat.tools):
        function = tool["function"]
        yield "tool", index, function.get("description", ""), function["name"]
        yield "tool_schema", index, _spread(function.get("parameters")), function["name"]
    for index, message in enumerate(chat.messages):
        yield "tool_result" if message["role"] == "tool" else message["role"], index, message["content"], None
        for call in message.get("tool_calls", ()):
            yield "tool_call", index, _spread(call["function"]["arguments"]), call["function"]["name"]


def to_content(sections: list[Section], original: str | Chat | bytes) -> str | Chat | bytes:
    if not isinstance(original, Chat):
        return sections[0].text if sections else original
    functions: list[dict[str, Any]] = []
    messages: list[dict[str, Any]] = []
    for section in sections:
        if section.part == "tool":
            function = original.tools[section.index]["function"]
            functions.append(function | ({"description": section.text} if section.text else {}))
        elif section.part == "tool_schema":
            if "parameters" in functions[-1]:
                functions[-1]["parameters"] = _parsed(section.text)
        elif section.part == "tool_call":
            calls = messages[-1].setdefault("tool_calls", [])
            call = original.messages[section.index]["tool_calls"][len(calls)]
            calls.append(call | {"function": call["function"] | {"arguments": _parsed(section.text)}})
        else:
            messages.append(original.messages[section.index] | {"content": section.text})
            messages[-1].pop("tool_calls", None)
    return replace(original, messages=messages, tools=[{"type": "function", "function": each} for each in functions])


def _spread(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()


def _parsed(text: str) -> Any:
    """A cut can leave text that is no longer JSON. It has about as many tokens as a string."""
    try:
        return json.loads(text)
    except ValueError:
        return {"description": " ".join(text.split()).replace('"', "'")}
