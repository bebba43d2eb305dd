"""Pins and retentions on their way from one worker to another."""

import itertools
import math
from collections.abc import Callable, Iterable

from kvtier.cache.directory import Lease
from kvtier.cache.retention import MAX_PIN_S
from kvtier.core.blocks import Tier
from kvtier.core.keys import Key
from kvtier.core.modes import MAX_RETENTION_S
from kvtier.core.steps import Steps
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.peers.messages import Hold


def holds_of(tiers: LocalTiers, keys: Iterable[Key]) -> list[Hold]:
    """For consecutive blocks, up to the last that is pinned or retained."""
    times = [_times_of(tiers, key) for key in keys]
    holds = [Hold(len(list(alike)), *each) for each, alike in itertools.groupby(times)]
    if holds and not (holds[-1].pinned_s or holds[-1].retained_s):
        holds.pop()
    return holds


def _times_of(tiers: LocalTiers, key: Key) -> tuple[int, int, int]:
    pinned_s = retained_s = ttl_s = 0.0
    for retentions in tiers.retentions.values():
        if ends_at := retentions.pins.ends_at(key):
            pinned_s = max(pinned_s, ends_at - tiers.wall_now)
        if retention := retentions.of(key):
            retained_s, ttl_s = max(retained_s, retention.ends_at - tiers.wall_now), max(ttl_s, retention.ttl_s)
    return int(pinned_s), int(retained_s), math.ceil(ttl_s)


def take_over(
    tiers: LocalTiers, tenant: str, key: Key, hold: Hold, since_at: float, may_wait: Callable[[], bool]
) -> Steps[None]:
    """Hold a block in the lowest tier that takes it, as far as the quotas allow.

    The first step starts its write, and the later ones wait for that.
    """
    disk, lease = tiers.disk, Lease(tiers.host.directory)
    with disk.directory.needing([key]):
        if entry := tiers.host.directory.get(key):
            lease.add(entry)
            if tiers.may_write(entry):
                disk.write(entry)
        try:
            yield None
            yield from itertools.takewhile(lambda _: may_wait(), disk.outlast_writes([key]))
        finally:
            lease.release()
        tier = Tier.DISK if tiers.staging or key in disk.directory else Tier.HOST
        if (entry := tiers.directories[tier].get(key)) and entry.tenant == tenant:
            tiers.directories[tier].keep([key])  # it would count as room that is about to be free
            if hold.pinned_s:
                tiers.retentions[tier].pins.pin(entry, since_at + min(hold.pinned_s, MAX_PIN_S))
            if ttl_s := min(hold.ttl_s, MAX_RETENTION_S):
                tiers.retentions[tier].take_over(entry, since_at + min(hold.retained_s, ttl_s), ttl_s)
