"""Copies between a shard's views, each [block, ...], and its bytes of the host pool, [slot, byte]."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy
import torch

from kvtier_workers.vllm.pages import group_and_slot
from kvtier_workers.vllm.rank.cuda_batch import Addresses, CudaBatch
from kvtier_workers.vllm.rank.shard import page_bytes

STAGING_BYTES = 32 << 20


class ShardCopies(Protocol):
    method: str

    def load(self, host_slots: list[int], device_slots: list[int]) -> None: ...

    def save(self, host_slots: list[int], device_slots: list[int]) -> None: ...


class GroupCopies:
    """Its device slots are page numbers. A save clears the rest of a host slot, which may hold another tenant's KV."""

    def __init__(
        self,
        views: dict[int, list[torch.Tensor]],
        host: torch.Tensor,
        choose: Callable[[list[torch.Tensor], torch.Tensor], ShardCopies],
    ) -> None:
        self._host = host
        self._sizes = {group: page_bytes(layers) for group, layers in views.items()}
        self._copies = {group: choose(layers, host[:, : self._sizes[group]]) for group, layers in views.items()}
        self.method = "+".join(sorted({copies.method for copies in self._copies.values()}))

    def load(self, host_slots: list[int], device_slots: list[int]) -> None:
        for group, slots in _by_group(host_slots, device_slots).items():
            if group in self._copies:  # a pipeline's stage may have none of its layers
                self._copies[group].load(*slots)

    def save(self, host_slots: list[int], device_slots: list[int]) -> None:
        for group, slots in _by_group(host_slots, device_slots).items():
            if group in self._copies:
                self._copies[group].save(*slots)
            if (size_bytes := self._sizes.get(group, 0)) < self._host.shape[1]:
                for slot in slots[0]:
                    self._host[slot, size_bytes:].zero_()


def _by_group(host_slots: list[int], pages: list[int]) -> dict[int, tuple[list[int], list[int]]]:
    if group_and_slot(max(pages))[0] <= 0:
        return {0: (host_slots, pages)}
    groups: dict[int, tuple[list[int], list[int]]] = {}
    for host_slot, (group, slot) in zip(host_slots, map(group_and_slot, pages), strict=True):
        hosts, slots = groups.setdefault(group, ([], []))
        hosts.append(host_slot)
        slots.append(slot)
    return groups


def _parts(slots: torch.Tensor, views: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each view, and where its bytes are in `slots`."""
    parts = slots.split([view[0].numel() for view in views], dim=1)
    return [(view, part.unflatten(1, view.shape[1:])) for view, part in zip(views, parts, strict=True)]


class DirectCopies:
    """For a CPU, where each byte should move once."""

    method = "direct"

    def __init__(self, views: list[torch.Tensor], host: torch.Tensor) -> None:
        self._parts = _parts(host, views)

    def load(self, host_slots: list[int], device_slots: list[int]) -> None:
        for view, part in self._parts:
            for host_slot, device_slot in zip(host_slots, device_slots, strict=True):
                view[device_slot].copy_(part[host_slot])

    def save(self, host_slots: list[int], device_slots: list[int]) -> None:
        for view, part in self._parts:
            for host_slot, device_slot in zip(host_slots, device_slots, strict=True):
                part[host_slot].copy_(view[device_slot])


def extents(view: torch.Tensor) -> tuple[Addresses, int]:
    """The unbroken stretches of a view's first block, in a slot's order: their addresses, and the size of each."""
    axes, size_bytes = list(zip(view.shape[1:], view.stride()[1:], strict=True)), 1
    while axes and axes[-1][1] == size_bytes:
        size_bytes *= axes.pop()[0]
    addresses = numpy.array([view.data_ptr()], numpy.int64)
    for count, stride in axes:
        addresses = numpy.add.outer(addresses, numpy.arange(count) * stride).ravel()
    return addresses, size_bytes


class BatchedCopies:
    """For a GPU: one call of the driver for many blocks and all layers. It takes no kernel and no VRAM."""

    method = "batched"

    def __init__(self, views: list[torch.Tensor], host: torch.Tensor, batch: CudaBatch) -> None:
        self._views, self._host, self._batch = views, host, batch
        addresses, sizes = zip(*map(extents, views), strict=True)
        counts = [len(one) for one in addresses]
        self._sizes = numpy.repeat(sizes, counts)
        self._in_first_block = numpy.concatenate(addresses)
        self._block_strides = numpy.repeat([view.stride(0) for view in views], counts)
        self._in_first_slot = host.data_ptr() + numpy.cumsum(self._sizes) - self._sizes

    def load(self, host_slots: list[int], device_slots: list[int]) -> None:
        host, device, sizes = self._addresses(host_slots, device_slots)
        self._batch.to_device(device, host, sizes)

    def save(self, host_slots: list[int], device_slots: list[int]) -> None:
        self._batch.to_host(*self._addresses(host_slots, device_slots))

    def _addresses(self, host_slots: list[int], device_slots: list[int]) -> tuple[Addresses, Addresses, Addresses]:
        slots = numpy.array([host_slots, device_slots], numpy.int64)[:, :, None]
        for numbers, pool in zip(slots, (self._host, self._views[0]), strict=True):
            if numbers.min() < 0 or numbers.max() >= len(pool):  # the driver would write to whatever lies there
                raise IndexError(f"slots {numbers.min()} to {numbers.max()} are not all in a pool of {len(pool)}")
        host = self._in_first_slot + slots[0] * self._host.stride(0)
        device = self._in_first_block + slots[1] * self._block_strides
        return host.ravel(), device.ravel(), numpy.tile(self._sizes, len(host_slots))


class StagedCopies:
    """For a GPU, where batches do not serve: a transfer for each block, and a kernel for each view and several blocks.

    All its copies must be launched on one stream, for they share the staging buffer.
    """

    method = "staged"

    def __init__(self, views: list[torch.Tensor], host: torch.Tensor, staging_bytes: int = STAGING_BYTES) -> None:
        self._host = host
        shape = (max(1, staging_bytes // host.shape[1]), host.shape[1])
        self._staging = torch.empty(shape, dtype=torch.uint8, device=views[0].device)
        self._parts = [_widened(view, part) for view, part in _parts(self._staging, views)]

    def load(self, host_slots: list[int], device_slots: list[int]) -> None:
        for slots, indexes in self._pieces(host_slots, device_slots):
            for row, slot in enumerate(slots):
                self._staging[row].copy_(self._host[slot], non_blocking=True)
            for view, part in self._parts:
                view.index_copy_(0, indexes, part[: len(slots)])

    def save(self, host_slots: list[int], device_slots: list[int]) -> None:
        for slots, indexes in self._pieces(host_slots, device_slots):
            for view, part in self._parts:
                torch.index_select(view, 0, indexes, out=part[: len(slots)])
            for row, slot in enumerate(slots):
                self._host[slot].copy_(self._staging[row], non_blocking=True)

    def _pieces(self, host_slots: list[int], device_slots: list[int]) -> Iterator[tuple[list[int], torch.Tensor]]:
        device, size = self._staging.device, len(self._staging)
        indexes = torch.tensor(device_slots, pin_memory=device.type == "cuda").to(device, non_blocking=True)
        for start in range(0, len(host_slots), size):
            yield host_slots[start : start + size], indexes[start : start + size]


def _widened(view: torch.Tensor, part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Kernels move an element at a time."""
    with contextlib.suppress(RuntimeError):  # they are not aligned
        return view.view(torch.int64), part.view(torch.int64)
    return view, part
