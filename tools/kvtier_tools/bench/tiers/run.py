"""`kvtier bench tiers`: each tier beside its hardware, as ratios within one run. Only some parts import torch."""

import contextlib
import os
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError, quoted
from kvtier.core.units import MIB
from kvtier.runtime.file_systems import file_system_type
from kvtier_tools.bench.options import TIERS_PARTS, TiersOptions
from kvtier_tools.bench.report import progress
from kvtier_tools.bench.tiers.lmcache import LMCACHE, lmcache_peer
from kvtier_tools.bench.tiers.startup import measure_startup
from kvtier_tools.probes.disk import (
    ENCRYPTED,
    PLAIN,
    TIER,
    MakeTrip,
    Trip,
    disk_trips,
    random_blocks,
    tier_and_plain,
    tier_trip,
)
from kvtier_tools.probes.driver import TierPlan
from kvtier_tools.probes.folders import disk_caveats, require_memory, require_space, scratch_folders
from kvtier_workers.checkpoint import find_model

BLOCK_BYTES = 2 * MIB

_COPIES_A_ROUND = 3  # a copy is over in milliseconds


def run_tiers(options: TiersOptions) -> dict[str, Any]:
    measures = {"disk": _disk, "copy": _copy, "compression": _compression, "startup": _startup}
    measures |= {"encryption": _encryption, "encrypted-hit": _encrypted_hit}
    names = [name.strip() for name in options.parts.split(",")]
    if unknown := [name for name in names if name not in TIERS_PARTS]:
        raise SetupError(f"--parts has {quoted(unknown[0])}; choose from {', '.join(TIERS_PARTS)}")
    if {"compression", "encrypted-hit"} & set(names):
        find_model(options.model)  # a wrong name should not cost the parts before it
    folder = (options.data_dir or Path(tempfile.gettempdir())).absolute()
    parts = {name: measures[name](options, folder) for name in TIERS_PARTS if name in names}
    return {
        "file_system": file_system_type(folder),
        **parts,
        "ratios": dict(ratios(parts)),
        "notes": list(dict.fromkeys(note for part in parts.values() for note in part.pop("notes", ()))),
    }


def ratios(parts: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Each figure over its baseline. A rival counts at its best setting, chosen anew for each comparison."""

    def over(rival: str, ours: dict[str, Any], theirs: dict[str, Any] | None = None) -> float:
        best = max(speed["bytes_per_s"] for name, speed in (theirs or ours).items() if name.startswith(rival))
        return float(ours[TIER]["bytes_per_s"] / best)

    if disk := parts.get("disk"):
        yield "disk write / plain file with fsync", over(PLAIN, disk["write"])
        yield "disk read / plain file", over(PLAIN, disk["read"])
        if disk["lmcache_version"]:
            yield "disk write / LMCache with a sync", over(LMCACHE, disk["write"])
            yield "disk write / LMCache as it is, not durable", over(LMCACHE, disk["write"], disk["unsynced_write"])
            yield "disk read / LMCache", over(LMCACHE, disk["read"])
    if "copy" in parts:
        yield "host to device / plain copy", over("plain", parts["copy"]["to_device"])
    if "compression" in parts:
        yield "compression of bf16 KV, bit-exact", parts["compression"]["ratio"]
    if "startup" in parts:
        small, large = parts["startup"]["stores"]
        yield "start-up time / that of a tenth", large["ready_s"] / small["ready_s"]
        if large["memory_bytes"] and small["memory_bytes"]:
            yield "start-up memory / that of a tenth", large["memory_bytes"] / small["memory_bytes"]
    for kind in ("write", "read") if "encryption" in parts else ():
        plain, encrypted = (parts["encryption"][kind][name]["bytes_per_s"] for name in (TIER, ENCRYPTED))
        yield f"encrypted disk {kind} / unencrypted", encrypted / plain
    if "encrypted-hit" in parts:
        plain, encrypted = (parts["encrypted-hit"]["groups"][name]["median_ttft_ms"] for name in (TIER, ENCRYPTED))
        yield "TTFT of an encrypted disk hit / unencrypted", encrypted / plain


def _speed(size_bytes: int, samples_s: list[float]) -> dict[str, Any]:
    return {"bytes_per_s": size_bytes / statistics.median(samples_s), "samples_s": samples_s}


def _disk(options: TiersOptions, folder: Path) -> dict[str, Any]:
    _require_room(options, folder, copies=8 if options.lmcache else 5)
    contenders = tier_and_plain(random_blocks(options.blocks, BLOCK_BYTES))
    version = None
    with contextlib.ExitStack() as stack:
        parents = stack.enter_context(scratch_folders([folder]))
        if options.lmcache:
            progress("disk: starting LMCache")
            peer = stack.enter_context(lmcache_peer(options.lmcache, options.blocks, BLOCK_BYTES))
            contenders |= peer.contenders(parents[0])
            version = peer.version
        return _compare(contenders, options, parents) | {"lmcache_version": version}


def _encryption(options: TiersOptions, folder: Path) -> dict[str, Any]:
    _require_room(options, folder, copies=5)
    trip = partial(tier_trip, random_blocks(options.blocks, BLOCK_BYTES))
    with scratch_folders([folder]) as parents:
        return _compare({TIER: trip, ENCRYPTED: partial(trip, encrypted=True)}, options, parents)


def _encrypted_hit(options: TiersOptions, folder: Path) -> dict[str, Any]:
    from kvtier_tools.bench.tiers.encrypted_hit import measure_hits

    return measure_hits(options, folder)


def _require_room(options: TiersOptions, folder: Path, copies: int) -> None:
    require_space([folder], TierPlan(BLOCK_BYTES, options.blocks, options.blocks).disk_bytes())
    require_memory(options.blocks * BLOCK_BYTES * copies)


def _compare(contenders: dict[str, MakeTrip], options: TiersOptions, parents: list[Path]) -> dict[str, Any]:
    size_bytes = options.blocks * BLOCK_BYTES
    contenders = {name: partial(_on_quiet_disk, name, contender) for name, contender in contenders.items()}
    trips = disk_trips(contenders, parents, range(options.rounds))
    cached_shares = {name: max(trip.cached_share for trip in made) for name, made in trips.items()}
    return {
        "size_bytes": size_bytes,
        "write": {name: _speed(size_bytes, [trip.write_s for trip in made]) for name, made in trips.items()},
        "unsynced_write": {
            name: _speed(size_bytes, samples)
            for name, made in trips.items()
            if (samples := [trip.unsynced_write_s for trip in made if trip.unsynced_write_s])
        },
        "read": {name: _speed(size_bytes, [trip.read_s for trip in made]) for name, made in trips.items()},
        "cached_share": cached_shares,
        "notes": disk_caveats([parents[0].parent], max(cached_shares.values())),
    }


def _on_quiet_disk(name: str, contender: MakeTrip, folders: list[Path]) -> Trip:
    progress(f"disk: {name}")
    os.sync()  # so that nobody pays for deleting the files of the one before
    return contender(folders)


def _copy(options: TiersOptions, folder: Path) -> dict[str, Any]:
    progress("copy: host to device")
    import torch

    from kvtier_tools.probes.copies import copy_samples_s, equal_pools, worker_device
    from kvtier_workers.attention.batch import KvLayout

    size_bytes, device = options.blocks * BLOCK_BYTES, worker_device()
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


def _compression(options: TiersOptions, folder: Path) -> dict[str, Any]:
    progress(f"compression: running {options.model} in bfloat16")
    from kvtier_tools.bench.tiers.compression import measure_compression
    from kvtier_tools.probes.copies import worker_device

    with scratch_folders([folder]) as (scratch,):
        return measure_compression(find_model(options.model), worker_device(), scratch)


def _startup(options: TiersOptions, folder: Path) -> dict[str, Any]:
    kept = options.keep_stores.absolute() if options.keep_stores else None
    with scratch_folders([kept or folder]) as (scratch,):
        stores = measure_startup(kept or scratch, options.startup_blocks, options.rounds)
    cached_share = max(sample["cached_share"] for store in stores for sample in store["samples"])
    return {"stores": stores, "notes": disk_caveats([kept or folder], cached_share)}
