"""Request bodies for `kvtier bench router`. No two are the same."""

import itertools
import json
import random
from collections.abc import Iterator
from typing import Literal

from kvtier_tools.scratch import logbook_entries

MODEL_NAME = "bench"
NEW_BYTES = 200
CONVERSATIONS = 4  # taken in turn, so that the first so many bodies of any case are wholly new
_MESSAGE_BYTES = 1000

# What is new in a body: its last message, the end of its only message, or everything.
NewPart = Literal["last message", "end of message", "all"]


def _logbook_text(size_bytes: int, seed: int) -> str:
    entries, parts, length = logbook_entries(seed), [f"Logbook {seed}.\n"], 0
    while length < size_bytes:
        parts.append(next(entries))
        length += len(parts[-1])
    return "".join(parts)[:size_bytes]


def question(seed: int) -> str:
    return _logbook_text(NEW_BYTES, seed)


def chat_bodies(new: NewPart, size_bytes: int) -> Iterator[bytes]:
    """Chats with `size_bytes` of content. The same arguments give the same bodies."""
    rng = random.Random(f"{new} {size_bytes}")
    histories = (_logbook_text(size_bytes - NEW_BYTES, rng.getrandbits(32)) for _ in itertools.count())
    for history in histories if new == "all" else itertools.cycle(itertools.islice(histories, CONVERSATIONS)):
        fresh = _logbook_text(NEW_BYTES, rng.getrandbits(32))
        contents = [history + fresh] if new == "end of message" else [*_turns(history), fresh]
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": role, "content": content} for content, role in zip(contents, roles, strict=False)]
        yield json.dumps({"model": MODEL_NAME, "messages": messages, "max_tokens": 1}).encode()


def _turns(history: str) -> list[str]:
    """An even number, so that the user speaks next."""
    count = 2 * max(1, round(len(history) / _MESSAGE_BYTES / 2))
    return [history[len(history) * index // count : len(history) * (index + 1) // count] for index in range(count)]
