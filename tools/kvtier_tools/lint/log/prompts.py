"""The requests of a log, as the router's own frontends read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import msgspec

from kvtier.core.modes import CacheMode
from kvtier.runtime.refusal import Refusal
from kvtier_router.frontends.anthropic.messages_request import MessageParameters
from kvtier_router.frontends.openai.chat_request import ChatParameters
from kvtier_router.request import Chat
from kvtier_tools.lint.log import hosted
from kvtier_tools.lint.log.bodies import is_anthropic, unwrapped
from kvtier_tools.lint.log.records import Record, Skipped, read_records


@dataclass(frozen=True, slots=True, repr=False)
class Prompt:
    line: int
    number: int  # among the usable ones, from 1
    cache: tuple[str, str]  # the model and the salt: only prompts with the same ones share blocks
    mode: CacheMode
    content: str | Chat | list[int]
    size_bytes: int
    adapted: bool  # the router would have refused the body as it was


def read_prompts(file: IO[bytes]) -> Iterator[Prompt | Skipped]:
    number = 1
    for record in read_records(file):
        if isinstance(record, Skipped):
            yield record
            continue
        try:
            yield _prompt(record, number)
            number += 1
        except UnicodeError:
            yield Skipped(record.line, "it is not valid Unicode; save the log as UTF-8")
        except RecursionError:
            yield Skipped(record.line, "it is nested too deeply")
        except (ValueError, Refusal, msgspec.ValidationError) as error:
            yield Skipped(record.line, str(error))


def _prompt(record: Record, number: int) -> Prompt:
    body, url = unwrapped(record.value)
    size_bytes = len(msgspec.json.encode(body))
    cache = (str(body.get("model") or ""), str(body.get("cache_salt") or ""))
    if "messages" not in body and "input" not in body:
        mode = CacheMode.parse(body.get("cache_mode") or "on")
        return Prompt(record.line, number, cache, mode, _completion(body["prompt"]), size_bytes, adapted=False)
    if "messages" not in body and (url.endswith("/embeddings") or "embed" in cache[0]):
        raise ValueError("it asks for embeddings, which use no KV cache")
    anthropic = "messages" in body and (url.endswith("/messages") or is_anthropic(body))
    reader = MessageParameters if anthropic else ChatParameters
    adapted = False
    try:
        given = reader.of(body)
        request = given.chat_request()
    except Refusal:
        adapted = True
        body = hosted.anthropic_body(body) if anthropic else hosted.openai_body(body)
        size_bytes = len(msgspec.json.encode(body))
        given = reader.of(body)
        request = given.chat_request()
    assert isinstance(request.prompt, Chat)
    if not request.prompt.messages:
        raise ValueError("it has no messages")
    return Prompt(record.line, number, cache, request.cache_mode, request.prompt, size_bytes, adapted)


def _completion(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if prompt and isinstance(prompt, str):
        return prompt
    if prompt and isinstance(prompt, list) and all(type(token) is int and 0 <= token < 2**32 for token in prompt):
        return prompt
    raise ValueError("its `prompt` is not one text or one list of token ids")
