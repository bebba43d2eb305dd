"""The streaming cases of `kvtier bench router`: CPU time for each token of many answers that are streamed at once."""

import asyncio
import contextlib
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from kvtier.core.errors import SetupError, one_line
from kvtier_tools.bench.cpu_time import cpu_s
from kvtier_tools.bench.router.chats import MODEL_NAME, question
from kvtier_tools.bench.router.contenders import Contender
from kvtier_tools.bench.router.mock_workers import SETTLE_S
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.scratch import settings_in, show_problems

_PROMPT_TOKENS = 512  # at most, with any tokenizer and template
_SILENCE_S = 120.0
_TAIL_BYTES = 8192  # which hold the events that end an answer


@dataclass(frozen=True)
class StreamLoad:
    streams: int
    tokens: int  # of each answer


@dataclass(frozen=True)
class Streamer:
    """A router, and the processes that are measured with it."""

    name: str
    port: int
    cpu_s: dict[str, Callable[[], float]]  # by part

    @classmethod
    def alone(cls, router: Contender) -> "Streamer":
        return cls(router.name, router.port, {"router": router.cpu_s})


def save_tiny_model(folder: Path, tokenizer: Any, load: StreamLoad) -> Path:
    """Random weights with a real vocabulary, so that steps are short and the text is of real words."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=_PROMPT_TOKENS + load.tokens,
    )
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def real_worker(name: str, folder: Path, model: Path, load: StreamLoad) -> Iterator[Streamer]:
    """A router and a worker with all its tiers. Of the worker only the service is measured, not the engine or disk."""
    pool_tokens = load.streams * (_PROMPT_TOKENS + load.tokens)
    sizes = {"device_cache": 1, "host_cache": 2, "disk_cache": 4}
    settings = settings_in(
        folder,
        **{tier: f"{pools * pool_tokens}tokens" for tier, pools in sizes.items()},
        model=str(model),
        served_model_name=MODEL_NAME,
        workers=1,
        device="cpu",
        threads=1,
        max_running=max(load.streams, 64),
    )
    with LocalCluster(settings, show_problems) as cluster:
        assert cluster.router
        router = Contender(name, cluster.router.pid, int(cluster.http_address.rpartition(":")[2]))
        service = psutil.Process(cluster.workers[0].pid)
        yield Streamer(name, router.port, {"router": router.cpu_s, "service": lambda: cpu_s(service)})


def measure_streams(streamers: Sequence[Streamer], load: StreamLoad, rounds: int) -> dict[str, dict[str, Any]]:
    """By name. All get the same chats, and take turns within a round and at going first. Round 0 warms up."""
    samples: dict[str, list[dict[str, float]]] = {streamer.name: [] for streamer in streamers}
    for number in range(rounds + 1):
        for streamer in streamers[:: -1 if number % 2 else 1]:
            samples[streamer.name].append(_round(streamer, load, number))
    return {streamer.name: _summary(streamer, samples[streamer.name][1:]) for streamer in streamers}


def _summary(streamer: Streamer, rounds: list[dict[str, float]]) -> dict[str, Any]:
    means = {name: statistics.fmean(sample[name] for sample in rounds) for name in rounds[0]}
    totals = [sum(sample[part] for part in streamer.cpu_s) for sample in rounds]
    return {
        "cpu_us": round(statistics.fmean(totals), 1),
        "cpu_us_by_part": {part: round(means[part], 1) for part in streamer.cpu_s},
        "cpu_us_by_round": [round(total, 1) for total in totals],
        "tokens_per_s": round(means["tokens_per_s"]),
        "tokens_per_chunk": round(means["tokens_per_chunk"], 2),
    }


def _round(streamer: Streamer, load: StreamLoad, number: int) -> dict[str, float]:
    before_s = {part: clock() for part, clock in streamer.cpu_s.items()}
    started_at = time.monotonic()
    chunks = uvloop.run(stream_all(streamer, load, number))
    took_s, tokens = time.monotonic() - started_at, load.streams * load.tokens
    time.sleep(SETTLE_S)
    cpu_us = {part: (clock() - before_s[part]) * 1e6 / tokens for part, clock in streamer.cpu_s.items()}
    return cpu_us | {"tokens_per_s": tokens / took_s, "tokens_per_chunk": tokens / chunks}


async def stream_all(streamer: Streamer, load: StreamLoad, number: int) -> int:
    """The HTTP chunks that the answers came in. Each answer is checked to be whole."""
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=_SILENCE_S)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{streamer.port}", connector=connector, timeout=timeout) as http:
        seeds = range(number * load.streams, (number + 1) * load.streams)
        try:
            return sum(await asyncio.gather(*(_stream(http, streamer.name, seed, load.tokens) for seed in seeds)))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"{streamer.name} did not stream an answer: {one_line(error)}") from None


async def _stream(http: aiohttp.ClientSession, name: str, seed: int, tokens: int) -> int:
    body = {"model": MODEL_NAME, "messages": [{"role": "user", "content": question(seed)}], "max_tokens": tokens}
    body |= {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    chunks, tail = 0, b""
    async with http.post("/v1/chat/completions", json=body) as response:
        async for data, ends_chunk in response.content.iter_chunks():
            chunks += ends_chunk
            tail = tail[-_TAIL_BYTES:] + data
    match tail.split(b"\n\n"):
        case [*_, last, b"data: [DONE]", b""]:
            if (json.loads(last.removeprefix(b"data: ")).get("usage") or {}).get("completion_tokens") == tokens:
                return chunks
    raise SetupError(f"{name} did not stream {tokens} tokens: {one_line(tail[-300:].decode(errors='replace'))}")
