"""The fill and the traffic of each tier, counted from the changes and the messages that pass through the service."""

from collections import Counter
from collections.abc import Mapping

from kvtier.core.blocks import Change, RemovalCause, Tier
from kvtier.disk_process import messages as disk_messages
from kvtier.store import messages as m
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.tier import DiskTier
from kvtier.store.peers import messages as peer_messages
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.service.tiers.budgets import Budgets


def block_counts(blocks: Counter[Tier]) -> pb.BlockCounts:
    return pb.BlockCounts(blocks={tier.name.lower(): count for tier, count in blocks.items() if count})


def tier_tokens(tokens: Mapping[Tier, int]) -> inference.TierTokens:
    return inference.TierTokens(**{tier.name.lower(): count for tier, count in tokens.items()})


class TierStats:
    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self._changes: Counter[tuple[Tier, RemovalCause | None]] = Counter()
        self._reads: Counter[Tier] = Counter()
        self._served = 0

    def note_change(self, change: Change) -> None:
        self._changes[change.tier, change.removed] += 1

    def note_message(self, message: m.ToEngine | disk_messages.ToDisk | peer_messages.FromPeers) -> None:
        match message:
            case m.Grant():
                self._reads[Tier.DEVICE] += len(message.slots)
            case m.Found():
                self._reads[Tier.HOST] += len(message.slots)
            case disk_messages.Read():
                self._reads[Tier.DISK] += 1
            case peer_messages.PeerFetched():
                self._reads[Tier.PEER] += len(message.blocks)
            case peer_messages.Sent():
                self._served += message.count

    def report(self, disk: DiskTier, *, has_peers: bool) -> list[pb.TierStats]:
        budgets = self._budgets
        tiers = [self._of_pool(Tier.DEVICE, budgets.device_blocks)]
        if budgets.host_blocks:
            tiers.append(self._of_pool(Tier.HOST, budgets.host_blocks))
        if budgets.disk_bytes:
            tiers.append(stats := self._of_disk(disk.space))
            if disk.to_encrypt:
                stats.blocks_to_encrypt = sum(disk.to_encrypt)
        if has_peers:
            tiers.append(self._traffic(Tier.PEER, self._served))
        return tiers

    def _of_pool(self, tier: Tier, capacity_blocks: int) -> pb.TierStats:
        stats = self._traffic(tier, entered := self._changes[tier, None])
        stats.capacity_blocks = capacity_blocks
        stats.used_blocks = entered - sum(self._changes[tier, cause] for cause in RemovalCause)
        return stats

    def _of_disk(self, disk: DiskSpace) -> pb.TierStats:
        stats = self._traffic(Tier.DISK, self._changes[Tier.DISK, None])
        order, used = disk.directory.order, len(disk.directory)
        listed_bytes = order.total_usage - sum(usage.queued_bytes for usage in disk.environments.all)
        known = disk.is_open and used and listed_bytes > 0
        stats.capacity_blocks = order.capacity * used // listed_bytes if known else self._budgets.disk_blocks
        stats.used_blocks = used
        stats.failed_share = disk.environments.failed_share if disk.is_open else 1.0
        return stats

    def _traffic(self, tier: Tier, written_blocks: int) -> pb.TierStats:
        return pb.TierStats(
            tier=tier.name.lower(),
            evicted_blocks=self._changes[tier, RemovalCause.EVICTED],
            read_bytes=self._reads[tier] * self._budgets.block_bytes,
            written_bytes=written_blocks * self._budgets.block_bytes,
        )
