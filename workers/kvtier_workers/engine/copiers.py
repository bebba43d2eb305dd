"""Block copies between the device pool and the host pool, both seen as [slot, byte]."""

from collections.abc import Callable

import torch

from kvtier_workers.engine.pinning import piece_slots
from kvtier_workers.engine.transfers import Copy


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


class CudaCopier:
    """A stream for each direction. Copies do not wait for the compute stream, which always has a step ahead.

    So the caller names only slots that no launched kernel writes, or reads if they are targets.
    """

    def __init__(self, device_pool: torch.Tensor, host_pool: torch.Tensor) -> None:
        self._pools = _Pools(device_pool, host_pool)
        self._upload = torch.cuda.Stream()
        self._download = torch.cuda.Stream()
        torch.cuda.synchronize()  # the warm-up wrote to the pool

    def to_device(self, host_slots: list[int], device_slots: list[int]) -> Copy:
        return on_stream(self._upload, lambda: self._pools.load(host_slots, device_slots))

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> Copy:
        return on_stream(self._download, lambda: self._pools.save(host_slots, device_slots))


def on_stream(stream: torch.cuda.Stream, launch: Callable[[], None]) -> Copy:
    """Nothing may use the copies' target until the event that follows them has been seen complete."""
    with torch.cuda.stream(stream):
        launch()
    done: Copy = stream.record_event()
    return done
