"""Plays arrivals against routers, open-loop: a request goes out at its time, however many still run."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kvtier import AsyncClient, RequestError
from kvtier.core.keys import unpack_tokens
from kvtier_tools.bench.report import progress
from kvtier_tools.traces.scaling import Arrival

_PROGRESS_LINES = 10


@dataclass(frozen=True)
class Target:
    """The routers that a replay plays against, in turn, and how to reach them."""

    routers: list[str]
    timeout_s: float
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    tls: bool | Path = False

    def client(self, router: str) -> AsyncClient:
        return AsyncClient(router, api_key=self.api_key, timeout_s=self.timeout_s, tls=self.tls)


@dataclass
class Played:
    """One request, as its client saw it."""

    prompt_tokens: int
    late_s: float = 0.0
    ttft_s: float = 0.0
    gaps_s: list[float] = field(default_factory=list)
    worker: str = ""
    by_tier: dict[str, int] = field(default_factory=dict)
    error: str | None = None


async def ask(client: AsyncClient, prompt: list[int], output_tokens: int, **options: Any) -> Played:
    played, times = Played(len(prompt)), [time.perf_counter()]
    try:
        async for chunk in client.stream(prompt, max_tokens=output_tokens, ignore_eos=True, **options):
            times.append(time.perf_counter())
            if chunk.cache and not played.worker:
                played.worker, played.by_tier = chunk.cache.worker, chunk.cache.by_tier
        played.ttft_s, *played.gaps_s = (round(after - before, 6) for before, after in itertools.pairwise(times))
    except RequestError as error:
        played.error = str(error)
    return played


async def play(target: Target, arrivals: list[Arrival]) -> list[Played]:
    """Under a new salt, so that nothing hits what an earlier run cached."""
    salt, ended = secrets.token_hex(16), itertools.count(1)

    async def send(client: AsyncClient, prompt: list[int], output_tokens: int, due_at: float) -> Played:
        late_s = round(max(0.0, time.perf_counter() - due_at), 6)
        played = await ask(client, prompt, output_tokens, model=target.model, cache_salt=salt)
        played.late_s = late_s
        if (count := next(ended)) % max(1, len(arrivals) // _PROGRESS_LINES) == 0:
            progress(f"{count:,}/{len(arrivals):,} requests after {time.perf_counter() - started_at:,.0f} s")
        return played

    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(target.client(router)) for router in target.routers]
        group = await stack.enter_async_context(asyncio.TaskGroup())
        started_at, tasks = time.perf_counter(), []
        for arrival, client in zip(arrivals, itertools.cycle(clients)):
            prompt, due_at = unpack_tokens(arrival.packed_prompt()), started_at + arrival.at_s
            await asyncio.sleep(due_at - time.perf_counter())
            tasks.append(group.create_task(send(client, prompt, arrival.output_tokens, due_at)))
            await asyncio.sleep(0)  # it goes out before the next prompt is made
    return [task.result() for task in tasks]


def summary(played: list[Played]) -> dict[str, Any]:
    """Named as the simulator's outcome. Rates and times are of the requests that succeeded, and None without any."""
    served = [request for request in played if not request.error]
    prompt_tokens = sum(request.prompt_tokens for request in served)
    cached: Counter[str] = Counter()
    for request in served:
        cached.update(request.by_tier)
    ttfts_s = [request.ttft_s for request in served]
    return {
        "requests": len(served),
        "failed": len(played) - len(served),
        "hit_rate": cached.total() / prompt_tokens if served else None,
        "hit_rate_by_tier": {tier: tokens / prompt_tokens for tier, tokens in cached.items()},
        "requests_by_worker": dict(sorted(Counter(request.worker for request in served).items())),
        "ttft_mean_s": float(np.mean(ttfts_s)) if served else None,
        "ttft_p90_s": _percentile(ttfts_s, 90),
        "ttft_p99_s": _percentile(ttfts_s, 99),
        "tbt_p99_s": _percentile([gap_s for request in served for gap_s in request.gaps_s], 99),
        "late_max_s": max(request.late_s for request in played),
    }


def _percentile(values: list[float], percent: int) -> float | None:
    return float(np.percentile(values, percent)) if values else None
