"""Describes where a chat differs from earlier ones: in which message or tool, and whether it is only a new turn."""

import re
from collections.abc import Callable

from kvtier.core.errors import one_line
from kvtier_router.request import AfterTool, Chat, ChatPosition, InMessage
from kvtier_router.text.chat_places import ChatOverlap

_ROLES = ("system", "developer", "user", "assistant", "tool")  # any other is the caller's text
_MAX_NAME_CHARS = 64
_SHARED_TOKENS = 32  # a last message that matches for longer than this is an edited message, not a new one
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
    """Drops the tool's name from a result of `name_of`, since that name is prompt text."""
    return _TOOL_NAME.sub(r"\1", name)


def head(chat: Chat) -> list[ChatPosition]:
    """The system message and the last tool: conversations usually share these, and differ after them."""
    system: list[ChatPosition] = [InMessage(0)] if chat.messages[0].get("role") in ("system", "developer") else []
    return system + ([AfterTool(len(chat.tools) - 1)] if chat.tools else [])


def landmarks(chat: Chat) -> list[ChatPosition]:
    """The parts worth remembering, because the conversation's next prompt may have them just before its new turn."""
    return [*head(chat), InMessage(max(_latest_turn(chat) - 1, 0)), InMessage(len(chat.messages) - 1)]


def only_new_turn(chat: Chat, overlap: ChatOverlap, seen: Callable[[ChatPosition], bool]) -> bool:
    """Whether the difference must lie in the latest answer or just after it, as it does when a conversation goes on."""
    latest = _latest_turn(chat)
    earlier = [position for position in overlap.positions if isinstance(position, AfterTool) or position.index < latest]
    if earlier:
        return earlier != overlap.positions and all(map(seen, earlier))
    return overlap.positions != [InMessage(len(chat.messages) - 1)] or overlap.tokens_before < _SHARED_TOKENS


def _latest_turn(chat: Chat) -> int:
    """The last answer, or else the last message."""
    backwards = reversed(range(len(chat.messages)))
    return next((i for i in backwards if chat.messages[i].get("role") == "assistant"), len(chat.messages) - 1)
