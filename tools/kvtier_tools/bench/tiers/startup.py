"""How long the tiers take to start on a full store, and the memory that they then hold."""

import json
import os
import random
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError
from kvtier.runtime.children import obey_parent
from kvtier_tools.bench.children import answering_child
from kvtier_tools.bench.report import progress
from kvtier_tools.probes.disk import random_blocks
from kvtier_tools.probes.driver import TierDriver, TierPlan, chain
from kvtier_tools.probes.folders import drop_page_cache, require_space
from kvtier_tools.probes.process import worker_memory_bytes

BLOCK_BYTES = 1024

_CHAIN_BLOCKS = (16, 256)  # prompts of 512 to 8,192 tokens
_BATCH_BLOCKS = 4096
_PROGRESS_BLOCKS = 100_000
_FILLED = "filled"


def _store_plan(blocks: int, batch_blocks: int = 1) -> TierPlan:
    return TierPlan(BLOCK_BYTES, batch_blocks, blocks)


def measure_startup(parent: Path, blocks: int, rounds: int) -> list[dict[str, Any]]:
    """For a store of a tenth of `blocks`, and one of all. Stores that an earlier run left in `parent` are reused."""
    stores = {count: parent / f"kvtier-startup-{count}" for count in (blocks // 10, blocks)}
    missing = {count: folder for count, folder in stores.items() if not (folder / _FILLED).exists()}
    require_space([parent], sum(_store_plan(count).disk_bytes() for count in missing))
    for count, folder in missing.items():
        _fill(folder, count)
    samples: dict[int, list[dict[str, Any]]] = {count: [] for count in stores}
    for number in range(rounds):
        for count, folder in stores.items():
            samples[count].append(sample := _start_in_fresh_process(folder, count))
            progress(f"start-up, round {number + 1} of {rounds}: {count:,} blocks in {sample['ready_s']:.2f} s")
    return [_summary(count, starts) for count, starts in samples.items()]


def _summary(blocks: int, samples: list[dict[str, Any]]) -> dict[str, Any]:
    memory = [sample["memory_bytes"] for sample in samples]
    return {
        "blocks": blocks,
        "ready_s": statistics.median(sample["ready_s"] for sample in samples),
        "memory_bytes": statistics.median_low(memory) if all(memory) else None,
        "samples": samples,
    }


def _fill(folder: Path, count: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
    longest = _CHAIN_BLOCKS[1]
    rng, data = random.Random(0), random_blocks(longest, BLOCK_BYTES)
    progress(f"start-up: filling a store of {count:,} blocks")
    with TierDriver([folder], _store_plan(count, _BATCH_BLOCKS)) as driver:
        driver.start()
        offered = written = 0
        while offered < count:
            length = min(rng.randint(*_CHAIN_BLOCKS), count - offered)
            driver.host[driver.offer(chain(offered, length))] = data[:length]
            offered += length
            if offered == count or offered - written + longest > _BATCH_BLOCKS:
                driver.release()
                if offered // _PROGRESS_BLOCKS > written // _PROGRESS_BLOCKS:
                    progress(f"start-up: {offered:,} of {count:,} blocks are written")
                written = offered
        driver.expect_on_disk(count)
    (folder / _FILLED).touch()


def _start_in_fresh_process(folder: Path, count: int) -> dict[str, Any]:
    cached_share = drop_page_cache([folder])
    with answering_child(f"the process that started the tiers on {folder}", __name__, folder, count) as sample:
        if "error" in sample:
            raise SetupError(f"{sample['error']}; delete {folder} to have it filled again")
        return dict(sample, cached_share=cached_share)


def _start(folder: Path, blocks: int) -> dict[str, Any]:
    with TierDriver([folder], _store_plan(blocks)) as driver:
        started_at = time.perf_counter()
        driver.start()
        driver.expect_on_disk(blocks)
        ready_s = time.perf_counter() - started_at
        return {"ready_s": ready_s, "memory_bytes": worker_memory_bytes(os.getpid())}


if __name__ == "__main__":
    obey_parent()
    try:
        answer = _start(Path(sys.argv[1]), int(sys.argv[2]))
    except SetupError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
