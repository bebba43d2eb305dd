"""`kvtier bench prefix`: time to first token through the router, beside plain transformers in the same run."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier_tools.bench.local import Local, blocks_for, budgets, settle
from kvtier_tools.bench.memory import worker_memory_bytes
from kvtier_tools.bench.plain import PlainModel
from kvtier_tools.bench.prefix.servers import HITS, PrefixOptions
from kvtier_tools.bench.prompts import Prompts
from kvtier_tools.bench.samples import Sample, first_token, ms_since, summary
from kvtier_workers.checkpoint import find_model

PLAIN = "plain transformers"
COLD = "first sight of a prefix"
DEVICE = "same prefix, new question"
OTHER = "equal length, another start"
HOST = "same prefix, from host"
DISK = "same prefix, from disk after a restart"


class _Run:
    def __init__(self, local: Local, options: PrefixOptions, progress: Callable[[str], None]) -> None:
        self._options = options
        self._progress = progress
        self._prompts = Prompts(local.model)
        self._plain = PlainModel(find_model(local.model), local.dtype)
        self.prefixes: list[list[int]] = []
        self.samples: defaultdict[str, list[Sample]] = defaultdict(list)
        self.same_tokens = True
        if (length := options.prefix_tokens + options.question_tokens) > self._plain.context_tokens:
            raise SetupError(f"the prompt has {length} tokens; the context length is {self._plain.context_tokens}")

    def prompt(self, prefix: list[int]) -> list[int]:
        return prefix + self._prompts.question(self._options.question_tokens)

    def ask(self, client: Client, group: str, prompt: list[int]) -> int:
        answer = first_token(client, prompt)
        self._record(group, answer.sample)
        settle()
        return answer.token_id

    def repeat(self, client: Client, index: int) -> None:
        prefix, other = (self._prompts.prefix(self._options.prefix_tokens, body=index) for _ in range(2))
        self.prefixes.append(prefix)
        prompt = self.prompt(prefix)
        started_at = time.perf_counter()
        expected = self._plain.next_token(prompt)
        self._record(PLAIN, Sample(ms_since(started_at), len(prompt), 0, {}))
        self.same_tokens &= self.ask(client, COLD, prompt) == expected
        for _ in range(HITS):
            self.ask(client, DEVICE, self.prompt(prefix))
        self.ask(client, OTHER, self.prompt(other))
        for number in range(HITS):  # each fills the device pool, and so evicts the other
            self.ask(client, HOST, self.prompt(other if number % 2 else prefix))

    def _record(self, group: str, sample: Sample) -> None:
        self.samples[group].append(sample)
        self._progress(f"{group}: {sample.ttft_ms:,.0f} ms")


def run_prefix(local: Local, options: PrefixOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    run = _Run(local, options, progress)
    blocks = blocks_for(options.prefix_tokens + options.question_tokens)
    with local.site() as site:
        cluster = site.cluster(**budgets(device=blocks, host=3 * (blocks + 1), disk=3 * options.repeats * (blocks + 1)))
        progress("starting a cluster")
        with cluster, Client(cluster.grpc_address) as client:
            for index in range(options.repeats):
                run.repeat(client, index)
            memory_bytes = worker_memory_bytes(cluster.workers[0].pid)
        for prefix in run.prefixes:
            site.drop_from_page_cache()
            with cluster, Client(cluster.grpc_address) as client:
                run.ask(client, DISK, run.prompt(prefix))
    groups = {group: summary(samples) for group, samples in run.samples.items()}
    medians = {name: group["median_ttft_ms"] for name, group in groups.items()}
    return {
        "options": local.describe() | asdict(options),
        "groups": {name: {"speedup": round(medians[COLD] / medians[name], 2)} | groups[name] for name in groups},
        "cold_over_plain": round(medians[COLD] / medians[PLAIN], 3),
        "host_over_device": round(medians[HOST] / medians[DEVICE], 3),
        "same_tokens_as_plain": run.same_tokens,
        "worker_memory_bytes": memory_bytes,
    }
