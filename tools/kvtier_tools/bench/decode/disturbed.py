"""The gaps between one request's tokens, while the worker also does something else.

The disturbance is paced by those tokens. So device hits, the control, are as many as loads that are quick enough, and
the benchmark's own process does not take a core from the worker.
"""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvtier import AsyncClient
from kvtier.core.errors import SetupError, one_line
from kvtier.core.keys import KEY_BYTES
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier_router.fleet.connection import WorkerAccess
from kvtier_tools.bench.samples import Sample, ms_since, shares

_TOKENS_A_REQUEST = 4
_SNAPSHOT_S = 60.0


@dataclass
class Condition:
    """`disturb` is called every `period_tokens`, unless its last call still runs."""

    disturb: Callable[[], Awaitable[None]] | None = None
    period_tokens: int = 1
    hits: list[Sample] = field(default_factory=list)
    snapshot_blocks: list[int] = field(default_factory=list)
    rounds_ms: list[list[float]] = field(default_factory=list)

    async def measure(self, client: AsyncClient, prompt: list[int], new_tokens: int) -> None:
        arrivals: list[float] = []
        task: asyncio.Future[None] | None = None
        try:
            async for _ in client.stream(prompt, max_tokens=new_tokens, ignore_eos=True):
                arrivals.append(time.perf_counter())
                if task and task.done():
                    task = task.result()
                due = (len(arrivals) - 1) % self.period_tokens == 0 and len(arrivals) < new_tokens
                if self.disturb and due and not task:
                    task = asyncio.ensure_future(self.disturb())
        finally:
            if task:
                await task
        if len(arrivals) < 2:
            raise SetupError(f"the context length leaves no room to decode after {len(prompt)} tokens")
        self.rounds_ms.append([round((b - a) * 1000, 3) for a, b in itertools.pairwise(arrivals)])

    def gaps(self) -> dict[str, float]:
        gaps_ms = list(itertools.chain.from_iterable(self.rounds_ms))
        figures = {"median": statistics.median(gaps_ms), "mean": statistics.fmean(gaps_ms), "worst": max(gaps_ms)}
        return {name: round(value, 3) for name, value in figures.items()}

    def summary(self, undisturbed: "Condition") -> dict[str, Any]:
        gaps_ms, base_ms = self.gaps(), undisturbed.gaps()
        return {
            "gap_ms": gaps_ms,
            "over_undisturbed": {name: round(gaps_ms[name] / base_ms[name], 2) for name in gaps_ms},
            "disturbances": len(self.hits) + len(self.snapshot_blocks),
            "shares": shares(self.hits),
            "snapshot_blocks": max(self.snapshot_blocks, default=None),
            "gaps_ms_by_round": self.rounds_ms,
        }


def with_requests(client: AsyncClient, next_prompt: Callable[[], list[int]]) -> Condition:
    async def ask() -> None:
        started_at = time.perf_counter()
        answer = await client.generate(next_prompt(), max_tokens=1)
        cache = answer.cache
        condition.hits.append(Sample(ms_since(started_at), answer.prompt_tokens, cache.cached_tokens, cache.by_tier))

    condition = Condition(ask, _TOKENS_A_REQUEST)
    return condition


@contextlib.asynccontextmanager
async def with_snapshots(worker_address: str, token: str) -> AsyncIterator[Condition]:
    async def subscribe() -> None:
        call = stub.Watch(pb.WatchRequest(), metadata=[("authorization", f"Bearer {token}")], timeout=_SNAPSHOT_S)
        blocks = 0
        try:
            async for response in call:
                if response.HasField("update"):  # it ends the snapshot
                    break
                blocks += len(response.snapshot.keys) // KEY_BYTES
        except grpc.aio.AioRpcError as error:
            raise SetupError(f"the worker gave no snapshot: {one_line(error.details())}") from None
        finally:
            call.cancel()
        condition.snapshot_blocks.append(blocks)

    condition = Condition(subscribe)
    async with WorkerAccess(token).channel(worker_address) as channel:
        stub = WorkerStub(channel)
        yield condition
