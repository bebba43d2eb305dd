"""What a draining worker gives to whom: pinned and retained blocks, then those that were hit, then the rest.

A peer gets a chain from its head, since no other part can be hit. A shared prefix goes to a second peer only where
that evens out their shares.
"""

import heapq
from collections.abc import Iterator, Sequence

from kvtier.cache.directory import Directory
from kvtier.cache.entry import Entry
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS, Steps
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.overlap import DeviceView
from kvtier.store.peers.holds import holds_of
from kvtier.store.peers.messages import HandoverRun

MAX_BLOCKS = 65_536
_MAX_RUNS = 2048

_Value = tuple[bool, bool, bool, float, int]


def choose_handovers(
    local: LocalTiers, device: DeviceView, peers: int, blocks: int, now: float
) -> Steps[list[list[HandoverRun]]]:
    """For each peer its handovers, the most valuable first, with so many blocks in all at most.

    The tiers may change between steps.
    """
    tiers: list[Directory | DeviceView] = [*local.directories.values(), device]
    left = min(blocks, MAX_BLOCKS)
    handovers: list[list[HandoverRun]] = [[] for _ in range(peers)]
    best: list[Entry] = []
    yield from _rank(local, tiers, best, left * len(tiers))
    given: list[set[Key]] = [set() for _ in range(peers)]
    seen: set[Key] = set()
    for entry in reversed(best):
        if not left or sum(map(len, handovers)) == _MAX_RUNS:
            break
        if entry.block.key in seen or not entry.listed:
            continue
        yield None
        chain = _chain(tiers, entry)
        seen.update(link.block.key for link in chain)
        if chain[0].block.parent:
            continue
        lacking = [[link for link in chain if link.block.key not in keys] for keys in given]
        peer = min(range(peers), key=lambda peer: (len(given[peer]) + len(lacking[peer]), len(lacking[peer])))
        first, keys = lacking[peer][0], [link.block.key for link in lacking[peer][:left]]
        # The rule may be newer than the blocks, so that they have no mark.
        writes = not (local.rules.of(first.tenant).memory_only or first.block.memory_only)
        place = first.block.parent, first.block.depth, first.tenant
        handovers[peer].append(HandoverRun(keys, *place, now - first.used_at, writes, holds_of(local, keys)))
        given[peer].update(keys)
        left -= len(keys)
    return handovers


def _rank(local: LocalTiers, tiers: Sequence[Directory | DeviceView], best: list[Entry], count: int) -> Iterator[None]:
    """Fill `best` in rising order. The newest entries are looked at first, so that few of the rest displace one."""
    heap: list[tuple[_Value, int, Entry]] = []
    serial = 0
    for tier in tiers:
        entries = list(tier)
        while entries:
            serial -= 1
            item = _value(local, entry := entries.pop()), serial, entry
            (heapq.heappush if len(heap) < count else heapq.heappushpop)(heap, item)
            if not serial % STEP_BLOCKS:
                yield
    while heap:
        best.append(heapq.heappop(heap)[-1])
        if not len(best) % STEP_BLOCKS:
            yield


def _value(local: LocalTiers, entry: Entry) -> _Value:
    """A retained block is a held one. Of equals the deepest comes first, and brings its ancestors along."""
    is_held = entry.holders > 0
    is_pinned = is_held and any(each.pins.ends_at(entry.block.key) for each in local.retentions.values())
    return is_pinned, is_held, entry.hits > 0, entry.used_at, entry.block.depth


def _chain(tiers: Sequence[Directory | DeviceView], last: Entry) -> list[Entry]:
    """The entry after as many of its ancestors as are here."""
    chain = [last]
    while (key := chain[-1].block.parent) and (parent := next((e for tier in tiers if (e := tier.get(key))), None)):
        chain.append(parent)
    return chain[::-1]
