"""What each HTTP API parses a body into: requests for the pipeline, and a formatter for the answer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from kvtier_router.answers.delta import Delta
from kvtier_router.request import Json, Request


class AnswerFormatter(Protocol):
    """Formats one answer: by one call of `whole`, or by a call of `events` for each delta until it `is_done`."""

    is_done: bool

    def whole(self, deltas: list[Delta]) -> Json: ...

    def events(self, delta: Delta) -> bytes:
        """Server-sent events; empty while all new text is held back."""

    def keep_alive(self, request_id: str) -> bytes:
        """What a stream can say when it has nothing to say."""

    def failure(self, request_id: str, error: Json) -> bytes:
        """For a stream whose status is already out."""


@dataclass(frozen=True, slots=True, repr=False)
class Exchange:
    requests: list[Request]  # one for each prompt
    answer: AnswerFormatter
    streamed: bool
    n: int = 1  # choices for each prompt
    is_large: bool = False  # formatting the answer could hold up the event loop
    echo_bytes: int = 0  # the memory that the prompts will take in the answer


Reader = Callable[[Json], Exchange]


def cache_report(message: Any) -> Json:
    """The `kvtier` object for a CacheReport, or a part of one: every field, with null for an absent one."""
    fields: Json = {}
    for name, nullable, convert in _layout(message.DESCRIPTOR):
        if nullable and not message.HasField(name):
            fields[name] = None
        else:
            fields[name] = convert(getattr(message, name)) if convert else getattr(message, name)
    return fields


@functools.cache
def _layout(descriptor: Any) -> list[tuple[str, bool, Callable[[Any], object] | None]]:
    """For each field: its name, whether it can be null, and what makes JSON of it."""
    return [
        (
            field.name,
            field.has_presence and field.name != "by_tier",
            cache_report if field.message_type else list if isinstance(field.default_value, list) else None,
        )
        for field in descriptor.fields
    ]
