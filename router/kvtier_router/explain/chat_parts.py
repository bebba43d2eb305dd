"""A difference in terms of a chat: the names of its parts, and whether it is only a new turn."""

import re
from collections.abc import Callable

from kvtier.core.errors import one_line
from kvtier_router.request import AfterTool, Chat, ChatPosition, InMessage
from kvtier_router.text.chat_places import ChatOverlap

_ROLES = ("system", "developer", "user", "assistant", "tool")  # any other is the caller's text
_MAX_NAME_CHARS = 64
_SHARED_TOKENS = 32  # of a last message, beyond which it is an earlier one that changed
_TOOL_NAME = re.compile(r"(?<=^tools\[)(\d+\]).*")


def name_of(chat: Chat, position: ChatPosition) -> str:
    if isinstance(position, InMessage):
        role = chat.messages[position.index].get("role")
        kind, name = "messages", role if role in _ROLES else ""
    else:
        tool = chat.tools[position.index]
        kind, name = "tools", (inner if isinstance(inner := tool.get("function"), dict) else tool).get("name")
    return f"{kind}[{position.index}]" + (f" ({one_line(str(name)[:_MAX_NAME_CHARS])})" if name else "")


def without_text(name: str) -> str:
    """A tool's name is part of the prompt."""
    return _TOOL_NAME.sub(r"\1", name)


def head(chat: Chat) -> list[ChatPosition]:
    """The parts that conversations usually share, and after which they differ."""
    system: list[ChatPosition] = [InMessage(0)] if chat.messages[0].get("role") in ("system", "developer") else []
    return system + ([AfterTool(len(chat.tools) - 1)] if chat.tools else [])


def landmarks(chat: Chat) -> list[ChatPosition]:
    """The parts that a later prompt may have just before its latest turn."""
    return [*head(chat), InMessage(max(_latest_turn(chat) - 1, 0)), InMessage(len(chat.messages) - 1)]


def only_new_turn(chat: Chat, overlap: ChatOverlap, seen: Callable[[ChatPosition], bool]) -> bool:
    """Whether a difference that has these parts must lie in the latest answer, or at the start of what follows it."""
    latest = _latest_turn(chat)
    earlier = [position for position in overlap.positions if isinstance(position, AfterTool) or position.index < latest]
    if earlier:
        return earlier != overlap.positions and all(map(seen, earlier))
    return overlap.positions != [InMessage(len(chat.messages) - 1)] or overlap.tokens_before < _SHARED_TOKENS


def _latest_turn(chat: Chat) -> int:
    """The last answer, or else the last message."""
    backwards = reversed(range(len(chat.messages)))
    return next((i for i in backwards if chat.messages[i].get("role") == "assistant"), len(chat.messages) - 1)
