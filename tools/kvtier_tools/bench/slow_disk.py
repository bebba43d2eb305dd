"""`kvtier bench slow-disk`: time to first token for a prefix on a disk far slower than recomputing, against cold."""

import contextlib
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import psutil

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier_tools.bench.local import BLOCK_SIZE, blocks_for, budgets, own_cluster, settle
from kvtier_tools.bench.options import SlowDiskOptions
from kvtier_tools.bench.prompts import QUESTION_TOKENS, Prompts
from kvtier_tools.bench.report import progress
from kvtier_tools.bench.samples import TtftSample, first_token, summary
from kvtier_tools.probes.process import cpu_s

_SLOWDOWN = 10  # loading a whole prefix would take so many times as long as recomputing it
COLD, FREE, THROTTLED = "cold", "on disk", "on the throttled disk"
_WARM_UP_TOKENS = 31
_DISK_MODULE = "kvtier.disk_process.process"
_TICK_S = 0.02
_SLICE_S = 0.0002  # short, so that blocks trickle in, as from a slow disk, and do not come in bursts


def run_slow_disk(options: SlowDiskOptions) -> dict[str, Any]:
    """The device and host pools hold one prompt, so every request leaves all earlier prefixes on the disk alone."""
    prompts = Prompts(options.model)
    prefixes = [prompts.prefix(options.prefix_tokens) for _ in range(options.repeats + 1)]
    length = options.prefix_tokens + QUESTION_TOKENS
    blocks = blocks_for(length)
    settings = budgets(device=blocks, host=length // BLOCK_SIZE, disk=2 * len(prefixes) * blocks)
    samples: defaultdict[str, list[TtftSample]] = defaultdict(list)
    with own_cluster(options, **settings) as cluster, Client(cluster.grpc_address) as client:

        def ask(group: str, prefix: list[int]) -> TtftSample:
            _, sample = first_token(client, prefix + prompts.question())
            samples[group].append(sample)
            progress(f"{group}: {sample.ttft_ms:,.0f} ms, {sample.by_tier['disk']:,} tokens from disk")
            return sample

        client.generate(prompts.prefix(_WARM_UP_TOKENS), max_tokens=1, cache_mode="off")
        for prefix in prefixes[:2]:
            ask(COLD, prefix)
            settle()
        settle()  # no write may count as the cost of reading
        disk = _disk_process(cluster.workers[0].pid)
        before_s = cpu_s(disk)
        if not (loaded_tokens := ask(FREE, prefixes[0]).by_tier["disk"]):
            raise SetupError("even unthrottled, the worker loaded nothing from disk; give a larger model or prefix")
        load_cpu_s = (cpu_s(disk) - before_s) * options.prefix_tokens / loaded_tokens
        cpu_share = load_cpu_s / (_SLOWDOWN * statistics.fmean(sample.ttft_ms for sample in samples[COLD]) / 1000)
        for repeat in range(options.repeats):
            if repeat:
                ask(COLD, prefixes[repeat + 1])
            settle()
            with throttled(_disk_process(cluster.workers[0].pid), cpu_share):
                ask(THROTTLED, prefixes[1 - repeat % 2])
            settle()
    groups = {group: summary(values) for group, values in samples.items()}
    cold_ms = groups[COLD]["median_ttft_ms"]
    tokens_per_ms = max(sample.by_tier["disk"] / sample.ttft_ms for sample in samples[THROTTLED])
    return {
        "intended_disk_over_recompute": 1 / _SLOWDOWN,
        "disk_over_recompute": round(tokens_per_ms * cold_ms / length, 3),
        "disk_cpu_share": cpu_share,
        "groups": groups,
        "median_over_cold": round(groups[THROTTLED]["median_ttft_ms"] / cold_ms, 3),
        "worst_over_cold": round(max(sample.ttft_ms for sample in samples[THROTTLED]) / cold_ms, 3),
    }


def _disk_process(worker_pid: int) -> psutil.Process:
    for child in psutil.Process(worker_pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if _DISK_MODULE in child.cmdline():
                return child
    raise SetupError("the worker has no disk process; its log says why")


@contextlib.contextmanager
def throttled(process: psutil.Process, cpu_share: float) -> Iterator[None]:
    """Stops a process, and continues it for a moment whenever it has had less than `cpu_share` of a core so far."""
    done = threading.Event()

    def ration() -> None:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):  # the worker may end a process that is so slow
            started_at, used_s = time.monotonic(), cpu_s(process)
            while not done.wait(_TICK_S):
                if cpu_s(process) - used_s < cpu_share * (time.monotonic() - started_at):
                    process.resume()
                    time.sleep(_SLICE_S)
                    process.suspend()

    thread = threading.Thread(target=ration, name="throttle")
    thread.start()
    try:
        process.suspend()
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
