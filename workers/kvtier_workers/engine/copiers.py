"""Block copies between the device pool and the host pool, both seen as [slot, byte]."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from kvtier.cache.entry import Entry
from kvtier.core.groups import PARTIAL, group_of
from kvtier_workers.bridge.transfers import Copy
from kvtier_workers.engine.pinning import piece_slots

_LAUNCH_BLOCKS = 64  # between two events
_STREAM_BLOCKS = 512  # launched and not ended. A stream holds about 1,000 launches, and then the next one blocks

Ends = list[tuple[int, int]]  # device slots, each with the bytes that its page fills


def as_bytes(pool: torch.Tensor) -> torch.Tensor:
    return pool.flatten(1).view(torch.uint8)


def runs(host_slots: list[int], device_slots: list[int], piece: int) -> list[tuple[int, int, int]]:
    """(host slot, device slot, count) for each stretch of slots that are neighbours on both sides.

    The host pool is pinned in pieces of `piece` slots, and no stretch leaves its piece.
    """
    merged: list[tuple[int, int, int]] = []
    for host, device in zip(host_slots, device_slots, strict=True):
        if merged and host % piece and (merged[-1][0] + merged[-1][2], merged[-1][1] + merged[-1][2]) == (host, device):
            merged[-1] = (*merged[-1][:2], merged[-1][2] + 1)
        else:
            merged.append((host, device, 1))
    return merged


class _Pools:
    def __init__(self, device_pool: torch.Tensor, host_pool: torch.Tensor) -> None:
        self._device = as_bytes(device_pool)
        self._host = host_pool
        self._piece = piece_slots(host_pool.shape[1])

    def load(self, host_slots: list[int], device_slots: list[int]) -> None:
        for host, device, count in runs(host_slots, device_slots, self._piece):
            self._device.narrow(0, device, count).copy_(self._host.narrow(0, host, count), non_blocking=True)

    def save(self, host_slots: list[int], device_slots: list[int]) -> None:
        for host, device, count in runs(host_slots, device_slots, self._piece):
            self._host.narrow(0, host, count).copy_(self._device.narrow(0, device, count), non_blocking=True)

    def clear(self, ends: Ends) -> None:
        for slot, size_bytes in ends:
            self._device[slot, size_bytes:].zero_()


class Finished:
    def query(self) -> bool:
        return True


class CpuCopier:
    """Copies at once, on the engine's threads. A thread of its own would only take their cores."""

    def __init__(self, device_pool: torch.Tensor, host_pool: torch.Tensor) -> None:
        self._pools = _Pools(device_pool, host_pool)

    def to_device(self, host_slots: list[int], device_slots: list[int]) -> Copy:
        self._pools.load(host_slots, device_slots)
        return Finished()

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> Copy:
        self._pools.save(host_slots, device_slots)
        return Finished()

    def clear(self, ends: Ends) -> None:
        """Zero the rest of these slots, before any later copy to the host."""
        self._pools.clear(ends)


class _CopyQueue:
    """A stream, and the copies that wait for room on it. They are launched whenever any copy is queried."""

    def __init__(self, copy: Callable[[list[int], list[int]], None]) -> None:
        self._copy = copy
        self._stream = torch.cuda.Stream()
        self._waiting: deque[tuple[list[int], list[int]]] = deque()
        self._running: deque[tuple[Copy, int]] = deque()  # each with the count of launched blocks that it ends
        self._added_blocks = self._launched_blocks = self._ended_blocks = 0

    def add(self, host_slots: list[int], device_slots: list[int]) -> Copy:
        for first in range(0, len(host_slots), _LAUNCH_BLOCKS):
            some = slice(first, first + _LAUNCH_BLOCKS)
            self._waiting.append((host_slots[some], device_slots[some]))
        self._added_blocks += len(host_slots)
        self._launch()
        return _QueuedCopy(self, self._added_blocks)

    def run_first(self, launch: Callable[[], None]) -> None:
        """Before the copies that are added from now on."""
        on_stream(self._stream, launch)

    def has_copied(self, blocks: int) -> bool:
        """Whether the first so many blocks that were ever added are complete."""
        while self._running and self._running[0][0].query():
            _, self._ended_blocks = self._running.popleft()
        self._launch()
        return self._ended_blocks >= blocks

    def _launch(self) -> None:
        while self._waiting and self._launched_blocks - self._ended_blocks + len(self._waiting[0][0]) <= _STREAM_BLOCKS:
            host_slots, device_slots = self._waiting.popleft()
            self._launched_blocks += len(host_slots)
            done = on_stream(self._stream, partial(self._copy, host_slots, device_slots))
            self._running.append((done, self._launched_blocks))


@dataclass(frozen=True, slots=True)
class _QueuedCopy:
    queue: _CopyQueue
    end_block: int

    def query(self) -> bool:
        return self.queue.has_copied(self.end_block)


class CudaCopier:
    """A stream for each direction. Copies do not wait for the compute stream, which always has a step ahead.

    So the caller names only slots that no launched kernel writes, or reads if they are targets.
    It must go on querying a copy, since a long one is launched bit by bit.
    """

    def __init__(self, device_pool: torch.Tensor, host_pool: torch.Tensor) -> None:
        self._pools = pools = _Pools(device_pool, host_pool)
        self._upload = _CopyQueue(pools.load)
        self._download = _CopyQueue(pools.save)
        torch.cuda.synchronize()  # the warm-up wrote to the pool

    def to_device(self, host_slots: list[int], device_slots: list[int]) -> Copy:
        return self._upload.add(host_slots, device_slots)

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> Copy:
        return self._download.add(host_slots, device_slots)

    def clear(self, ends: Ends) -> None:
        """Zero the rest of these slots, before any later copy to the host."""
        self._download.run_first(partial(self._pools.clear, ends))


def clear_spare_layers(copier: CpuCopier | CudaCopier, short_pages: Mapping[int, int], entries: list[Entry]) -> None:
    """`short_pages` has the bytes of each group whose layers do not fill a slot.

    The rest still has KV of the slot's last user, who may be another tenant. It must not reach a disk or a peer.
    """
    sizes = ((entry.slot, short_pages.get(group_of(entry.block.key) & ~PARTIAL)) for entry in entries)
    if ends := [(slot, size_bytes) for slot, size_bytes in sizes if size_bytes]:
        copier.clear(ends)


def on_stream(stream: torch.cuda.Stream, launch: Callable[[], None]) -> Copy:
    """Nothing may use the copies' target until the event that follows them has been seen complete."""
    with torch.cuda.stream(stream):
        launch()
    done: Copy = stream.record_event()
    return done
