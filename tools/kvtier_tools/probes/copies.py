"""Blocks between the host pool and the device pool: through the engine's copier, and as one plain copy."""

import contextlib
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from kvtier.core.errors import SetupError
from kvtier.runtime.host_memory import create_host_file
from kvtier_tools.probes.disk import TIER, random_blocks
from kvtier_workers.attention.batch import KvLayout
from kvtier_workers.bridge.transfers import Copy
from kvtier_workers.engine import hardware, pinning
from kvtier_workers.engine.copiers import CpuCopier, CudaCopier, as_bytes

_POLL_S = 1e-5  # not 0: a thread that launches the copy needs the GIL

Direction = Literal["to_device", "to_host"]


@dataclass(frozen=True)
class Pools:
    device: torch.Tensor
    host: torch.Tensor
    copier: CpuCopier | CudaCopier


@contextlib.contextmanager
def attached_pools(layout: KvLayout, blocks: int, device: torch.device, host_fd: int, slots: int) -> Iterator[Pools]:
    """Both pools, made as a worker makes them."""
    pool = hardware.allocate_device_pool(layout, blocks, device)
    host = hardware.attach_host_pool(host_fd, slots, layout.block_bytes, device)
    try:
        yield Pools(pool, host, (CudaCopier if device.type == "cuda" else CpuCopier)(pool, host))
    finally:
        if device.type == "cuda":  # a worker never unpins; here the next pool may get the same addresses
            torch.cuda.synchronize()
            pinning.unpin(host)


@contextlib.contextmanager
def equal_pools(layout: KvLayout, blocks: int, device: torch.device) -> Iterator[Pools]:
    host_fd = create_host_file()
    try:
        os.ftruncate(host_fd, blocks * layout.block_bytes)
        with attached_pools(layout, blocks, device, host_fd, blocks) as pools:
            yield pools
    finally:
        os.close(host_fd)


def finish(copy: Copy) -> None:
    while not copy.query():
        time.sleep(_POLL_S)


def timed_s(work: Callable[[], object], device: torch.device) -> float:
    """From an idle device to an idle device."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    started_at = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started_at


def copy_samples_s(pools: Pools, direction: Direction, rounds: int) -> dict[str, list[float]]:
    """Times for one whole pool to reach the other. The copier's slots are shuffled on both sides."""
    host, device = pools.host, as_bytes(pools.device)
    up = direction == "to_device"
    source, target, start = (host, device, pools.copier.to_device) if up else (device, host, pools.copier.to_host)
    source.copy_(torch.from_numpy(random_blocks(*source.shape)))
    rng = random.Random(0)
    sources, targets = (rng.sample(range(len(host)), len(host)) for _ in range(2))
    copies: dict[str, Callable[[], object]] = {
        TIER: lambda: finish(start(sources, targets)),
        "plain copy, torch": lambda: target.copy_(source, non_blocking=True),
    }
    if not device.is_cuda:
        copies["plain copy, memcpy"] = lambda: np.copyto(target.numpy(), source.numpy())
    copies[TIER]()
    if not all(target[to].cpu().equal(source[slot].cpu()) for slot, to in zip(sources, targets, strict=True)):
        raise SetupError(f"a copy between the host pool and {device.device} changed the bytes")
    samples: dict[str, list[float]] = {name: [] for name in copies}
    for _ in range(1 + rounds):
        for name, copy in copies.items():
            samples[name].append(timed_s(copy, device.device))
    return {name: times[1:] for name, times in samples.items()}  # the first round warms up
