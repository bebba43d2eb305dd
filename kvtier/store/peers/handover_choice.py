"""What a draining worker gives to whom: pinned and retained blocks, then those that were hit, then the rest.

A peer gets a chain from its head, since no other part can be hit. A shared prefix goes to a second peer only where
that evens out their shares. With groups of layers a chain ends at its deepest resume point, and every peer that gets a
block gets its pages too. A partial block joins the run that has its parent.
"""

import heapq
from collections.abc import Iterator, Sequence
from functools import partial

from kvtier.cache.directory import Directory
from kvtier.cache.entry import Entry
from kvtier.core.groups import is_leaf, is_partial
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS, Steps
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.overlap import DeviceView
from kvtier.store.peers.holds import holds_of
from kvtier.store.peers.messages import HandoverRun

MAX_BLOCKS = 65_536
_MAX_RUNS = 2048

_Tiers = Sequence[Directory | DeviceView]
_Value = tuple[bool, bool, bool, float, int]


def choose_handovers(
    local: LocalTiers, device: DeviceView, peers: int, blocks: int, now: float
) -> Steps[list[list[HandoverRun]]]:
    """For each peer its handovers, the most valuable first, with so many blocks in all at most.

    The tiers may change between steps.
    """
    tiers: _Tiers = [*local.directories.values(), device]
    best: list[Entry] = []
    yield from _rank(local, tiers, best, min(blocks, MAX_BLOCKS) * len(tiers))
    shares = _Shares(local, tiers, peers, min(blocks, MAX_BLOCKS), now)
    seen: set[Key] = set()
    for entry in reversed(best):
        if shares.is_full:
            break
        key, parent = entry.block.key, entry.block.parent
        if key in seen or not entry.listed:
            continue
        yield None
        if not (is_leaf(key) and parent in seen):
            spine = [link for link in _chain(tiers, entry) if not is_leaf(link.block.key)]
            seen.update(link.block.key for link in spine)
            if spine and not spine[0].block.parent:
                shares.add_chain(spine)
        seen.add(key)
        if parent and is_partial(key):
            shares.add_partial(key, parent)
    return shares.handovers


class _Shares:
    """What each peer is to get so far."""

    def __init__(self, local: LocalTiers, tiers: _Tiers, peers: int, blocks: int, now: float) -> None:
        self.handovers: list[list[HandoverRun]] = [[] for _ in range(peers)]
        self._given: list[dict[Key, HandoverRun]] = [{} for _ in range(peers)]
        self._local = local
        self._tiers = tiers
        self._left = blocks
        self._now = now

    @property
    def is_full(self) -> bool:
        return self._left <= 0 or sum(map(len, self.handovers)) == _MAX_RUNS

    def add_chain(self, spine: list[Entry]) -> None:
        links, given = _with_pages(self._local, self._tiers, spine), self._given
        lacking = [[link for link in links if link.block.key not in keys] for keys in given]
        if not all(lacking):  # it was cut back to what a peer has already
            return
        peer = min(range(len(given)), key=lambda peer: (len(given[peer]) + len(lacking[peer]), len(lacking[peer])))
        links, room = lacking[peer], self._left
        self._left -= len(links)
        if len(links) > room:
            shorter = _with_pages(self._local, self._tiers, spine[: max(len(spine) - len(links) + room, 0)])
            links = [link for link in shorter if link.block.key not in given[peer]][:room]
        if links:
            self.handovers[peer].append(run := _run(self._local, links, self._now))
            given[peer].update(dict.fromkeys(run.keys, run))

    def add_partial(self, key: Key, parent: Key) -> None:
        if self._left > 0 and (run := next((runs[parent] for runs in self._given if parent in runs), None)):
            run.keys.append(key)
            self._left -= 1


def _run(local: LocalTiers, links: list[Entry], now: float) -> HandoverRun:
    first, keys = links[0], [link.block.key for link in links]
    # The rule may be newer than the blocks, so that they have no mark.
    writes = not (local.rules.of(first.tenant).memory_only or first.block.memory_only)
    place = first.block.parent, first.block.depth, first.tenant
    return HandoverRun(keys, *place, now - first.used_at, writes, holds_of(local, keys))


def _with_pages(local: LocalTiers, tiers: _Tiers, spine: list[Entry]) -> list[Entry]:
    """The spine as far as it can be resumed, the pages for that, and its other pages that are still of use."""
    if not local.groups:
        return spine
    keys = [link.block.key for link in spine]
    keys, pages = local.resumable(keys, partial(_find, tiers))
    for key in [key for tier in tiers for key in tier.leaves.of(keys)]:
        if not any(key in tier.leaves.superseded for tier in tiers) or holds_of(local, [key]):
            pages.append(key)
    return [*spine[: len(keys)], *filter(None, (_find(tiers, key) for key in dict.fromkeys(pages)))]


def _rank(local: LocalTiers, tiers: _Tiers, best: list[Entry], count: int) -> Iterator[None]:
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


def _chain(tiers: _Tiers, last: Entry) -> list[Entry]:
    """The entry after as many of its ancestors as are here."""
    chain = [last]
    while (key := chain[-1].block.parent) and (parent := _find(tiers, key)):
        chain.append(parent)
    return chain[::-1]


def _find(tiers: _Tiers, key: Key) -> Entry | None:
    return next((entry for tier in tiers if (entry := tier.get(key))), None)
