"""What the noisy tenant sends. It runs in a process of its own, so that it does not disturb the clock of the other.

python -m kvtier_tools.bench.neighbours.cases CASE TARGET     prints a line when the noise starts, then its outcomes
"""

import asyncio
import functools
import gzip
import itertools
import json
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from kvtier.runtime.children import obey_parent
from kvtier.runtime.resources import raise_file_limit
from kvtier_tools.bench.neighbours.caller import Caller, Target

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_LETTER_A = 64  # in the random models' vocabulary
_serial = itertools.count()


@dataclass(frozen=True)
class Case:
    noise: Callable[[Caller], Awaitable[None]]
    is_refused: bool = True  # if not, its requests are proper ones, and may all be answered
    settings: dict[str, Any] = field(default_factory=dict)  # of the cluster, where the case is about them
    rules: dict[str, Any] = field(default_factory=dict)  # of the noisy tenant
    later_rules: dict[str, Any] = field(default_factory=dict)  # from the start of the noise
    more_tenants: int = 0


def key_of(tenant_number: int) -> str:
    return f"key-of-tenant-{tenant_number}"


def chat(text: str, schema: dict[str, Any] | None = None) -> dict[str, Any]:
    body: dict[str, Any] = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return body


def _stream(prompt_tokens: int, max_tokens: int) -> dict[str, Any]:
    prompt = random.Random(next(_serial)).choices(range(256), k=prompt_tokens)
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}


async def _slow_schema(caller: Caller) -> None:
    def product() -> dict[str, Any]:  # new each time, so that no verdict is remembered
        return {"type": "integer", "minimum": next(_serial), "allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]}

    await caller.keep_sending(
        [
            lambda: caller.post(CHAT, chat("A number", {"type": "integer", "multipleOf": 100000007})),
            lambda: caller.post(CHAT, chat("A number", product())),
        ]
    )


async def _grpc_items(caller: Caller) -> None:
    """In protobuf's wire format, since building 16 million messages would take gigabytes here too."""
    retention = b"\x12\x01a" + b"\x7a\x00" * 4_000_000
    messages = b"\x1a\x80\x90\xa1\x0f" + b"\x0a\x00" * 16_000_000  # a chat of 32,000,000 bytes
    await caller.keep_sending([functools.partial(caller.generate, each) for each in (retention, messages)])


async def _gzip_bodies(caller: Caller) -> None:
    plain = [b'{"prompt":"' + b"a" * 32_000_000 + b'"}', b'{"prompt":[' + b"0," * 16_000_000 + b"0]}"]
    calls = [functools.partial(caller.post, TEXT, gzip.compress(body), gzipped=True) for body in plain]
    await caller.keep_sending(calls * 100, patient=False)


async def _grpc_no_key(caller: Caller) -> None:
    message = b"\x12\x80\x87\xa7\x0e" + b"a" * 30_000_000  # a prompt
    await caller.keep_sending([functools.partial(caller.generate, message, with_key=False)] * 24)


async def _silent_connections(caller: Caller) -> None:
    await caller.keep_sending([caller.stay_silent] * 1100)


async def _digits(caller: Caller) -> None:
    """The routes that count tokens take longer prompts than the context does."""
    body = json.dumps({"prompt": "1234567890" * 480_000}).encode()
    await caller.keep_sending([functools.partial(caller.post, path, body) for path in (TEXT, TEXT, "/tokenize")])


async def _huge_chats(caller: Caller) -> None:
    bodies = [chat("word " * 6_000_000), {"messages": [{"role": "user", "content": "a"}] * 60_000}]
    await caller.keep_sending([functools.partial(caller.post, CHAT, json.dumps(body).encode()) for body in bodies])


async def _large_schemas(caller: Caller) -> None:
    def body() -> bytes:
        number = next(_serial)
        properties = {f"p{number}_{index}": {"type": "string"} for index in range(2000)}
        return json.dumps(chat("Fill it in", {"type": "object", "properties": properties})).encode()

    await caller.keep_sending([lambda: caller.post_and_hang_up(CHAT, body(), after_s=0.2)] * 10)


async def _streams(count: int, caller: Caller) -> None:
    await caller.keep_sending([lambda: caller.post(TEXT, _stream(32, 2000))] * count, patient=False)


async def _prompt_that_waits(caller: Caller) -> None:
    await caller.keep_sending([lambda: caller.post(TEXT, _stream(4200, 3000))] * 2, patient=False)


async def _stop_strings(caller: Caller) -> None:
    """The model writes only `a`, so every stop string nearly matches at every token."""
    stops = ["a" * (1022 - number) + "b" + "a" * (number + 1) for number in range(64)]
    nearly = {"stop": stops, "logit_bias": {_LETTER_A: 100}}
    await caller.keep_sending([lambda: caller.post(TEXT, _stream(32, 1500) | nearly)] * 16, patient=False)


async def _many_tenants(caller: Caller) -> None:
    async def next_tenants() -> None:
        for _ in range(50):
            await caller.post(TEXT, _stream(96, 1), key=key_of(next(turns) % 1000))

    turns = itertools.count()
    await asyncio.gather(*(next_tenants() for _ in range(20)))  # each gets blocks in the pool
    await caller.keep_sending([next_tenants] * 4, patient=False)


async def _lower_age(caller: Caller) -> None:
    for _ in range(100):
        await caller.post(TEXT, _stream(500, 1))
    await caller.keep_sending([lambda: caller.post(TEXT, _stream(8, 1))])


async def _one_at_a_time(caller: Caller) -> None:
    await caller.keep_sending([lambda: caller.post(CHAT, chat("Hello"))])


_SMALL_POOLS = {"device_cache": "8192tokens", "host_cache": "65536tokens"}
CASES = {
    "slow-schema": Case(_slow_schema),
    "grpc-items": Case(_grpc_items),
    "gzip-bodies": Case(_gzip_bodies),
    "silent-connections": Case(_silent_connections, is_refused=False),
    "digits": Case(_digits),
    "huge-chats": Case(_huge_chats),
    "large-schemas": Case(_large_schemas, rules={"requests_per_minute": 5}),
    "long-streams": Case(functools.partial(_streams, 200), is_refused=False),
    "full-queue": Case(functools.partial(_streams, 1200)),
    "stop-strings": Case(_stop_strings, is_refused=False),
    "tiny-rate": Case(_one_at_a_time, rules={"requests_per_minute": 1e-320}),
    "prompt-that-waits": Case(_prompt_that_waits, False, _SMALL_POOLS, {"max_concurrent": 2}),
    "many-tenants": Case(_many_tenants, False, _SMALL_POOLS, more_tenants=10_000),
    "grpc-no-key": Case(_grpc_no_key, settings={"max_requests": 1}),
    "lower-age": Case(_lower_age, False, {"block_size": 1}, later_rules={"max_age_s": 1}),
}


async def _main(case: Case, target: Target) -> None:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        caller = Caller(target, session, lambda: print(flush=True))
        await case.noise(caller)
    print(json.dumps(dict(caller.told.most_common())), flush=True)


if __name__ == "__main__":
    obey_parent()
    raise_file_limit()
    asyncio.run(_main(CASES[sys.argv[1]], msgspec.json.decode(sys.argv[2], type=Target)))
