"""`kvtier bench decode`: tokens a second for one request, and for several at once."""

import asyncio
import secrets
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from kvtier import AsyncClient
from kvtier.errors import SetupError
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.scratch import load_tokenizer, logbook_tokens, scratch_settings, show_problems
from kvtier_workers.checkpoint import find_model


@dataclass(frozen=True)
class DecodeOptions:
    model: str
    dtype: str
    context_tokens: int
    new_tokens: int
    concurrency: int
    repeats: int


def run_decode(options: DecodeOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    tokenizer = load_tokenizer(find_model(options.model))
    prompts = [logbook_tokens(tokenizer, options.context_tokens, seed) for seed in range(options.concurrency)]
    rates: dict[str, list[float]] = {"alone": [], "together": []}
    with (
        scratch_settings(model=options.model, dtype=options.dtype, max_running=options.concurrency) as settings,
        LocalCluster(settings, show_problems) as cluster,
    ):
        for _ in range(options.repeats):
            for name, batch in (("alone", prompts[:1]), ("together", prompts)):
                rates[name].append(asyncio.run(_tokens_per_s(cluster.grpc_address, batch, options.new_tokens)))
                progress(f"{len(batch)} at once: {rates[name][-1]:.1f} tokens/s")
    alone, together = (statistics.median(samples) for samples in rates.values())
    return {
        "options": asdict(options),
        "alone_tokens_per_s": round(alone, 2),
        "together_tokens_per_s": round(together, 2),
        "speedup": round(together / alone, 2),
    }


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
