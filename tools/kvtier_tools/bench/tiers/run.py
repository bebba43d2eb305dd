"""`kvtier bench tiers`: each tier beside its hardware, as ratios within one run. Only some parts import torch."""

import contextlib
import os
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kvtier.core.units import MIB
from kvtier.runtime.file_systems import file_system_type
from kvtier.runtime.resources import usable_cores
from kvtier_tools.bench.tiers.driver import TierPlan
from kvtier_tools.bench.tiers.folders import disk_caveats, require_memory, require_space, scratch_folders
from kvtier_tools.bench.tiers.lmcache import lmcache_peer
from kvtier_tools.bench.tiers.startup import measure_startup
from kvtier_tools.bench.tiers.targets import targets
from kvtier_tools.probes.disk import PLAIN, TIER, Contender, Trip, plain_trip, random_blocks, run_round, tier_trip
from kvtier_workers.checkpoint import find_model

BLOCK_BYTES = 2 * MIB

_COPIES_A_ROUND = 3  # a copy is over in milliseconds

Progress = Callable[[str], None]


@dataclass(frozen=True)
class TiersOptions:
    parts: list[str]
    folder: Path
    blocks: int
    rounds: int
    lmcache: Path | None
    model: str
    startup_blocks: int
    stores: Path | None


def run_tiers(options: TiersOptions, progress: Progress) -> dict[str, Any]:
    measures = {"disk": _disk, "copy": _copy, "compression": _compression, "startup": _startup}
    if "compression" in options.parts:
        find_model(options.model)  # a wrong name should not cost the parts before it
    parts = {name: measures[name](options, progress) for name in options.parts}
    return {
        "options": {name: str(value) if isinstance(value, Path) else value for name, value in asdict(options).items()},
        "file_system": file_system_type(options.folder),
        **parts,
        "targets": targets(parts),
        "notes": list(dict.fromkeys(note for part in parts.values() for note in part.pop("notes", ()))),
    }


def _speed(size_bytes: int, samples_s: list[float]) -> dict[str, Any]:
    return {"bytes_per_s": size_bytes / statistics.median(samples_s), "samples_s": samples_s}


def _disk(options: TiersOptions, progress: Progress) -> dict[str, Any]:
    size_bytes = options.blocks * BLOCK_BYTES
    require_space([options.folder], TierPlan(BLOCK_BYTES, options.blocks, options.blocks).disk_bytes())
    require_memory(size_bytes * (8 if options.lmcache else 5))
    data = random_blocks(options.blocks, BLOCK_BYTES)
    contenders: dict[str, Contender] = {TIER: partial(tier_trip, data), PLAIN: partial(plain_trip, data)}
    version = None
    with contextlib.ExitStack() as stack:
        parents = stack.enter_context(scratch_folders([options.folder]))
        if options.lmcache:
            progress("disk: starting LMCache")
            peer = stack.enter_context(lmcache_peer(options.lmcache, options.blocks, BLOCK_BYTES))
            contenders |= peer.contenders(parents[0])
            version = peer.version
        contenders = {name: partial(_on_quiet_disk, contender) for name, contender in contenders.items()}
        rounds = []
        for number in range(options.rounds):
            progress(f"disk: round {number + 1} of {options.rounds}")
            rounds.append(run_round(contenders, parents, number))
    trips = {name: [trips[name] for trips in rounds] for name in contenders}
    cached_shares = {name: max(trip.cached_share for trip in made) for name, made in trips.items()}
    return {
        "size_bytes": size_bytes,
        "lmcache_version": version,
        "write": {name: _speed(size_bytes, [trip.write_s for trip in made]) for name, made in trips.items()},
        "unsynced_write": {
            name: _speed(size_bytes, samples)
            for name, made in trips.items()
            if (samples := [trip.unsynced_write_s for trip in made if trip.unsynced_write_s])
        },
        "read": {name: _speed(size_bytes, [trip.read_s for trip in made]) for name, made in trips.items()},
        "cached_share": cached_shares,
        "notes": disk_caveats([options.folder], max(cached_shares.values())),
    }


def _on_quiet_disk(contender: Contender, folders: list[Path]) -> Trip:
    os.sync()  # so that nobody pays for deleting the files of the one before
    return contender(folders)


def _engine_device() -> Any:
    """The device and the threads that a worker would take."""
    import torch

    from kvtier_workers.engine import hardware

    torch.set_num_threads(usable_cores())
    return hardware.choose_device("auto", 0)


def _copy(options: TiersOptions, progress: Progress) -> dict[str, Any]:
    progress("copy: host to device")
    import torch

    from kvtier_tools.probes.copies import copy_samples_s, equal_pools
    from kvtier_workers.attention.batch import KvLayout

    size_bytes, device = options.blocks * BLOCK_BYTES, _engine_device()
    require_memory(3 * size_bytes)
    layout = KvLayout(layers=16, kv_heads=8, block_size=32, head_dim=128, dtype=torch.bfloat16)
    assert layout.block_bytes == BLOCK_BYTES
    with equal_pools(layout, options.blocks, device) as pools:
        samples = copy_samples_s(pools, "to_device", options.rounds * _COPIES_A_ROUND)
    return {
        "size_bytes": size_bytes,
        "device": str(device),
        "to_device": {name: _speed(size_bytes, times) for name, times in samples.items()},
        "notes": [] if device.type == "cuda" else ["There is no GPU, so host to device is a copy within memory."],
    }


def _compression(options: TiersOptions, progress: Progress) -> dict[str, Any]:
    progress(f"compression: running {options.model} in bfloat16")
    from kvtier_tools.bench.tiers.compression import measure_compression

    with scratch_folders([options.folder]) as (scratch,):
        return measure_compression(find_model(options.model), _engine_device(), scratch)


def _startup(options: TiersOptions, progress: Progress) -> dict[str, Any]:
    with scratch_folders([options.stores or options.folder]) as (scratch,):
        stores = measure_startup(options.stores or scratch, options.startup_blocks, options.rounds, progress)
    cached_share = max(sample["cached_share"] for store in stores for sample in store["samples"])
    return {"stores": stores, "notes": disk_caveats([options.stores or options.folder], cached_share)}
