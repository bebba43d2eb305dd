"""`kvtier bench prefix`: time to first token from each tier beside plain transformers, or of several servers."""

import time
from collections import defaultdict
from typing import Any

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier_tools.bench.endpoint import ColdAndWarm, open_endpoints
from kvtier_tools.bench.local import blocks_for, budgets, data_folder, settle
from kvtier_tools.bench.options import PrefixOptions
from kvtier_tools.bench.prompts import Prompts
from kvtier_tools.bench.report import progress
from kvtier_tools.bench.samples import TtftSample, first_token, ms_since, summary
from kvtier_tools.probes.process import worker_memory_bytes
from kvtier_tools.probes.turns import in_turn
from kvtier_workers.checkpoint import find_model

PLAIN = "plain transformers"
COLD = "first sight of a prefix"
DEVICE = "same prefix, new question"
OTHER = "equal length, another start"
HOST = "same prefix, from host"
DISK = "same prefix, from disk after a restart"
_HITS = 3  # for each prefix and place, since they are quick


def run_prefix(options: PrefixOptions) -> dict[str, Any]:
    from kvtier_tools.bench.plain import PlainModel  # a comparison of servers runs no model here

    prompts, plain = Prompts(options.model), PlainModel(find_model(options.model), options.dtype)
    if (length := options.prefix_tokens + options.question_tokens) > plain.context_tokens:
        raise SetupError(f"the prompt has {length} tokens; the context length is {plain.context_tokens}")
    samples: defaultdict[str, list[TtftSample]] = defaultdict(list)
    prefixes, same_tokens, blocks = [], True, blocks_for(length)

    def record(group: str, sample: TtftSample) -> None:
        samples[group].append(sample)
        progress(f"{group}: {sample.ttft_ms:,.0f} ms")

    def ask(client: Client, group: str, prefix: list[int], question: list[int] | None = None) -> int:
        token_id, sample = first_token(client, prefix + (question or prompts.question(options.question_tokens)))
        record(group, sample)
        settle()
        return token_id

    stored = 3 * (blocks + 1) + 2 * _HITS  # each question leaves a partial block
    sizes = budgets(device=blocks, host=stored, disk=options.repeats * stored)
    with data_folder(options) as folder:
        with folder.cluster(**sizes) as cluster, Client(cluster.grpc_address) as client:
            for repeat in range(options.repeats):
                prefix, other = (prompts.prefix(options.prefix_tokens, body=repeat) for _ in range(2))
                prefixes.append(prefix)
                question, started_at = prompts.question(options.question_tokens), time.perf_counter()
                expected = plain.next_token(prefix + question)
                record(PLAIN, TtftSample(ms_since(started_at), length, 0, {}))
                same_tokens &= ask(client, COLD, prefix, question) == expected
                for _ in range(_HITS):
                    ask(client, DEVICE, prefix)
                ask(client, OTHER, other)
                for number in range(_HITS):  # each fills the device pool, and so evicts the other
                    ask(client, HOST, other if number % 2 else prefix)
            memory_bytes = worker_memory_bytes(cluster.workers[0].pid)
        for prefix in prefixes:
            folder.drop_from_page_cache()
            with cluster, Client(cluster.grpc_address) as client:
                ask(client, DISK, prefix)
    groups = {group: summary(values) for group, values in samples.items()}
    medians = {name: group["median_ttft_ms"] for name, group in groups.items()}
    return {
        "groups": {name: {"speedup": round(medians[COLD] / medians[name], 2)} | groups[name] for name in groups},
        "cold_over_plain": round(medians[COLD] / medians[PLAIN], 3),
        "host_over_device": round(medians[HOST] / medians[DEVICE], 3),
        "same_tokens_as_plain": same_tokens,
        "worker_memory_bytes": memory_bytes,
    }


def compare_prefix(options: PrefixOptions) -> dict[str, Any]:
    """Each server has prefixes of its own, in case two URLs lead to one cache."""
    prompts = Prompts(options.model)
    with open_endpoints(options, prompts) as endpoints:
        comparison = ColdAndWarm(endpoints)
        for repeat in range(options.repeats):
            prefixes = {name: prompts.prefix(options.prefix_tokens) for name in endpoints}
            for number, group in enumerate(["cold"] + ["warm"] * _HITS):
                for name in in_turn(endpoints, repeat + number):
                    settle(len(endpoints))
                    comparison.ask(name, group, prefixes[name] + prompts.question(options.question_tokens))
    return {"servers": comparison.results("median_ttft_ms")}
