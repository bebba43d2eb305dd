"""`kvtier bench decode`: the time of a step, tokens a second in a batch, and decoding beside loads and snapshots."""

import asyncio
import itertools
import secrets
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from kvtier import AsyncClient, Client
from kvtier.core.errors import SetupError
from kvtier_tools.bench.decode.disturbed import Condition, with_requests, with_snapshots
from kvtier_tools.bench.decode.steps import over_grpc, over_http, time_steps
from kvtier_tools.bench.local import BLOCK_SIZE, Local, Site, blocks_for, budgets, settle
from kvtier_tools.bench.prompts import Prompts
from kvtier_tools.bench.servers import OWN_NAME, Servers
from kvtier_tools.cluster import LocalCluster

UNDISTURBED = "undisturbed"


@dataclass(frozen=True)
class DecodeOptions:
    context_tokens: int
    prefix_tokens: int
    new_tokens: int
    concurrency: int
    repeats: int


def compare_decode(servers: Servers, options: DecodeOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    prompts = Prompts(servers.local.model)
    contexts = [prompts.prefix(length) for length in (options.context_tokens, options.prefix_tokens)]
    with servers.opened(prompts, progress) as endpoints:
        timers = {endpoint.name: over_http(endpoint) for endpoint in endpoints}
        steps = time_steps(timers, contexts, options.new_tokens, options.repeats, progress)
    return {"options": servers.describe() | asdict(options), "steps": steps}


def run_decode(local: Local, options: DecodeOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    with local.site() as site:
        run = _Run(site, options, progress)
        result = {"options": local.describe() | asdict(options)} | run.steps_and_batches()
        return result | {"disturbed": run.beside_loads("host") | run.beside_loads("disk")}


class _Run:
    """Three clusters in turn, each with the pools for its part. The disk tier carries the long prefixes over."""

    def __init__(self, site: Site, options: DecodeOptions, progress: Callable[[str], None]) -> None:
        self._site = site
        self._options = options
        self._progress = progress
        self._prompts = Prompts(site.local.model)
        self._short = self._prompts.prefix(options.context_tokens)
        self._long = [self._prompts.prefix(options.prefix_tokens) for _ in range(2)]
        self._short_blocks = blocks_for(options.context_tokens + options.new_tokens)
        self._long_blocks = blocks_for(options.prefix_tokens + options.new_tokens)

    def _cluster(self, device: int, host: int) -> LocalCluster:
        options = self._options
        self._progress("starting a cluster")
        disk = 4 * self._long_blocks + 2 * (options.repeats + 1) * (options.concurrency + 1) * self._short_blocks
        return self._site.cluster(max_running=options.concurrency, **budgets(device=device, host=host, disk=disk))

    def steps_and_batches(self) -> dict[str, Any]:
        options = self._options
        blocks = self._long_blocks + (options.concurrency + 1) * self._short_blocks
        batch = [self._prompts.prefix(options.context_tokens) for _ in range(options.concurrency)]
        rates: dict[int, list[float]] = {1: [], options.concurrency: []}
        with self._cluster(device=blocks, host=blocks) as cluster, Client(cluster.grpc_address) as client:
            timers, contexts = {OWN_NAME: over_grpc(client)}, [self._short, self._long[0]]
            steps = time_steps(timers, contexts, options.new_tokens, options.repeats, self._progress)
            for _, count in itertools.product(range(options.repeats), rates):
                rates[count].append(asyncio.run(_tokens_per_s(cluster.grpc_address, batch[:count], options.new_tokens)))
                self._progress(f"{count} at once: {rates[count][-1]:.1f} tokens/s")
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
            with_snapshots(cluster.worker_addresses[0], self._site.worker_token()) as snapshots,
        ):
            conditions = {UNDISTURBED: Condition(), f"loads from {tier}": with_requests(client, the_other)}
            if tier == "host":
                conditions |= {"device hits": with_requests(client, lambda: prompts[0]), "snapshots": snapshots}
            await client.generate(self._short, max_tokens=self._options.new_tokens, ignore_eos=True)
            for _ in prompts:
                await client.generate(the_other(), max_tokens=1)
                settle()
            for repeat, name in itertools.product(range(self._options.repeats), conditions):
                self._site.drop_from_page_cache()
                await conditions[name].measure(client, self._short, self._options.new_tokens)
                worst_ms = max(conditions[name].rounds_ms[-1])
                self._progress(f"{repeat + 1}/{self._options.repeats} {name}: the worst gap is {worst_ms:,.0f} ms")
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
