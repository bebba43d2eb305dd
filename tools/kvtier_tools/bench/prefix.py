"""`kvtier bench prefix`: time to first token through the router, beside plain transformers in the same run."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kvtier import Client
from kvtier.errors import SetupError
from kvtier_tools.bench.memory import worker_memory_bytes
from kvtier_tools.bench.plain import PlainModel
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.scratch import load_tokenizer, logbook_tokens, scratch_settings, show_problems
from kvtier_workers.checkpoint import find_model

PLAIN = "plain transformers"
COLD = "first sight of a prefix"
DEVICE = "same prefix, new question"
OTHER = "equal length, another start"
HOST = "same prefix, from host"
DISK = "same prefix, from disk after a restart"

_QUESTIONS = 3  # for each prefix, in the quick group
_BLOCK_SIZE = 32


@dataclass(frozen=True)
class PrefixOptions:
    model: str
    dtype: str
    prefix_tokens: int
    question_tokens: int
    repeats: int
    data_dir: Path | None


class _Run:
    def __init__(self, options: PrefixOptions, progress: Callable[[str], None]) -> None:
        folder = find_model(options.model)
        self._options = options
        self._progress = progress
        self._tokenizer = load_tokenizer(folder)
        self._plain = PlainModel(folder, options.dtype)
        self._questions = 0
        self.samples: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self.same_tokens = True
        if (length := options.prefix_tokens + options.question_tokens) > self._plain.context_tokens:
            raise SetupError(f"the prompt has {length} tokens; the context length is {self._plain.context_tokens}")

    def prompt(self, start: int, body: int) -> list[int]:
        """A prefix, told from all others by its first tokens, and a question that was never asked before."""
        self._questions += 1
        prefix = self._numbered(start, self._options.prefix_tokens, body)
        return prefix + self._numbered(self._questions, self._options.question_tokens, -self._questions)

    def _numbered(self, number: int, length: int, seed: int) -> list[int]:
        label: list[int] = self._tokenizer.encode(f"{number}: ", add_special_tokens=False)
        return (label + logbook_tokens(self._tokenizer, length, seed))[:length]

    def ask(self, client: Client, group: str, prompt: list[int]) -> int:
        started_at = time.perf_counter()
        answer = client.generate(prompt, max_tokens=1)
        self._record(group, started_at, answer.cache.by_tier)
        time.sleep(0.5)  # write-behind must not run into the next measurement, which may be the baseline's
        return answer.token_ids[0]

    def repeat(self, client: Client, index: int) -> None:
        prompt = self.prompt(2 * index, index)
        started_at = time.perf_counter()
        expected = self._plain.next_token(prompt)
        self._record(PLAIN, started_at, {})
        self.same_tokens &= self.ask(client, COLD, prompt) == expected
        for _ in range(_QUESTIONS):
            self.ask(client, DEVICE, self.prompt(2 * index, index))
        self.ask(client, OTHER, self.prompt(2 * index + 1, index))  # this fills the device pool
        self.ask(client, HOST, self.prompt(2 * index, index))

    def _record(self, group: str, started_at: float, by_tier: dict[str, int]) -> None:
        ttft_ms = (time.perf_counter() - started_at) * 1000
        self.samples[group].append({"ttft_ms": round(ttft_ms, 2), "by_tier": by_tier})
        self._progress(f"{group}: {ttft_ms:,.0f} ms")


def run_prefix(options: PrefixOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    run = _Run(options, progress)
    length = options.prefix_tokens + options.question_tokens + _BLOCK_SIZE
    budgets = {
        "device_cache": f"{length - _BLOCK_SIZE}tokens",
        "host_cache": f"{3 * length}tokens",
        "disk_cache": f"{3 * options.repeats * length}tokens",
    }
    with scratch_settings(
        options.data_dir, model=options.model, dtype=options.dtype, block_size=_BLOCK_SIZE, **budgets
    ) as settings:
        cluster = LocalCluster(settings, show_problems)
        with cluster, Client(cluster.grpc_address) as client:
            for index in range(options.repeats):
                run.repeat(client, index)
            memory_bytes = worker_memory_bytes(cluster.workers[0].pid)
        for index in range(options.repeats):
            _drop_from_page_cache(settings.data_dir)
            with cluster, Client(cluster.grpc_address) as client:
                run.ask(client, DISK, run.prompt(2 * index, index))
    medians = {group: statistics.median(s["ttft_ms"] for s in samples) for group, samples in run.samples.items()}
    groups = {
        group: {
            "median_ttft_ms": medians[group],
            "speedup": round(medians[COLD] / medians[group], 2),
            "samples": samples,
        }
        for group, samples in run.samples.items()
    }
    return {
        "options": {name: value for name, value in asdict(options).items() if name != "data_dir"},
        "groups": groups,
        "cold_over_plain": round(medians[COLD] / medians[PLAIN], 3),
        "same_tokens_as_plain": run.same_tokens,
        "worker_memory_bytes": memory_bytes,
    }


def _drop_from_page_cache(data_dir: Path) -> None:
    if hasattr(os, "posix_fadvise"):
        for path in data_dir.rglob("data.mdb"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
