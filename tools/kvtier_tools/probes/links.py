"""The speed of the host tier and of the disk tier, at a model's block size."""

import statistics
import time
from functools import partial
from pathlib import Path

import torch

from kvtier_tools.bench.tiers.folders import scratch_folders
from kvtier_tools.probes.copies import Direction, copy_samples_s, equal_pools, finish, timed_s
from kvtier_tools.probes.disk import (
    PLAIN,
    TIER,
    Contender,
    plain_trip,
    random_blocks,
    run_round,
    tier_latency_s,
    tier_trip,
)
from kvtier_tools.probes.profile import Link
from kvtier_workers.attention.batch import KvLayout

_COPY_ROUNDS = 7
_DISK_ROUNDS = 3
_DISK_ROUNDS_S = 6.0  # no further round begins after this
_LATENCY_BLOCKS = 32


def measure_host(layout: KvLayout, blocks: int, device: torch.device) -> Link:
    with equal_pools(layout, blocks, device) as pools:

        def bytes_per_s(direction: Direction) -> tuple[float, float]:
            samples = copy_samples_s(pools, direction, _COPY_ROUNDS)
            speeds = {name: pools.host.nbytes / statistics.median(times) for name, times in samples.items()}
            return speeds.pop(TIER), max(speeds.values())

        def load(slot: int) -> None:
            finish(pools.copier.to_device([slot], [slot]))

        read, write = bytes_per_s("to_device"), bytes_per_s("to_host")
        latencies_s = [timed_s(partial(load, slot), device) for slot in range(min(blocks, _LATENCY_BLOCKS))]
    return Link(statistics.median(latencies_s), *read, *write)


def measure_disk(block_bytes: int, blocks: int, parents: list[Path]) -> tuple[Link, float]:
    """The link, and the largest share of the files that stayed in the page cache."""
    data = random_blocks(blocks, block_bytes)
    contenders: dict[str, Contender] = {TIER: partial(tier_trip, data), PLAIN: partial(plain_trip, data)}
    deadline = time.monotonic() + _DISK_ROUNDS_S
    rounds = [run_round(contenders, parents, 0)]
    while len(rounds) < _DISK_ROUNDS and time.monotonic() < deadline:
        rounds.append(run_round(contenders, parents, len(rounds)))
    read = [data.nbytes / statistics.median(trips[name].read_s for trips in rounds) for name in (TIER, PLAIN)]
    write = [data.nbytes / statistics.median(trips[name].write_s for trips in rounds) for name in (TIER, PLAIN)]
    with scratch_folders(parents) as folders:
        latency_s = tier_latency_s(data[:_LATENCY_BLOCKS], folders)
    cached_share = max(trip.cached_share for trips in rounds for trip in trips.values())
    return Link(latency_s, *read, *write), cached_share
