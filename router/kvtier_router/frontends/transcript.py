"""What the APIs share in making a template's messages of theirs, and in giving out ids and thoughts to take back."""

import base64
import contextlib
import re
import secrets
from dataclasses import dataclass, field

from kvtier.runtime.refusal import Refusal
from kvtier_router.answers.delta import CallStart
from kvtier_router.images.inline import RequestImages, ends_with_marker
from kvtier_router.request import ChatPosition, InMessage, Json, Retention
from kvtier_router.text.dialect import THOUGHT
from kvtier_router.text.json_input import parse_object, shallow

# Claude Code starts its system prompt with this line, which changes from one request to the next.
_ATTRIBUTION = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")
_MODELS_ID = re.compile(r"[A-Za-z0-9]{9}")
_WRAPPED = "kvtier1."


@dataclass(slots=True)
class _Turn:
    fields: Json
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    chars: int = 0


class Transcript:
    """Builds messages part by part. Parts go to the last message."""

    def __init__(self) -> None:
        self.breakpoints: list[Retention] = []
        self.images = RequestImages()
        self._turns: list[_Turn] = []
        self._separator = ""

    @property
    def role(self) -> str:
        return self._turns[-1].fields["role"] if self._turns else ""

    def begin(self, role: str, **fields: str) -> None:
        self._turns.append(_Turn({"role": role, **fields}))

    def resume(self, role: str, *, paragraph: bool = False) -> None:
        """Go on with the last message if it has this role."""
        if role != self.role:
            self.begin(role)
        elif paragraph:
            self._separator = "\n\n"

    def add_text(self, text: str) -> None:
        """A line break keeps two parts apart, unless white space already does."""
        turn = self._turns[-1]
        if turn.fields["role"] == "system":
            text = without_attribution(text)
        if not text:
            return
        if turn.texts:
            touches = not (text[0].isspace() or turn.texts[-1][-1].isspace() or ends_with_marker(turn.texts[-1]))
            text = (self._separator or "\n" * touches) + text
        turn.texts.append(text)
        turn.chars += len(text)
        self._separator = ""

    def add_image(self, marker: str) -> None:
        """`images` gives the marker."""
        turn = self._turns[-1]
        turn.texts.append(marker)
        turn.chars += len(marker)
        self._separator = ""

    def add_thought(self, text: str) -> None:
        if text:
            self._turns[-1].thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: Json) -> None:
        function = {"name": name, "arguments": shallow(arguments, "the arguments of a call")}
        call = {"id": call_id, "type": "function", "function": function}
        self._turns[-1].fields.setdefault("tool_calls", []).append(call)

    def retain_text(self, ttl_s: float) -> None:
        self.retain(ttl_s, InMessage(len(self._turns) - 1, self._turns[-1].chars))

    def retain(self, ttl_s: float, position: ChatPosition | None = None) -> None:
        """Up to a position, or else to the end of the last message."""
        self.breakpoints.append(Retention(ttl_s, position or InMessage(len(self._turns) - 1)))

    def messages(self) -> list[Json]:
        messages = [
            turn.fields
            | {"content": "".join(turn.texts)}
            | ({THOUGHT: "\n\n".join(turn.thoughts)} if turn.thoughts else {})
            for turn in self._turns
        ]
        self.images.check(messages)
        return messages


def without_attribution(system_text: str) -> str:
    return system_text[found.end() :] if (found := _ATTRIBUTION.match(system_text)) else system_text


def arguments_of(text: str) -> Json:
    """A streamed call that broke off has arguments that are not JSON, and clients send those back too."""
    try:
        return parse_object(text.encode() or b"{}")
    except Refusal:
        return {"input": text}


def new_call_id(prefix: str, start: CallStart) -> str:
    """It ends with the model's own id, if that is one that a template would want back."""
    return f"{prefix}_{secrets.token_hex(12)}" + (
        f"_{start.models_id}" if _MODELS_ID.fullmatch(start.models_id) else ""
    )


def wrap_thought(text: str) -> str:
    """For a field that a client passes back without reading it. It is encoded, not encrypted."""
    return _WRAPPED + base64.urlsafe_b64encode(text.encode()).decode()


def unwrap_thought(wrapped: str | None) -> str:
    """Empty for what another provider made."""
    if wrapped and wrapped.startswith(_WRAPPED):
        with contextlib.suppress(ValueError):
            return base64.urlsafe_b64decode(wrapped.removeprefix(_WRAPPED)).decode()
    return ""
