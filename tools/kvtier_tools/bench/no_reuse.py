"""`kvtier bench no-reuse`: what the host and disk tiers cost in throughput when no prompt comes twice."""

import asyncio
import contextlib
import functools
import statistics
import time
from typing import Any

from kvtier import AsyncClient
from kvtier_tools.bench.local import blocks_for, budgets, own_cluster, settle
from kvtier_tools.bench.options import NoReuseOptions
from kvtier_tools.bench.prompts import Prompts
from kvtier_tools.bench.report import progress
from kvtier_tools.probes.turns import take_turns

ON, OFF = "tiers on", "tiers off"


def run_no_reuse(options: NoReuseOptions) -> dict[str, Any]:
    """The tiers hold only a few rounds, so that they evict, as they do in a worker that has run for long."""
    prompts = Prompts(options.model)
    blocks = options.concurrency * blocks_for(options.context_tokens + options.new_tokens)
    sizes = {OFF: budgets(device=blocks, host=0, disk=0), ON: budgets(device=blocks, host=2 * blocks, disk=3 * blocks)}

    @functools.lru_cache(1)
    def batch(_round: int) -> list[list[int]]:
        return [prompts.prefix(options.context_tokens) for _ in range(options.concurrency)]

    def measure(name: str, number: int) -> float:
        rate = asyncio.run(_tokens_per_s(clusters[name].grpc_address, batch(number), options.new_tokens))
        progress(f"{f'{number}/{options.repeats}' if number else 'warm-up'} {name}: {rate:,.1f} tokens/s")
        settle()
        return round(rate, 2)

    with contextlib.ExitStack() as stack:
        clusters = {
            name: stack.enter_context(own_cluster(options, max_running=options.concurrency, **tiers))
            for name, tiers in sizes.items()
        }
        measured = take_turns(clusters, range(1 + options.repeats), measure)
    rates = {name: measured[name][1:] for name in (ON, OFF)}
    ratios = [round(on / off, 4) for on, off in zip(rates[ON], rates[OFF], strict=True)]
    return {
        "tokens_per_s": {name: round(statistics.median(values), 2) for name, values in rates.items()},
        "tokens_per_s_by_round": rates,
        "on_over_off": round(statistics.median(ratios), 4),
        "on_over_off_by_round": ratios,
    }


async def _tokens_per_s(router: str, batch: list[list[int]], new_tokens: int) -> float:
    """Of prompts and answers together."""
    async with AsyncClient(router) as client:
        started_at = time.perf_counter()
        answers = await asyncio.gather(*(client.generate(p, max_tokens=new_tokens, ignore_eos=True) for p in batch))
        elapsed_s = time.perf_counter() - started_at
    return sum(answer.prompt_tokens + len(answer.token_ids) for answer in answers) / elapsed_s
