"""vLLM's own cache under our keys. vLLM evicts as it likes, and its KV events tell us.

With `exclusive`, vLLM keeps only the blocks that are listed here. That is how a purge, a maximum age and a request
that may not write reach its cache.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, make_block_hash_with_group_id

from kvtier.cache.directory import Notify
from kvtier.cache.entry import Entry
from kvtier.cache.expiry import Expiry
from kvtier.core.blocks import Block, Change, RemovalCause, Tier
from kvtier.core.groups import is_partial
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeTarget
from kvtier.core.steps import at_once
from kvtier_workers.bridge.expiry_pace import ExpiryPace
from kvtier_workers.vllm.pages import group_and_slot
from kvtier_workers.vllm.scheduler.layout import GroupLayout, PageHash


def _short(block_hash: bytes | int, group: int) -> int:
    """Events name a block by its hash, or by the last 64 bits of it."""
    return group << 64 | (block_hash if isinstance(block_hash, int) else int.from_bytes(block_hash[-8:]))


class VllmCache:
    """The slots of the entries that it gives and takes are page numbers."""

    def __init__(self, pool: Any, layout: GroupLayout, notify: Notify, *, exclusive: bool) -> None:
        pool.enable_kv_cache_events = True
        self._pool = pool
        self._layout = layout
        self._notify = notify
        self._exclusive = exclusive
        self._entries: dict[Key, Entry] = {}  # without a slot, for vLLM may hold a block twice
        self._hashes: dict[Key, PageHash] = {}
        self._keys: dict[int, Key] = {}
        self._unannounced: set[Key] = set()
        self._tenant_blocks: Counter[str] = Counter()
        self._recalled = 0
        self._expiry, self._expiry_pace = Expiry(self._entries), ExpiryPace()
        self._events: list[Any] = []
        self._events_read = 0
        self._leased: Counter[int] = Counter()

    @property
    def slot_count(self) -> int:
        return int(self._pool.num_gpu_blocks) - 1  # one is vLLM's null block

    @property
    def free_slots(self) -> int:
        return int(self._pool.get_num_free_blocks())

    @property
    def leases_alone_hold_slots(self) -> bool:
        return any(self._pool.blocks[slot].ref_cnt == count for slot, count in self._leased.items())

    @property
    def is_expiring(self) -> bool:
        """Whether `catch_up` has more to do at once. Until it has not, vLLM may still have blocks that are too old."""
        return self._expiry.is_behind

    def get(self, key: Key) -> Entry | None:
        entry = self._entries.get(key)
        if entry and self._expiry.is_behind and self._expiry.has_passed(entry):
            self._remove(key, RemovalCause.EXPIRED)
            return None
        return entry

    def drop_expired(self, keys: list[Key]) -> None:
        """Those of a chain, ahead of their turn."""
        for key in filter(self._entries.__contains__, reversed(keys)):
            self.get(key)

    def agrees(self, key: Key, block_hash: PageHash) -> bool:
        """Whether vLLM's block of that hash is known to be the one of that key."""
        return self._exclusive or self._hashes.get(key) == block_hash

    def add(self, block: Block, block_hash: PageHash, now: float, *, has_adapter: bool) -> Entry:
        """A block that vLLM does not cache, as with its prefix caching off, gets an entry but is not announced.

        Nor is an adapter's, unless we are `exclusive`. vLLM knows an adapter by its name, so by the time of a spill
        the hash could be that of other weights' KV. The tiers take what is not announced when it is written through.
        Nor is a partial block, whose slot may still be written to.
        """
        entry = Entry(block, 0, now)
        if self._slot(block_hash) is not None and _short(*block_hash) not in self._keys:
            self._entries[block.key], self._hashes[block.key] = entry, block_hash
            self._keys[_short(*block_hash)] = block.key
            self._tenant_blocks[entry.tenant] += 1
            self._expiry.add(entry)
            if (has_adapter and not self._exclusive) or is_partial(block.key):
                self._unannounced.add(block.key)
            else:
                self._notify(Change(entry.block, Tier.DEVICE))
        return entry

    def announce_again(self) -> None:
        """To tiers that have just started."""
        for entry in sorted(self._entries.values(), key=lambda entry: entry.block.depth):
            self._recall(entry)
            if entry.block.key not in self._unannounced:
                self._notify(Change(entry.block, Tier.DEVICE))

    def use(self, keys: Iterable[Key], used_at: float) -> None:
        """As in the store, a use takes a spill back."""
        for entry in filter(None, map(self._entries.get, keys)):
            entry.used_at = max(entry.used_at, used_at)
            self._recall(entry)

    def take_recalled(self) -> int:
        """How many spilled blocks have been used again since the last call."""
        count, self._recalled = self._recalled, 0
        return count

    def next_victims(self) -> Iterator[tuple[int, Entry | None]]:
        """The free slots in the order that vLLM will take them, each with its block if that is yet to be spilled."""
        for free in self._pool.free_block_queue.iter_blocks_after(None):
            entry = self._entry_in(free)
            if not entry or entry.leaving or entry.block.key in self._unannounced:
                yield free.block_id, None
            else:
                yield self._layout.page(entry.block.key, free.block_id), entry

    def return_to_runway(self, leases: list["VllmLease"]) -> None:
        """Release spilled blocks. vLLM would now take them last, as if they had just been used."""
        queue = self._pool.free_block_queue
        ahead = sum(1 for _ in itertools.takewhile(lambda victim: not victim[1], self.next_victims()))
        runway = queue.popleft_n(ahead)
        slots = [self._pool.blocks[slot] for lease in leases for slot in reversed(lease.slots)]
        for lease in leases:
            lease.release()
        for slot in {slot.block_id: slot for slot in slots}.values():
            if not slot.ref_cnt and (entry := self._entry_in(slot)) and entry.leaving:
                queue.remove(slot)
                runway.append(slot)
        queue.prepend_n(runway)

    def match(self, keys: list[Key]) -> list[Entry]:
        """Never a partial block: its request may be writing to the slot that vLLM has it in."""
        entries = []
        for key in keys:
            if is_partial(key) or not self.get(key) or (slot := self._slot(self._hashes[key])) is None:
                break
            entries.append(Entry(self._entries[key].block, self._layout.page(key, slot), self._entries[key].used_at))
        return entries

    def match_announced(self, keys: Iterable[Key]) -> list[Entry]:
        """Each of these that is here, and that can be copied down from whichever slot has it."""
        return [entry for key in keys if key not in self._unannounced for entry in self.match([key])]

    def hold(self, entries: list[Entry], used_at: float) -> "VllmLease":
        self.use((entry.block.key for entry in entries), used_at)
        return self.lease(entries)

    def drop_unlisted(self, block_hashes: Iterable[PageHash]) -> None:
        """A listed block stays, though vLLM may know it by the hash of its first few tokens too."""
        for block_hash in block_hashes if self._exclusive else ():
            if _short(*block_hash) not in self._keys and self._slot(block_hash) is not None:
                self._evict_unlisted(block_hash)

    def drop(self, block_hashes: Iterable[PageHash]) -> None:
        for block_hash in block_hashes:
            if key := self._keys.get(_short(*block_hash)):
                self._remove(key, RemovalCause.EVICTED)
            self._evict(block_hash)

    def purge(self, target: PurgeTarget) -> int:
        blocks = at_once(target.select(list(self._entries.values())))
        for block in blocks:
            self._remove(block.key, RemovalCause.PURGED)
        return len(blocks)

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        self._expiry.limit_age(tenant, max_age_s, has_blocks=tenant in self._tenant_blocks)

    def catch_up(self, wall_now: float) -> None:
        """Call it after each scheduling and while idle. The events stay in vLLM's queue, for its publisher."""
        if self._events is not self._pool.kv_event_queue:
            self._events, self._events_read = self._pool.kv_event_queue, 0
        events, self._events_read = self._events[self._events_read :], len(self._events)
        for event in events:
            if isinstance(event, BlockRemoved):
                names = [_short(block_hash, event.group_idx or 0) for block_hash in event.block_hashes]
                self._forget_gone([key for name in names if (key := self._keys.get(name))])
            elif isinstance(event, AllBlocksCleared):
                self._forget_gone(sorted(self._entries, key=lambda key: -self._entries[key].block.depth))
        for entry in (due := self._expiry.take_due(wall_now, self._expiry_pace.allowance(wall_now))):
            self._remove(entry.block.key, RemovalCause.EXPIRED)
        if self.is_expiring:
            self._expiry_pace.dropped(len(due), wall_now)

    def lease(self, entries: list[Entry]) -> "VllmLease":
        return VllmLease(self._pool, self._leased, entries)

    def _entry_in(self, slot: Any) -> Entry | None:
        name = slot.block_hash
        key = self._keys.get(_short(get_block_hash(name), get_group_id(name))) if name else None
        return self._entries[key] if key else None

    def _recall(self, entry: Entry) -> None:
        self._recalled += entry.leaving
        entry.leaving = False

    def _slot(self, block_hash: PageHash) -> int | None:
        blocks = self._pool.get_cached_block(block_hash[0], [block_hash[1]])
        return int(blocks[0].block_id) if blocks else None

    def _evict(self, block_hash: PageHash) -> None:
        """Requests that use the block keep it."""
        while (slot := self._slot(block_hash)) is not None:
            self._pool.evict_blocks({slot})

    def _evict_unlisted(self, block_hash: PageHash) -> None:
        """vLLM shows only the first slot with a hash, so the listed ones step aside meanwhile."""
        by_hash, name, listed = self._pool.cached_block_hash_to_block, make_block_hash_with_group_id(*block_hash), []
        while (slot := self._slot(block_hash)) is not None:
            if self._entry_in(self._pool.blocks[slot]):
                listed.append(by_hash.pop(name, slot))
            else:
                self._pool.evict_blocks({slot})
        for block in listed:
            by_hash.insert(name, block)

    def _forget_gone(self, keys: list[Key]) -> None:
        for key in keys:
            if key in self._hashes and self._slot(self._hashes[key]) is None:
                self._remove(key, RemovalCause.EVICTED)

    def _remove(self, key: Key, cause: RemovalCause) -> None:
        entry, block_hash = self._entries.pop(key), self._hashes.pop(key)
        del self._keys[_short(*block_hash)]
        self._tenant_blocks[entry.tenant] -= 1
        if not self._tenant_blocks[entry.tenant]:
            del self._tenant_blocks[entry.tenant]
        self._expiry.discard(key)
        self._evict(block_hash)
        entry.listed = False
        if key in self._unannounced:
            self._unannounced.remove(key)
        else:
            self._notify(Change(entry.block, Tier.DEVICE, cause))


class VllmLease:
    """Holds slots of vLLM's pool as a request would."""

    def __init__(self, pool: Any, leased: Counter[int], entries: list[Entry]) -> None:
        self._pool = pool
        self._leased = leased
        self.entries = entries
        self.slots = [group_and_slot(entry.slot)[1] for entry in entries]
        pool.touch([pool.blocks[slot] for slot in self.slots])
        leased.update(self.slots)

    def release(self) -> None:
        slots = self.slots[::-1]  # so that a chain's tail is evicted first
        self.entries, self.slots = [], []
        self._pool.free_blocks([self._pool.blocks[slot] for slot in slots])
        for slot in slots:
            self._leased[slot] -= 1
            if not self._leased[slot]:
                del self._leased[slot]
