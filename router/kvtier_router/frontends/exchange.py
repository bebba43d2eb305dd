"""What each HTTP API parses a body into: a request for the pipeline, and a formatter for its answer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Delta, Request
from kvtier_router.text.tokenizing import ModelTokenizer

Json = dict[str, Any]


class AnswerFormatter(Protocol):
    """Formats one answer: by one call of `whole`, or by a call of `events` for each delta."""

    def whole(self, deltas: list[Delta]) -> Json: ...

    def events(self, delta: Delta) -> bytes:
        """Server-sent events; empty while all new text is held back."""


@dataclass(frozen=True, slots=True, repr=False)
class Exchange:
    request: Request
    answer: AnswerFormatter
    streamed: bool
    schema: Json | None = None  # to be compiled into the request's grammar
    tokenizer: ModelTokenizer | None = None  # if the schema or the answer's format depends on it


Reader = Callable[[Json, Pipeline], Exchange]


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
