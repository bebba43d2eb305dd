"""`kvtier bench working-set`: time to first token when the prefixes in use are more than the device pool holds."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from kvtier_tools.bench.local import BLOCK_SIZE, blocks_for, budgets, settle
from kvtier_tools.bench.prompts import QUESTION_TOKENS, Prompts
from kvtier_tools.bench.samples import Sample, shares, summary
from kvtier_tools.bench.servers import Servers, in_turn


@dataclass(frozen=True)
class WorkingSetOptions:
    prefixes: int
    prefix_tokens: int
    requests: int
    set_pools: float  # this and the tiers' sizes are in device pools
    host_pools: float
    disk_pools: float | None  # None: room for all, twice over


def run_working_set(servers: Servers, options: WorkingSetOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    """Prefixes are drawn at random, since in a fixed order LRU would never hit. The draws are the same in every run."""
    prompts = Prompts(servers.local.model)
    blocks = options.prefixes * blocks_for(options.prefix_tokens + QUESTION_TOKENS)
    device = int(blocks / options.set_pools)
    host = int(options.host_pools * device)
    disk = 2 * (blocks + options.requests) if options.disk_pools is None else int(options.disk_pools * device)
    settings = budgets(device=device, host=host, disk=disk)
    orders = {
        "cold": list(range(options.prefixes)),
        "warm": random.Random(0).choices(range(options.prefixes), k=options.requests),
    }
    samples: defaultdict[tuple[str, str], list[Sample]] = defaultdict(list)
    with servers.opened(prompts, progress, **settings) as endpoints:
        prefixes = {e.name: [prompts.prefix(options.prefix_tokens) for _ in range(options.prefixes)] for e in endpoints}
        for group, order in orders.items():
            for number, index in enumerate(order):
                for endpoint in in_turn(endpoints, number):
                    sample = endpoint.complete(prefixes[endpoint.name][index] + prompts.question()).sample
                    samples[endpoint.name, group].append(sample)
                    progress(f"{group} {number + 1}/{len(order)} {endpoint.name}: {sample.ttft_ms:,.0f} ms")
                    if group == "cold" or len(endpoints) > 1:
                        settle(len(endpoints))
    results = {}
    for endpoint in endpoints:
        cold, warm = (summary(samples[endpoint.name, group]) for group in orders)
        results[endpoint.name] = {
            "speedup": round(cold["mean_ttft_ms"] / warm["mean_ttft_ms"], 2),
            "shares": shares(samples[endpoint.name, "warm"]),
            "cold": cold,
            "warm": warm,
        }
    return {
        "options": servers.describe() | asdict(options),
        "device_pool_tokens": device * BLOCK_SIZE if servers.with_own else None,
        "host_pool_tokens": host * BLOCK_SIZE if servers.with_own else None,
        "servers": results,
    }
