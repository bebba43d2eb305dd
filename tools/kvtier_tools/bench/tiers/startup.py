"""How long the tiers take to start on a full store, and the memory that they then hold."""

import json
import random
import shutil
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError
from kvtier.runtime.children import module_command
from kvtier_tools.bench.tiers.driver import TierDriver, TierPlan, chain
from kvtier_tools.bench.tiers.folders import drop_page_cache, require_space
from kvtier_tools.probes.disk import random_blocks

BLOCK_BYTES = 1024

_CHAIN_BLOCKS = (16, 256)  # prompts of 512 to 8,192 tokens
_BATCH_BLOCKS = 4096
_PROGRESS_BLOCKS = 100_000
_FILLED = "filled"


def store_plan(blocks: int, batch_blocks: int = 1) -> TierPlan:
    return TierPlan(BLOCK_BYTES, batch_blocks, blocks)


def measure_startup(parent: Path, blocks: int, rounds: int, progress: Callable[[str], None]) -> list[dict[str, Any]]:
    """For a store of a tenth of `blocks`, and one of all. Stores that an earlier run left in `parent` are reused."""
    stores = {count: parent / f"kvtier-startup-{count}" for count in (blocks // 10, blocks)}
    missing = {count: folder for count, folder in stores.items() if not (folder / _FILLED).exists()}
    require_space([parent], sum(store_plan(count).disk_bytes() for count in missing))
    for count, folder in missing.items():
        _fill(folder, count, progress)
    samples: dict[int, list[dict[str, Any]]] = {count: [] for count in stores}
    for number in range(rounds):
        for count, folder in stores.items():
            samples[count].append(sample := _start(folder, count))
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


def _fill(folder: Path, count: int, progress: Callable[[str], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
    longest = _CHAIN_BLOCKS[1]
    rng, data = random.Random(0), random_blocks(longest, BLOCK_BYTES)
    progress(f"start-up: filling a store of {count:,} blocks")
    with TierDriver([folder], store_plan(count, _BATCH_BLOCKS)) as driver:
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


def _start(folder: Path, count: int) -> dict[str, Any]:
    cached_share = drop_page_cache([folder])
    command = module_command("kvtier_tools.bench.tiers.startup_process", folder, count)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        answer = process.stdout.read()
    if not answer:
        raise SetupError(f"the process that started the tiers on {folder} ended with status {process.returncode}")
    sample: dict[str, Any] = json.loads(answer)
    if "error" in sample:
        raise SetupError(f"{sample['error']}; delete {folder} to have it filled again")
    return sample | {"cached_share": cached_share}
