"""What the router would refuse or ignore in a log, and what lint counted in its place, each with its first lines."""

import re
from dataclasses import dataclass, field

from kvtier.core.errors import one_line
from kvtier_tools.lint.report import LISTED_LINES, Ignored, Refused, Substitute

MAX_LISTED = 20
_MAX_COUNTED = 4096
_MAX_TEXT_CHARS = 600
_NUMBER = re.compile(r"\b\d+\b")
# What was counted, and how to do without it.
_SUBSTITUTES = {
    "estimated_tokens": (
        "tokens are estimated from characters, and chats are counted as ChatML",
        "Give --model a folder with the tokenizer, or a Hub name that can be fetched.",
    ),
    "chatml": (
        "chats are counted as ChatML, because the model's chat template is missing or refuses them",
        "Change those chats, or give the --chat-template that the workers have.",
    ),
    "tools_as_json": (
        "tools are counted as JSON before the first message, because the chat template ignores them",
        "Give the --model that you serve, or a --chat-template that shows tools.",
    ),
    "adapted_body": (
        "bodies are read without what the router refuses, and an image or a file counts as a few tokens",
        "Change those requests, or take them out of the log.",
    ),
    "image_as_text": (
        "an image counts as a few tokens, because only a worker's processor knows how many it has",
        "Take the requests with images out of the log.",
    ),
}


@dataclass(slots=True)
class _Group:
    text: str
    requests: int = 0
    lines: list[int] = field(default_factory=list)


class _Tally:
    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}

    def add(self, key: str, text: str, line: int) -> None:
        if (group := self._groups.get(key := key[:_MAX_TEXT_CHARS])) is None:
            if len(self._groups) == _MAX_COUNTED:
                return
            group = self._groups[key] = _Group(one_line(text[:_MAX_TEXT_CHARS]))
        group.requests += 1
        if len(group.lines) < LISTED_LINES and line not in group.lines:
            group.lines.append(line)

    def __len__(self) -> int:
        return len(self._groups)

    def commonest(self) -> list[_Group]:
        return sorted(self._groups.values(), key=lambda group: -group.requests)[:MAX_LISTED]


class Verdicts:
    def __init__(self) -> None:
        self.refused_count = 0
        self._refused, self._ignored, self._substitutes = _Tally(), _Tally(), _Tally()

    def refuse(self, line: int, reason: str) -> None:
        """Reasons that differ only in a position or a count are one."""
        self.refused_count += 1
        self._refused.add(_NUMBER.sub("0", reason), reason, line)

    def ignore(self, line: int, name: str) -> None:
        self._ignored.add(name, name, line)

    def substitute(self, line: int, kind: str) -> None:
        self._substitutes.add(kind, kind, line)

    @property
    def has_unlisted_fields(self) -> bool:
        return len(self._ignored) > MAX_LISTED

    def refused(self) -> list[Refused]:
        return [Refused(each.text, each.requests, each.lines) for each in self._refused.commonest()]

    def ignored(self) -> list[Ignored]:
        return [Ignored(each.text, each.requests, each.lines) for each in self._ignored.commonest()]

    def substitutes(self) -> list[Substitute]:
        groups = self._substitutes.commonest()
        return [Substitute(each.text, *_SUBSTITUTES[each.text], each.requests, each.lines) for each in groups]
