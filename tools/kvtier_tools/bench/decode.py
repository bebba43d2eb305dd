"""`kvtier bench decode`: the time of a step, tokens a second in a batch, and decoding beside loads and snapshots."""

import asyncio
import contextlib
import itertools
import secrets
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvtier import AsyncClient, Client
from kvtier.core.errors import SetupError, one_line
from kvtier.core.keys import KEY_BYTES
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier.worker_auth.access import WorkerAccess
from kvtier_tools.bench.endpoint import Endpoint, open_endpoints
from kvtier_tools.bench.local import BLOCK_SIZE, DataFolder, blocks_for, budgets, data_folder, settle
from kvtier_tools.bench.options import OWN_NAME, DecodeOptions
from kvtier_tools.bench.prompts import Prompts
from kvtier_tools.bench.report import progress
from kvtier_tools.bench.samples import TtftSample, shares
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.probes.turns import in_turn

_TOKENS_A_REQUEST = 4
_SNAPSHOT_S = 60.0
UNDISTURBED = "undisturbed"


@dataclass
class Condition:
    """The gaps between one request's tokens, while the worker also does something else.

    `disturb` is called every `period_tokens`, unless its last call still runs. With that pace the control has as many
    device hits as there are quick loads, and the benchmark's own process takes no core from the worker.
    """

    disturb: Callable[[], Awaitable[None]] | None = None
    period_tokens: int = 1
    hits: list[TtftSample] = field(default_factory=list)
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


def _with_requests(client: AsyncClient, next_prompt: Callable[[], list[int]]) -> Condition:
    async def ask() -> None:
        started_at = time.perf_counter()
        condition.hits.append(TtftSample.of(await client.generate(next_prompt(), max_tokens=1), started_at))

    condition = Condition(ask, _TOKENS_A_REQUEST)
    return condition


@contextlib.asynccontextmanager
async def _with_snapshots(worker_address: str, token: str) -> AsyncIterator[Condition]:
    async def subscribe() -> None:
        call = stub.Watch(pb.WatchRequest(), timeout=_SNAPSHOT_S)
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


def compare_decode(options: DecodeOptions) -> dict[str, Any]:
    prompts = Prompts(options.model)
    contexts = [prompts.prefix(length) for length in (options.context_tokens, options.prefix_tokens)]
    with open_endpoints(options, prompts) as endpoints:
        return {"steps": _time_steps(endpoints, contexts, options)}


def run_decode(options: DecodeOptions) -> dict[str, Any]:
    with data_folder(options) as folder:
        run = _Run(folder, options)
        return run.steps_and_batches() | {"disturbed": run.beside_loads("host") | run.beside_loads("disk")}


class _Run:
    """Three clusters in turn, each with the pools for its part. The disk tier carries the long prefixes over."""

    def __init__(self, folder: DataFolder, options: DecodeOptions) -> None:
        self._folder = folder
        self._options = options
        self._prompts = Prompts(options.model)
        self._short = self._prompts.prefix(options.context_tokens)
        self._long = [self._prompts.prefix(options.prefix_tokens) for _ in range(2)]
        self._short_blocks = blocks_for(options.context_tokens + options.new_tokens)
        self._long_blocks = blocks_for(options.prefix_tokens + options.new_tokens)

    def _cluster(self, device: int, host: int) -> LocalCluster:
        options = self._options
        disk = 4 * self._long_blocks + 2 * (options.repeats + 1) * (options.concurrency + 1) * self._short_blocks
        return self._folder.cluster(max_running=options.concurrency, **budgets(device=device, host=host, disk=disk))

    def steps_and_batches(self) -> dict[str, Any]:
        options = self._options
        blocks = self._long_blocks + (options.concurrency + 1) * self._short_blocks
        batch = [self._prompts.prefix(options.context_tokens) for _ in range(options.concurrency)]
        rates: dict[int, list[float]] = {1: [], options.concurrency: []}
        with self._cluster(device=blocks, host=blocks) as cluster, Client(cluster.grpc_address) as client:
            steps = _time_steps({OWN_NAME: client}, [self._short, self._long[0]], options)
            for _, count in itertools.product(range(options.repeats), rates):
                rates[count].append(asyncio.run(_tokens_per_s(cluster.grpc_address, batch[:count], options.new_tokens)))
                progress(f"{count} at once: {rates[count][-1]:.1f} tokens/s")
        alone, together = (statistics.median(samples) for samples in rates.values())
        return {
            "steps": steps,
            "alone_tokens_per_s": round(alone, 2),
            "together_tokens_per_s": round(together, 2),
            "speedup": round(together / alone, 2),
        }

    def beside_loads(self, tier: str) -> dict[str, Any]:
        """Two prefixes take turns in pools that hold one, so each request loads the whole of its own from `tier`."""
        blocks = self._options.prefix_tokens // BLOCK_SIZE
        host = blocks if tier == "disk" else 3 * blocks + 2 * self._short_blocks
        with self._cluster(device=blocks + 1 + self._short_blocks, host=host) as cluster:
            conditions = asyncio.run(self._disturb(cluster, tier, blocks * BLOCK_SIZE))
        return {tier: {name: condition.summary(conditions[UNDISTURBED]) for name, condition in conditions.items()}}

    async def _disturb(self, cluster: LocalCluster, tier: str, cached_tokens: int) -> dict[str, Condition]:
        prompts = [prefix[:cached_tokens] + self._prompts.question(1) for prefix in self._long]

        def the_other() -> list[int]:
            prompts.reverse()
            return prompts[0]

        async with (
            AsyncClient(cluster.grpc_address) as client,
            _with_snapshots(cluster.worker_addresses[0], self._folder.worker_token()) as snapshots,
        ):
            conditions = {UNDISTURBED: Condition(), f"loads from {tier}": _with_requests(client, the_other)}
            if tier == "host":
                conditions |= {"device hits": _with_requests(client, lambda: prompts[0]), "snapshots": snapshots}
            await client.generate(self._short, max_tokens=self._options.new_tokens, ignore_eos=True)
            for _ in prompts:
                await client.generate(the_other(), max_tokens=1)
                settle()
            for repeat, name in itertools.product(range(self._options.repeats), conditions):
                self._folder.drop_from_page_cache()
                await conditions[name].measure(client, self._short, self._options.new_tokens)
                worst_ms = max(conditions[name].rounds_ms[-1])
                progress(f"{repeat + 1}/{self._options.repeats} {name}: the worst gap is {worst_ms:,.0f} ms")
        return conditions


async def _tokens_per_s(router: str, prompts: list[list[int]], new_tokens: int) -> float:
    """Counted from when the last request has its first token, so prefill is left out. No blocks are shared."""

    async def arrivals(client: AsyncClient, prompt: list[int]) -> list[float]:
        stream = client.stream(prompt, max_tokens=new_tokens, ignore_eos=True, cache_salt=secrets.token_hex(8))
        return [time.perf_counter() async for _ in stream]

    async with AsyncClient(router) as client:
        streams = await asyncio.gather(*(arrivals(client, prompt) for prompt in prompts))
    start, end = max(times[0] for times in streams), max(times[-1] for times in streams)
    if end == start:
        raise SetupError(f"the context length leaves no room to decode after {len(prompts[0])} tokens")
    return sum(at > start for times in streams for at in times) / (end - start)


def _time_steps(
    servers: Mapping[str, Endpoint | Client], prompts: list[list[int]], options: DecodeOptions
) -> dict[str, list[dict[str, Any]]]:
    """For each server, a result for each prompt. Prompts are sent again, so that a server computes them only once."""
    steps: dict[str, list[dict[str, Any]]] = {
        name: [{"context_tokens": len(prompt), "samples_ms": []} for prompt in prompts] for name in servers
    }
    for repeat in range(options.repeats):
        for index, prompt in reversed(list(enumerate(prompts))):  # if the long one does not fit, say so at once
            for name in in_turn(servers, repeat):
                if not (step_ms := _step_ms(servers[name], prompt, options.new_tokens)):
                    raise SetupError(
                        f"{name} streamed no second token after a prompt of {len(prompt)}; "
                        "it needs a longer context, or ignores `ignore_eos`"
                    )
                steps[name][index]["samples_ms"].append(round(step_ms, 3))
                progress(f"{repeat + 1}/{options.repeats} {name}, a step at {len(prompt):,} tokens: {step_ms:.1f} ms")
                settle(len(servers))
    for step in itertools.chain.from_iterable(steps.values()):
        step["median_step_ms"] = round(statistics.median(step["samples_ms"]), 3)
    return steps


def _step_ms(server: Endpoint | Client, prompt: list[int], new_tokens: int) -> float | None:
    """The mean time for each token after the first, if there was one. Over gRPC every token has a chunk."""
    if isinstance(server, Endpoint):
        return server.complete(prompt, new_tokens)[1]
    first, *later = (time.perf_counter() for _ in server.stream(prompt, max_tokens=new_tokens, ignore_eos=True))
    return (later[-1] - first) * 1000 / len(later) if later else None
