"""`kvtier bench prefix --url`: cold and warm time to first token of several servers, which take turns."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from kvtier_tools.bench.local import settle
from kvtier_tools.bench.prompts import Prompts
from kvtier_tools.bench.samples import Sample, summary
from kvtier_tools.bench.servers import Servers, in_turn

HITS = 3  # for each prefix and place, since they are quick


@dataclass(frozen=True)
class PrefixOptions:
    prefix_tokens: int
    question_tokens: int
    repeats: int


def compare_prefix(servers: Servers, options: PrefixOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    """Each server has prefixes of its own, in case two URLs lead to one cache."""
    prompts = Prompts(servers.local.model)
    samples: defaultdict[tuple[str, str], list[Sample]] = defaultdict(list)
    with servers.opened(prompts, progress) as endpoints:
        for repeat in range(options.repeats):
            prefixes = {endpoint.name: prompts.prefix(options.prefix_tokens) for endpoint in endpoints}
            for number, group in enumerate(["cold"] + ["warm"] * HITS):
                for endpoint in in_turn(endpoints, repeat + number):
                    settle(len(endpoints))
                    prompt = prefixes[endpoint.name] + prompts.question(options.question_tokens)
                    samples[endpoint.name, group].append(sample := endpoint.complete(prompt).sample)
                    progress(f"{repeat + 1}/{options.repeats} {endpoint.name}, {group}: {sample.ttft_ms:,.0f} ms")
    results = {}
    for endpoint in endpoints:
        cold, warm = (summary(samples[endpoint.name, group]) for group in ("cold", "warm"))
        speedup = round(cold["median_ttft_ms"] / warm["median_ttft_ms"], 2)
        results[endpoint.name] = {"speedup": speedup, "cold": cold, "warm": warm}
    return {"options": servers.describe() | asdict(options), "servers": results}
