"""The requests of a log, as the router's own frontends read them."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

import msgspec

from kvtier.core.keys import unpack_tokens
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import length_problem
from kvtier.runtime.refusal import Refusal
from kvtier_router.frontends.readers import READERS, route_of
from kvtier_router.images.inline import MARKER
from kvtier_router.request import Chat, Json, Request
from kvtier_router.text.json_input import parse_object
from kvtier_tools.lint.log import hosted
from kvtier_tools.lint.log.bodies import is_anthropic, unwrapped
from kvtier_tools.lint.log.records import Record, Skipped, read_records

_SMALL_BYTES = 500_000
_NO_MESSAGES = "the chat has 0 messages; it must have at least 1"


@dataclass(frozen=True, slots=True, repr=False)
class Prompt:
    line: int
    number: int  # among the usable ones, from 1
    cache: tuple[str, str]  # the model and the salt: only prompts with the same ones share blocks
    request: Request
    size_bytes: int
    refusal: str  # why the router would refuse the body, whatever its model
    adapted: bool  # the router could not read the body as it was
    had_images: bool = False

    @property
    def content(self) -> str | Chat | bytes:
        return self.request.prompt

    @property
    def mode(self) -> CacheMode:
        return self.request.cache_mode


@dataclass(frozen=True, slots=True)
class Unusable(Skipped):
    """A request that the router would refuse, and that has no prompt to count."""


def read_prompts(file: IO[bytes]) -> Iterator[Prompt | Skipped]:
    number = 1
    for record in read_records(file):
        if isinstance(record, Skipped):
            yield record
            continue
        try:
            for item in _prompts(record, number):
                number += isinstance(item, Prompt)
                yield item
        except UnicodeError:
            yield Unusable(record.line, "it is not valid Unicode: it has a lone surrogate, or the log is not in UTF-8")
        except RecursionError:
            yield Unusable(record.line, "it is nested too deeply")
        except ValueError as error:
            yield Skipped(record.line, str(error))
        except Refusal as refusal:
            yield Unusable(record.line, refusal.message)


def _prompts(record: Record, number: int) -> Iterator[Prompt | Unusable]:
    body, url = unwrapped(record.value)
    size_bytes = len(encoded := msgspec.json.encode(body))
    cache = (str(body.get("model") or ""), str(body.get("cache_salt") or ""))
    route, unreadable = _route(body, url), ""
    try:
        # A log's parser takes NaN, which is null here, and any number of brackets. The router's does not.
        if size_bytes > _SMALL_BYTES or b"null" in encoded:
            parse_object(json.dumps(body).encode())
        requests = READERS[route](body).requests
    except Refusal as refusal:
        unreadable = refusal.message
        requests, size_bytes = _adapted(route, body, refusal)
    had_images = any(request.images for request in requests)
    if had_images:
        requests = list(map(_images_as_text, requests))
        size_bytes = len(msgspec.json.encode(requests[0].prompt))
    for request in requests:
        content, problem = request.prompt, unreadable or request.problem() or ""
        if isinstance(content, Chat) and not content.messages:
            yield Unusable(record.line, problem or _NO_MESSAGES)
        elif not content:
            yield Unusable(record.line, problem or str(length_problem(0, 0)))
        else:
            sent = unpack_tokens(content) if isinstance(content, bytes) else content
            own_bytes = size_bytes if len(requests) == 1 else len(msgspec.json.encode(sent))
            yield Prompt(record.line, number, cache, request, own_bytes, problem, bool(unreadable), had_images)
            number += 1


def _images_as_text(request: Request) -> Request:
    """Each is a word that differs when the file does."""
    chat = request.prompt
    assert isinstance(chat, Chat)
    messages = [
        each | {"content": MARKER.sub(lambda marker: f"<image {marker[0][1:13]}>", each["content"])}
        for each in chat.messages
    ]
    return replace(request, prompt=replace(chat, messages=messages, has_images=False), images={})


def _route(body: Json, url: str) -> str:
    """A gateway's URL may have any beginning."""
    url = url.rstrip("/")
    if url.endswith(("/count_tokens", "/input_tokens", "/tokenize")):
        raise ValueError("it only counts tokens, which uses no KV cache")
    route = route_of(body)
    if url.endswith("/embeddings") or (route == "/v1/responses" and "embed" in str(body.get("model"))):
        raise ValueError("it asks for embeddings, which use no KV cache")
    if named := [each for each in READERS if url.endswith(each.removeprefix("/v1"))]:
        return max(named, key=len)
    return "/v1/messages" if route == "/v1/chat/completions" and is_anthropic(body) else route


def _adapted(route: str, body: Json, refusal: Refusal) -> tuple[list[Request], int]:
    """The requests and the bytes of the nearest body that the router reads. Raises `refusal` if there is none."""
    with contextlib.suppress(Refusal):
        for adapted in hosted.adaptations(route, body):
            with contextlib.suppress(Refusal):
                return READERS[route](adapted).requests, len(msgspec.json.encode(adapted))
    raise refusal
