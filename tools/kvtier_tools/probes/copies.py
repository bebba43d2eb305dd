"""Blocks between the host pool and the device pool: through the engine's copier, and as one plain copy."""

import contextlib
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch

from kvtier.core.errors import SetupError
from kvtier.runtime.host_memory import create_host_file
from kvtier.runtime.resources import usable_cores
from kvtier_tools.probes.disk import TIER, random_blocks
from kvtier_tools.probes.profile import TierSpeeds
from kvtier_workers.attention.batch import KvLayout
from kvtier_workers.bridge.transfers import Copy
from kvtier_workers.engine import hardware, pinning
from kvtier_workers.engine.copiers import CpuCopier, CudaCopier, as_bytes

_POLL_S = 1e-5  # not 0: a thread that launches the copy needs the GIL

Direction = Literal["to_device", "to_host"]
_COPY_ROUNDS = 7
_LATENCY_BLOCKS = 32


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


def worker_device(name: str = "auto") -> torch.device:
    """The device that a worker would take. This process also gets a worker's threads."""
    torch.set_num_threads(usable_cores())
    return hardware.choose_device(name, 0)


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
    finish(start(sources, targets))
    if not all(target[to].cpu().equal(source[slot].cpu()) for slot, to in zip(sources, targets, strict=True)):
        raise SetupError(f"a copy between the host pool and {device.device} changed the bytes")
    return time_copies(partial(start, sources, targets), source, target, rounds)[0]


def time_copies(
    start: Callable[[], Copy], source: torch.Tensor, target: torch.Tensor, rounds: int
) -> tuple[dict[str, list[float]], list[float]]:
    """A copier's times beside those of plain copies, and its launches, which the model's thread pays."""
    device, launches_s = source.device if source.is_cuda else target.device, []

    def own() -> None:
        started_at = time.perf_counter()
        running = start()
        launches_s.append(time.perf_counter() - started_at)
        finish(running)

    copies: dict[str, Callable[[], object]] = {TIER: own}
    copies["plain copy, torch"] = lambda: target.copy_(source, non_blocking=True)
    if device.type != "cuda":
        copies["plain copy, memcpy"] = lambda: np.copyto(target.numpy(), source.numpy())
    _warm_up, *timed = ({name: timed_s(copy, device) for name, copy in copies.items()} for _ in range(1 + rounds))
    return {name: [times_s[name] for times_s in timed] for name in copies}, launches_s[1:]


def measure_host(layout: KvLayout, blocks: int, device: torch.device) -> TierSpeeds:
    with equal_pools(layout, blocks, device) as pools:

        def bytes_per_s(direction: Direction) -> tuple[float, float]:
            samples = copy_samples_s(pools, direction, _COPY_ROUNDS)
            speeds = {name: pools.host.nbytes / statistics.median(times) for name, times in samples.items()}
            return speeds.pop(TIER), max(speeds.values())

        def load(slot: int) -> None:
            finish(pools.copier.to_device([slot], [slot]))

        read, write = bytes_per_s("to_device"), bytes_per_s("to_host")
        latencies_s = [timed_s(partial(load, slot), device) for slot in range(min(blocks, _LATENCY_BLOCKS))]
    return TierSpeeds(statistics.median(latencies_s), *read, *write)
