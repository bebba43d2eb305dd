"""`kvtier bench no-reuse`: what the host and disk tiers cost in throughput when no prompt comes twice."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from kvtier import AsyncClient
from kvtier_tools.bench.local import Local, blocks_for, budgets, settle
from kvtier_tools.bench.prompts import Prompts

ON, OFF = "tiers on", "tiers off"


@dataclass(frozen=True)
class NoReuseOptions:
    context_tokens: int
    new_tokens: int
    concurrency: int
    repeats: int


def run_no_reuse(local: Local, options: NoReuseOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    """The tiers hold only a few rounds, so that they evict, as they do in a worker that has run for long."""
    prompts = Prompts(local.model)
    blocks = options.concurrency * blocks_for(options.context_tokens + options.new_tokens)
    settings = {
        ON: budgets(device=blocks, host=2 * blocks, disk=3 * blocks),
        OFF: budgets(device=blocks, host=0, disk=0),
    }
    rates: dict[str, list[float]] = {ON: [], OFF: []}
    with contextlib.ExitStack() as stack:
        routers = {}
        for name, tiers in settings.items():
            progress(f"starting a cluster with the {name}")
            cluster = stack.enter_context(local.site()).cluster(max_running=options.concurrency, **tiers)
            routers[name] = stack.enter_context(cluster).grpc_address
        for number in range(options.repeats + 1):
            batch = [prompts.prefix(options.context_tokens) for _ in range(options.concurrency)]
            for name in (ON, OFF) if number % 2 else (OFF, ON):
                rate = asyncio.run(_tokens_per_s(routers[name], batch, options.new_tokens))
                progress(f"{f'{number}/{options.repeats}' if number else 'warm-up'} {name}: {rate:,.1f} tokens/s")
                if number:
                    rates[name].append(round(rate, 2))
                settle()
    ratios = [round(on / off, 4) for on, off in zip(rates[ON], rates[OFF], strict=True)]
    return {
        "options": local.describe() | asdict(options),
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
