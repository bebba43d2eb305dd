"""Where a place in a chat lies in its text, for any template: render it with a mark there, and find the difference."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.request import AfterTool, Chat, InMessage, Place

_MARKS = "\U0010fffc\U0010fffd"  # private use
_MAX_OVERLAP = 8


@dataclass(frozen=True, slots=True)
class ChatOverlap:
    """The messages and tools that have some tokens, in the order of the text. The template's own count to the next."""

    places: list[Place]
    tokens_before: int  # of the first of them


def find_overlap(chat: Chat, tokens: range, end_of: Callable[[Place], int]) -> Generator[None, None, ChatOverlap]:
    """`end_of` gives the tokens up to a place. Each call costs a render, so it yields in between."""
    ends: dict[Place, int] = {}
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
    places = []
    for place, end in sorted(ends.items(), key=lambda item: (item[1], item[0].index)):
        if end > reached and reached < tokens.stop:
            places.append(place)
            reached = end
    return ChatOverlap(places[:_MAX_OVERLAP], tokens.start - start)


def chars_before(place: Place, chat: Chat, text: str, render: Callable[[Chat], str]) -> int:
    """`text` is the rendered chat. A place that the template leaves out counts as an earlier one, or as the start."""
    kind, count = ("tool", len(chat.tools)) if isinstance(place, AfterTool) else ("message", len(chat.messages))
    if not 0 <= place.index < count:
        raise invalid(f"a cache breakpoint is at {kind} {place.index}, but the chat has {count}")
    for variant in _marked_tools(chat, place) if isinstance(place, AfterTool) else _marked_messages(chat, place):
        try:
            marked = render(variant)
        except Refusal:
            continue
        if marked != text:
            return _shared_chars(text, marked)
    return 0


def _marked_tools(chat: Chat, place: AfterTool) -> Iterator[Chat]:
    """Most templates print a tool as JSON. The others print at least its description or its name."""
    tool = chat.tools[place.index]
    for path in (["function"], [], ["function", "description"], ["function", "name"]):
        if (marked := _mark_end(tool, path)) is not None:
            yield replace(chat, tools=_with(chat.tools, place.index, marked))


def _marked_messages(chat: Chat, place: InMessage) -> Iterator[Chat]:
    message = chat.messages[place.index]
    if place.chars is None and (calls := message.get("tool_calls")):
        for path in (["function", "arguments"], ["function", "name"]):
            if (call := _mark_end(calls[-1], path)) is not None:
                marked = message | {"tool_calls": [*calls[:-1], call]}
                yield replace(chat, messages=_with(chat.messages, place.index, marked))
    yield _mark_content(chat, place.index, place.chars)
    if place.index:
        yield _mark_content(chat, place.index - 1, None)


def _mark_content(chat: Chat, index: int, chars: int | None) -> Chat:
    message = chat.messages[index]
    content = message.get("content") or ""
    at = len(content) if chars is None else max(chars, 0)
    mark = _MARKS[content.startswith(_MARKS[0], at)]
    marked = message | {"content": content[:at] + mark + content[at:]}
    return replace(chat, messages=_with(chat.messages, index, marked))


def _mark_end(value: Any, path: list[str]) -> Any:
    """A copy with a mark at the end of the string or the object at `path`, or None if there is none."""
    if path:
        inner = _mark_end(value.get(path[0]), path[1:]) if isinstance(value, dict) else None
        return None if inner is None else value | {path[0]: inner}
    if isinstance(value, dict):
        return value | {_MARKS[0]: ""}
    return value + _MARKS[0] if isinstance(value, str) else None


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
