"""Finds a chat position in the rendered text, for any template: render again with a marker there, and compare."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.request import AfterTool, Chat, ChatPosition, InMessage
from kvtier_router.text.marks import marked_offset, unmarked

_MARKERS = "\U0010fffc\U0010fffd"  # private use
_MAX_OVERLAP = 8


@dataclass(frozen=True, slots=True)
class ChatOverlap:
    """The messages and tools that overlap a range of tokens, in order. Template text belongs to the part after it."""

    positions: list[ChatPosition]
    tokens_before: int  # of the first of them


def find_overlap(
    chat: Chat, tokens: range, end_of: Callable[[ChatPosition], int]
) -> Generator[None, None, ChatOverlap]:
    """`end_of` gives the tokens up to a position. Each call costs a render, so it yields in between."""
    ends: dict[ChatPosition, int] = {}
    # Templates put the tools, and some the first message, in different places among the other messages.
    for kind, low, count in ((InMessage, 0, 1), (InMessage, 1, len(chat.messages)), (AfterTool, 0, len(chat.tools))):
        high, middle = count, low  # most differences are early
        while low < high:
            yield
            ends[kind(middle)] = end = end_of(kind(middle))
            low, high = (middle + 1, high) if end <= tokens.start else (low, middle)
            middle = (low + high) // 2
        for index in range(low + 1, min(low + _MAX_OVERLAP, count)):
            if ends[kind(index - 1)] >= tokens.stop:
                break
            yield
            ends[kind(index)] = end_of(kind(index))
    start = reached = max([0, *(end for end in ends.values() if end <= tokens.start)])
    positions = []
    for position, end in sorted(ends.items(), key=lambda item: (item[1], item[0].index)):
        if end > reached and reached < tokens.stop:
            positions.append(position)
            reached = end
    return ChatOverlap(positions[:_MAX_OVERLAP], tokens.start - start)


def chars_before(position: ChatPosition, chat: Chat, text: str, render: Callable[[Chat], str]) -> int:
    """`text` is the rendered chat. A position that the template leaves out counts as an earlier one, or as 0."""
    kind, count = ("tool", len(chat.tools)) if isinstance(position, AfterTool) else ("message", len(chat.messages))
    if not 0 <= position.index < count:
        raise invalid(f"a cache breakpoint is at {kind} {position.index}, but the chat has {count}")
    bare = unmarked(text)  # a marker inside a token's spelling changes the marks around it
    if isinstance(position, AfterTool):
        chars = _first_difference(bare, _marked_tools(chat, position), render)
    else:
        chars = _first_difference(bare, _marked_messages(chat, position), render)
        # A template may leave out an empty content, or show the thought only beside one.
        chars = max(chars, _first_difference(bare, _marked_thought(chat, position), render))
    return chars if len(bare) == len(text) else marked_offset(text, chars)


def _first_difference(text: str, variants: Iterator[Chat], render: Callable[[Chat], str]) -> int:
    for variant in variants:
        try:
            marked = unmarked(render(variant))
        except Refusal:
            continue
        if marked != text:
            return _shared_chars(text, marked)
    return 0


def _marked_tools(chat: Chat, position: AfterTool) -> Iterator[Chat]:
    """Most templates print a tool as JSON. The others print at least its description or its name."""
    tool = chat.tools[position.index]
    for path in (["function"], [], ["function", "description"], ["function", "name"]):
        if (marked := _mark_end(tool, path)) is not None:
            yield replace(chat, tools=_with(chat.tools, position.index, marked))


def _marked_messages(chat: Chat, position: InMessage) -> Iterator[Chat]:
    message = chat.messages[position.index]
    if position.chars is None and (calls := message.get("tool_calls")):
        for path in (["function", "arguments"], ["function", "name"]):
            if (call := _mark_end(calls[-1], path)) is not None:
                marked = message | {"tool_calls": [*calls[:-1], call]}
                yield replace(chat, messages=_with(chat.messages, position.index, marked))
    yield _mark_content(chat, position.index, position.chars)
    if position.index:
        yield _mark_content(chat, position.index - 1, None)


def _marked_thought(chat: Chat, position: InMessage) -> Iterator[Chat]:
    message = chat.messages[position.index]
    if position.chars is None and message.get("reasoning_content") and not message.get("content"):
        yield replace(chat, messages=_with(chat.messages, position.index, _mark_end(message, ["reasoning_content"])))


def _mark_content(chat: Chat, index: int, chars: int | None) -> Chat:
    message = chat.messages[index]
    content = message.get("content") or ""
    at = len(content) if chars is None else max(chars, 0)
    marker = _MARKERS[content.startswith(_MARKERS[0], at)]
    marked = message | {"content": content[:at] + marker + content[at:]}
    return replace(chat, messages=_with(chat.messages, index, marked))


def _mark_end(value: Any, path: list[str]) -> Any:
    """A copy with a marker at the end of the string or the object at `path`, or None if there is none."""
    if path:
        inner = _mark_end(value.get(path[0]), path[1:]) if isinstance(value, dict) else None
        return None if inner is None else value | {path[0]: inner}
    if isinstance(value, dict):
        return value | {_MARKERS[0]: ""}
    return value + _MARKERS[0] if isinstance(value, str) else None


def _with(items: list[dict[str, Any]], index: int, item: dict[str, Any]) -> list[dict[str, Any]]:
    return [*items[:index], item, *items[index + 1 :]]


def _shared_chars(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
