"""This worker's share of the machine: device, threads, and the memory of both pools."""

import logging
import math
import os

import torch

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB, format_bytes
from kvtier.runtime.host_memory import map_host_file
from kvtier.runtime.process_memory import map_huge_pages
from kvtier.runtime.resources import usable_memory
from kvtier_workers.attention.batch import KvLayout
from kvtier_workers.engine.pinning import PinError, pin

log = logging.getLogger(__name__)

_CPU_POOL_BYTES = GIB
_MIN_HOST_SLOTS = 4
_VRAM_SHARE = 0.92  # the rest is for the CUDA context, library workspaces and fragmentation


def choose_device(name: str, local_index: int) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.removeprefix("cuda:")) if ":" in name else local_index % max(count, 1)
    if index >= count:
        raise SetupError(f"--device is {name}, but torch sees {count} CUDA devices")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[name]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def threads_for(cores: int, local_workers: int, local_index: int) -> int:
    """Torch threads that share a core spin for each other, and run several times slower."""
    return max(1, cores // local_workers + (local_index < cores % local_workers))


def vram_for_pool(free_bytes: int, total_bytes: int, own_bytes: int, step_bytes: int, sharers: int) -> int:
    """What is free, within this worker's share of the card, less the scratch memory of its largest step."""
    share = int(total_bytes * _VRAM_SHARE) // sharers - own_bytes
    margin = int(total_bytes * (1 - _VRAM_SHARE) / 2)
    return min(free_bytes - margin, share) - step_bytes


def auto_device_blocks(layout: KvLayout, device: torch.device, step_bytes: int, sharers: int) -> int:
    if device.type == "cpu":
        budget_bytes = min(_CPU_POOL_BYTES, usable_memory().free_bytes // 2)
    else:
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        budget_bytes = vram_for_pool(free_bytes, total_bytes, torch.cuda.memory_reserved(device), step_bytes, sharers)
    if budget_bytes < layout.block_bytes:
        raise SetupError(f"no room is left on {device} for a block; lower --max-batch-tokens or set --device-cache")
    return budget_bytes // layout.block_bytes


def allocate_device_pool(layout: KvLayout, blocks: int, device: torch.device) -> torch.Tensor:
    shape = (blocks, *layout.block_shape)
    size_bytes = blocks * layout.block_bytes
    if device.type == "cuda":
        try:
            return torch.empty(shape, dtype=layout.dtype, device=device)
        except torch.OutOfMemoryError:
            size, free = format_bytes(size_bytes), format_bytes(torch.cuda.mem_get_info(device)[0])
            raise SetupError(f"--device-cache is {size}, but only {free} of memory is free") from None
    check_memory("--device-cache", size_bytes)
    memory = map_huge_pages(size_bytes)
    # Zeroing puts every page in place now, so that no hit pays for page faults.
    return torch.frombuffer(memory, dtype=layout.dtype, count=math.prod(shape)).view(shape).zero_()


def attach_host_pool(
    fd: int, slots: int, block_bytes: int, device: torch.device, *, may_shrink: bool = False
) -> torch.Tensor:
    """With `may_shrink`, a pool that cannot be pinned is halved until it can, and so is its file."""
    if not slots:
        return torch.empty(0, block_bytes, dtype=torch.uint8)
    while True:
        try:
            return map_host_pool(fd, slots, block_bytes, device)
        except PinError:
            if not may_shrink or slots < 2 * _MIN_HOST_SLOTS:
                raise
        slots //= 2
        os.ftruncate(fd, slots * block_bytes)
        log.warning("CUDA cannot pin the host pool; trying %s", format_bytes(slots * block_bytes))


def map_host_pool(fd: int, slots: int, block_bytes: int, device: torch.device) -> torch.Tensor:
    """The host pool as [slot, byte], pinned on CUDA."""
    pool = torch.frombuffer(map_host_file(fd, slots * block_bytes), dtype=torch.uint8).view(slots, block_bytes)
    if device.type == "cuda":
        pin(pool)
    return pool


def check_memory(flag: str, size_bytes: int) -> None:
    usable_memory().require(flag, size_bytes)
