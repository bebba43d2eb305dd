"""`kvtier bench slow-disk`: time to first token for a prefix on a disk far slower than recomputing, against cold."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier_tools.bench.cpu_time import cpu_s
from kvtier_tools.bench.local import BLOCK_SIZE, Local, blocks_for, budgets, settle
from kvtier_tools.bench.prompts import QUESTION_TOKENS, Prompts
from kvtier_tools.bench.samples import Sample, first_token, summary
from kvtier_tools.bench.throttle import disk_process, throttled

_SLOWDOWN = 10  # loading a whole prefix would take so many times as long as recomputing it
COLD, FREE, THROTTLED = "cold", "on disk", "on the throttled disk"
_WARM_UP_TOKENS = 31  # less than a block, so that it leaves nothing


@dataclass(frozen=True)
class SlowDiskOptions:
    prefix_tokens: int
    repeats: int


def run_slow_disk(local: Local, options: SlowDiskOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    """The device and host pools hold one prompt, so every request leaves all earlier prefixes on the disk alone."""
    prompts = Prompts(local.model)
    prefixes = [prompts.prefix(options.prefix_tokens) for _ in range(options.repeats + 1)]
    length = options.prefix_tokens + QUESTION_TOKENS
    blocks = blocks_for(length)
    settings = budgets(device=blocks, host=length // BLOCK_SIZE, disk=2 * len(prefixes) * blocks)
    samples: defaultdict[str, list[Sample]] = defaultdict(list)
    progress("starting a cluster")
    with local.site() as site, site.cluster(**settings) as cluster, Client(cluster.grpc_address) as client:

        def ask(group: str, prefix: list[int]) -> Sample:
            samples[group].append(sample := first_token(client, prefix + prompts.question()).sample)
            progress(f"{group}: {sample.ttft_ms:,.0f} ms, {sample.by_tier['disk']:,} tokens from disk")
            return sample

        client.generate(prompts.prefix(_WARM_UP_TOKENS), max_tokens=1)
        for prefix in prefixes[:2]:
            ask(COLD, prefix)
            settle()
        settle()  # no write may count as the cost of reading
        disk = disk_process(cluster.workers[0].pid)
        before_s = cpu_s(disk)
        if not (loaded_tokens := ask(FREE, prefixes[0]).by_tier["disk"]):
            raise SetupError("even unthrottled, the worker loaded nothing from disk; give a larger model or prefix")
        load_cpu_s = (cpu_s(disk) - before_s) * options.prefix_tokens / loaded_tokens
        cpu_share = load_cpu_s / (_SLOWDOWN * statistics.fmean(sample.ttft_ms for sample in samples[COLD]) / 1000)
        for repeat in range(options.repeats):
            if repeat:
                ask(COLD, prefixes[repeat + 1])
            settle()
            with throttled(disk_process(cluster.workers[0].pid), cpu_share):
                ask(THROTTLED, prefixes[1 - repeat % 2])
            settle()
    groups = {group: summary(values) for group, values in samples.items()}
    cold_ms = groups[COLD]["median_ttft_ms"]
    tokens_per_ms = max(sample.by_tier["disk"] / sample.ttft_ms for sample in samples[THROTTLED])
    return {
        "options": local.describe() | asdict(options),
        "intended_disk_over_recompute": 1 / _SLOWDOWN,
        "disk_over_recompute": round(tokens_per_ms * cold_ms / length, 3),
        "disk_cpu_share": cpu_share,
        "groups": groups,
        "median_over_cold": round(groups[THROTTLED]["median_ttft_ms"] / cold_ms, 3),
        "worst_over_cold": round(max(sample.ttft_ms for sample in samples[THROTTLED]) / cold_ms, 3),
    }
