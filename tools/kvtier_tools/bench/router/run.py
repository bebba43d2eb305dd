"""`kvtier bench router`: a router's CPU time for each request, and for each token of many streamed answers."""

import asyncio
import functools
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import uvloop

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.v1 import worker_pb2 as pb
from kvtier_tools.bench.endpoint import HTTP_ERRORS, http_session
from kvtier_tools.bench.options import OWN_NAME, RouterOptions
from kvtier_tools.bench.report import progress
from kvtier_tools.bench.router.chats import CONVERSATIONS, MODEL_NAME, NewPart, chat_bodies, question
from kvtier_tools.bench.router.contenders import Contender, before_mock_workers, before_real_worker
from kvtier_tools.bench.router.mock_workers import SETTLE_S
from kvtier_tools.probes.turns import take_turns
from kvtier_tools.scratch import load_tokenizer
from kvtier_workers.checkpoint import find_model

_T = TypeVar("_T")

_ROUTE = "/v1/chat/completions"
_SHORT_BYTES = 16_000
_TAIL_BYTES = 8192  # which hold the events that end an answer


@dataclass(frozen=True)
class _Case:
    size: str
    new: NewPart
    size_bytes: int
    requests: int  # in each round


def run_router_bench(options: RouterOptions) -> dict[str, Any]:
    tokenizer = load_tokenizer(model_folder := find_model(options.model))
    files, cases = _tokenizer_files(tokenizer, model_folder, options.model), _cases(options, tokenizer)
    with tempfile.TemporaryDirectory(prefix="kvtier-") as folder:
        with before_mock_workers(options, Path(folder), files) as routers:
            results = [_measure_chats(case, routers, options.rounds) for case in cases]
            progress(f"{options.streams} streams from mock workers")
            streams = {"mock_workers": _measure_streams(routers, options)}
        progress(f"{options.streams} streams from a real worker")
        with before_real_worker(options, Path(folder), tokenizer) as routers:
            streams["real_worker"] = _measure_streams(routers, options)
    return {"cases": results, "streams": streams}


def _tokenizer_files(tokenizer: Any, folder: Path, model: str) -> pb.GetTokenizerResponse:
    from kvtier_workers.engine.model.tokenizer import export_tokenizer

    exported = export_tokenizer(tokenizer, folder)
    if not exported.templates.chat:
        raise SetupError(f"--model {quoted(model)} has no chat template; choose a model for chat")
    tokenizer.chat_template = exported.templates.chat
    return pb.GetTokenizerResponse(
        tokenizer_json=exported.json,
        chat_template=exported.templates.chat,
        special_tokens=exported.special_tokens,
        response_template=exported.templates.response,
    )


def _bytes_for(tokenizer: Any, new: NewPart, tokens: int) -> int:
    """The size of the content of a chat that has about so many tokens, the template's included."""
    size_bytes = 4 * tokens
    for _ in range(2):
        messages = json.loads(next(chat_bodies(new, size_bytes)))["messages"]
        size_bytes = size_bytes * tokens // len(tokenizer.apply_chat_template(messages)["input_ids"])
    return size_bytes


def _cases(options: RouterOptions, tokenizer: Any) -> list[_Case]:
    """The dearer a request, the fewer of them."""

    def share(divisor: int) -> int:
        return max(1, options.requests // divisor)

    def long(new: NewPart, requests: int) -> _Case:
        return _Case("long", new, _bytes_for(tokenizer, new, options.long_tokens), requests)

    return [
        _Case("short", "last message", _SHORT_BYTES, share(1)),
        _Case("short", "end of message", _SHORT_BYTES, share(1)),
        long("last message", share(4)),
        long("end of message", share(4)),
        _Case("short", "all", _SHORT_BYTES, share(4)),
        long("all", share(50)),
    ]


def _round(
    name: str, router: Contender, send: Callable[[aiohttp.ClientSession], Awaitable[_T]]
) -> tuple[_T, dict[str, float], float]:
    """What `send` returns, the CPU seconds that it cost each part, and the seconds that it took."""

    async def run() -> _T:
        async with http_session(base_url=f"http://{router.address}") as http:
            return await send(http)

    before_s, started_at = router.cpu_s(), time.monotonic()
    try:
        result = uvloop.run(run())
    except (*HTTP_ERRORS, SetupError) as error:
        raise SetupError(f"{name} did not answer a chat: {one_line(error)}") from None
    took_s = time.monotonic() - started_at
    time.sleep(SETTLE_S)
    return result, {part: used_s - before_s[part] for part, used_s in router.cpu_s().items()}, took_s


def _measure_chats(case: _Case, routers: dict[str, Contender], rounds: int) -> dict[str, Any]:
    """Every router gets the same bodies. Round 0 warms up."""
    progress(f"{case.size} chat, new: {case.new}")
    bodies = chat_bodies(case.new, case.size_bytes)
    usages: list[dict[str, Any]] = []

    @functools.lru_cache(1)
    def batch(number: int) -> list[bytes]:
        return list(itertools.islice(bodies, case.requests + (0 if number else CONVERSATIONS)))

    def cpu_ms_each(name: str, number: int) -> float:
        answers, cpu_s, _ = _round(name, routers[name], functools.partial(_post_each, batch(number)))
        if number and name == OWN_NAME:
            usages.extend(answer["usage"] for answer in answers)
        return cpu_s["router"] * 1000 / len(answers)

    body_bytes = len(batch(0)[0])
    samples = {name: values[1:] for name, values in take_turns(routers, range(1 + rounds), cpu_ms_each).items()}
    cpu_ms = {name: statistics.fmean(values) for name, values in samples.items()}
    return {
        "size": case.size,
        "new": case.new,
        "requests": len(usages),
        "body_bytes": body_bytes,
        "prompt_tokens": round(statistics.fmean(usage["prompt_tokens"] for usage in usages)),
        "cached_tokens": round(statistics.fmean(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)),
        "cpu_ms": {name: round(value, 3) for name, value in cpu_ms.items()},
        "cpu_ms_by_round": {name: [round(value, 3) for value in values] for name, values in samples.items()},
        "over_smg": round(cpu_ms[OWN_NAME] / cpu_ms["smg"], 2) if cpu_ms.get("smg") else None,
    }


async def _post_each(bodies: list[bytes], http: aiohttp.ClientSession) -> list[Any]:
    """One chat after the other, on one connection."""
    answers = []
    for body in bodies:
        async with http.post(_ROUTE, data=body) as response:
            if not response.ok:
                raise SetupError(f"status {response.status}, {(await response.text(errors='replace'))[:300]}")
            answers.append(json.loads(await response.read()))
    return answers


def _measure_streams(routers: dict[str, Contender], options: RouterOptions) -> dict[str, dict[str, Any]]:
    """Every router gets the same chats. Round 0 warms up."""
    tokens = options.streams * options.stream_tokens

    def measure(name: str, number: int) -> tuple[list[int], dict[str, float], float]:
        seeds, each = range(number * options.streams, (number + 1) * options.streams), options.stream_tokens
        return _round(name, routers[name], lambda http: asyncio.gather(*(_stream(http, seed, each) for seed in seeds)))

    results = {}
    for name, (_, *rounds) in take_turns(routers, range(1 + options.rounds), measure).items():
        cpu_us = [{part: used_s * 1e6 / tokens for part, used_s in cpu_s.items()} for _, cpu_s, _ in rounds]
        totals = [sum(parts.values()) for parts in cpu_us]
        results[name] = {
            "cpu_us": round(statistics.fmean(totals), 1),
            "cpu_us_by_part": {part: round(statistics.fmean(parts[part] for parts in cpu_us), 1) for part in cpu_us[0]},
            "cpu_us_by_round": [round(total, 1) for total in totals],
            "tokens_per_s": round(statistics.fmean(tokens / took_s for _, _, took_s in rounds)),
            "tokens_per_chunk": round(statistics.fmean(tokens / sum(chunks) for chunks, _, _ in rounds), 2),
        }
    return results


async def _stream(http: aiohttp.ClientSession, seed: int, tokens: int) -> int:
    """The HTTP chunks that an answer came in. Only its end is parsed, so that the client takes little of the CPU."""
    body = {"model": MODEL_NAME, "messages": [{"role": "user", "content": question(seed)}], "max_tokens": tokens}
    body |= {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    chunks, tail = 0, b""
    async with http.post(_ROUTE, json=body) as response:
        async for data, ends_chunk in response.content.iter_chunks():
            chunks += ends_chunk
            tail = tail[-_TAIL_BYTES:] + data
    match tail.split(b"\n\n"):
        case [*_, last, b"data: [DONE]", b""]:
            if (json.loads(last.removeprefix(b"data: ")).get("usage") or {}).get("completion_tokens") == tokens:
                return chunks
    raise SetupError(f"its stream of {tokens} tokens ended in {tail[-300:].decode(errors='replace')}")
