"""What must be right on this machine. Each check returns what it saw, or raises."""

import logging.handlers
import platform
from pathlib import Path

import torch

from kvtier.core.blocks import Tier
from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes
from kvtier_tools.bench.tiers.driver import TierDriver, TierPlan, chain
from kvtier_tools.probes.copies import attached_pools, equal_pools, finish
from kvtier_workers.attention.batch import Backend, KvLayout
from kvtier_workers.attention.choice import choose_backend
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.reference import TOLERANCE, worst_error
from kvtier_workers.engine.copiers import as_bytes

_TRIP_BLOCKS = 4


def check_device(device: torch.device, dtype: torch.dtype) -> str:
    ones = torch.ones(64, 64, dtype=dtype, device=device)
    if not bool((ones @ ones == 64).all()):
        raise SetupError(f"a matrix product on {device} is wrong")
    if device.type == "cpu":
        return f"CPU, {platform.machine()}, {torch.get_num_threads()} threads; torch {torch.__version__}"
    free, total = map(format_bytes, torch.cuda.mem_get_info(device))
    return f"{torch.cuda.get_device_name(device)}, {free} of {total} free; torch {torch.__version__}"


def worker_backend(layout: KvLayout, heads: int, device: torch.device) -> tuple[Backend, str]:
    """The attention that a worker would choose, and what it would log about that."""
    log, handler = logging.getLogger(choose_backend.__module__), logging.handlers.BufferingHandler(capacity=100)
    log.addHandler(handler)
    try:
        return choose_backend(layout, heads, device), " ".join(record.getMessage() for record in handler.buffer)
    finally:
        log.removeHandler(handler)


def check_attention(backend: Backend, logged: str, layout: KvLayout, heads: int, device: torch.device) -> str:
    if device.type == "cuda" and backend is gathered_attention:
        raise SetupError(logged or "the Triton kernel failed its check")
    name, allowed = backend.__name__.replace("_", " "), TOLERANCE[layout.dtype]
    error = worst_error(backend, layout, heads, device, None)
    seen = f"{name}: {error:.0e} from the reference, limit {allowed:.0e}"
    if not error <= allowed:
        raise SetupError(seen)
    return seen


def check_pinning(layout: KvLayout, blocks: int, device: torch.device) -> str:
    with equal_pools(layout, blocks, device) as pools:
        if not pools.host.is_pinned():
            raise SetupError("CUDA accepted the host pool, but does not treat it as pinned")
        return f"{format_bytes(pools.host.nbytes)} of shared memory, pinned in place"


def check_round_trip(tier: Tier, layout: KvLayout, device: torch.device, folders: list[Path]) -> str:
    """From the device down to `tier`, and back into other slots."""
    disk_blocks = _TRIP_BLOCKS if tier is Tier.DISK else 0
    plan = TierPlan(layout.block_bytes, _TRIP_BLOCKS, disk_blocks, layout.dtype.itemsize, compression="on")
    blocks = chain(0, _TRIP_BLOCKS)
    sources, targets = list(range(0, 2 * _TRIP_BLOCKS, 2)), list(range(2 * _TRIP_BLOCKS - 1, 0, -2))
    with (
        TierDriver(folders, plan) as driver,
        attached_pools(layout, 2 * _TRIP_BLOCKS, device, driver.host_fd, plan.host_slots) as pools,
    ):
        sent = as_bytes(pools.device.normal_())[sources]
        driver.start()
        finish(pools.copier.to_host(sources, driver.offer(blocks)))
        driver.release()
        if tier is Tier.DISK:
            driver.restart_cold()
        finish(pools.copier.to_device(driver.fetch(blocks, tier), targets))
        if not as_bytes(pools.device)[targets].equal(sent):
            raise SetupError(f"the blocks that came back from the {tier.name.lower()} tier are not those that went")
    return f"{_TRIP_BLOCKS} blocks came back bit for bit{', after a restart' if tier is Tier.DISK else ''}"
