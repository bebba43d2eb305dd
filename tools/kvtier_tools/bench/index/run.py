"""The router's index at the size of a large fleet: memory, lookups, events and a snapshot, each against its target."""

import random
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import psutil
import uvloop

from kvtier.core.blocks import Tier
from kvtier.core.keys import KEY_BYTES
from kvtier_router.index.index import Index, Mirror
from kvtier_router.index.removals import RemovalHistory
from kvtier_tools.bench.index.lookups import measure_lookups
from kvtier_tools.bench.index.watch import measure_events, measure_snapshot

_BATCH_KEYS = 1024
_LOOKUP_P99_MS = 1.0
_EVENTS_PER_S = 300_000
_ENTRY_BYTES = 120
_STALL_MS = 20.0


@dataclass(frozen=True)
class IndexOptions:
    workers: int
    entries: int
    prompt_blocks: int
    lookups: int
    events: int
    snapshot_blocks: int


def run_index_bench(options: IndexOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    result: dict[str, Any] = {"options": asdict(options)}
    process, index = psutil.Process(), Index()
    before_bytes = process.memory_info().rss
    mirrors = [index.mirror() for _ in range(options.workers)]
    result["entry_bytes"] = {}
    for generation, stage in enumerate(["filled", "after churn"]):
        progress(f"{options.entries:,} entries: {stage}")
        _renew(mirrors, options.entries, generation)
        result["entry_bytes"][stage] = round((process.memory_info().rss - before_bytes) / sum(map(len, mirrors)), 1)
    result["entries"] = sum(map(len, mirrors))
    result["lookups"] = measure_lookups(index, mirrors, options.prompt_blocks, options.lookups, progress)
    progress("events")
    index.history = RemovalHistory(time.monotonic)
    result["events"] = uvloop.run(measure_events(mirrors, options.events))
    progress("snapshot")
    result["snapshot"] = uvloop.run(measure_snapshot(index, mirrors, options.prompt_blocks, options.snapshot_blocks))
    return result | {"targets": _targets(result)}


def _renew(mirrors: list[Mirror], entries: int, generation: int) -> None:
    """Add as many keys, all unique, and remove those of the generation before in step."""
    new, old = random.Random(f"entries {generation}"), random.Random(f"entries {generation - 1}")
    batch = min(_BATCH_KEYS, max(1, entries // len(mirrors)))
    for number, start in enumerate(range(0, entries, batch)):
        mirror, size_bytes = mirrors[number % len(mirrors)], min(batch, entries - start) * KEY_BYTES
        mirror.apply(new.randbytes(size_bytes), Tier.DISK)
        if generation:
            mirror.apply(old.randbytes(size_bytes), 0)


def _targets(result: dict[str, Any]) -> list[dict[str, Any]]:
    """Each is judged by its worst case."""
    upper_bounds = [
        ("lookup, p99", max(case["p99_ms"] for case in result["lookups"]), _LOOKUP_P99_MS, "ms"),
        ("memory for an entry", max(result["entry_bytes"].values()), _ENTRY_BYTES, "bytes"),
        ("longest stall in a snapshot", result["snapshot"]["longest_stall_ms"], _STALL_MS, "ms"),
    ]
    rate = min(case["blocks_per_s"] for case in result["events"])
    return [
        *(
            {"name": n, "value": v, "unit": unit, "at_most": most, "met": v <= most}
            for n, v, most, unit in upper_bounds
        ),
        {
            "name": "block events",
            "value": rate,
            "unit": "a second",
            "at_least": _EVENTS_PER_S,
            "met": rate >= _EVENTS_PER_S,
        },
    ]
