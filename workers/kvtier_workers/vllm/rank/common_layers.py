"""Layers whose KV is the same in all ranks of a stage (see `slot_plan`). Each rank loads it, and they save by turns."""

from dataclasses import dataclass
from typing import Any

import torch

from kvtier_workers.bridge.transfers import Copy
from kvtier_workers.vllm.rank.shard import Shard
from kvtier_workers.vllm.rank.shard_copier import ShardCopier
from kvtier_workers.vllm.slot_plan import Part, part_numbers

_Specs = dict[int, dict[str, Any]]


def split_shard(caches: dict[str, Any], specs: _Specs, block_count: int) -> tuple[Shard | None, Shard | None]:
    """The common layers, and the others."""

    def shard(*, common: bool) -> Shard | None:
        groups = {
            group: {name: spec for name, spec in layers.items() if _is_common(spec) == common}
            for group, layers in specs.items()
        }
        groups = {group: layers for group, layers in groups.items() if layers}
        return Shard(caches, groups, block_count) if groups else None

    return shard(common=True), shard(common=False)


def _is_common(spec: Any) -> bool:
    """Not by its class: some indexers have MLA's, and yet differ by rank."""
    return getattr(spec, "max_tp_shards", None) == 1


def part_of(shard: Shard | None, prefix: str) -> Part:
    return Part(shard.size_bytes, f"{prefix} {shard.layout}") if shard else Part()


@dataclass(frozen=True, slots=True)
class _Copies:
    copies: list[Copy]

    def query(self) -> bool:
        return all(copy.query() for copy in self.copies)


class SharingCopier:
    """As `ShardCopier`. `parts` are those of the whole slot, each as [slot, byte]."""

    def __init__(
        self, shards: tuple[Shard | None, Shard | None], parts: list[torch.Tensor], rank: int, stage_ranks: int
    ) -> None:
        self._turn, self._stage_ranks = rank % stage_ranks, stage_ranks
        self._common, self._own = (
            ShardCopier(shard, parts[number]) if shard else None
            for shard, number in zip(shards, part_numbers(rank, stage_ranks), strict=True)
        )
        self._copiers = [copier for copier in (self._common, self._own) if copier]

    def to_device(self, host_slots: list[int], device_slots: list[int]) -> Copy:
        return _Copies([copier.to_device(host_slots, device_slots) for copier in self._copiers])

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> Copy:
        copies = [self._own.to_host(device_slots, host_slots)] if self._own else []
        ours = [index for index, slot in enumerate(host_slots) if slot % self._stage_ranks == self._turn]
        if self._common and ours:
            copies.append(self._common.to_host([device_slots[i] for i in ours], [host_slots[i] for i in ours]))
        return _Copies(copies)

    def close(self) -> None:
        for copier in self._copiers:
            copier.close()
