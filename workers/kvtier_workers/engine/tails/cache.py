"""The tails on the device. Each has a page for every group of layers, which nothing writes to any more.

A tail goes before any other block once a longer one supersedes it, or once its tenant has too many newer ones.
"""

from collections import defaultdict

from kvtier.cache.directory import Lease
from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Block
from kvtier.core.groups import is_partial, leaf_key, partial_in_group, partial_tokens
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeTarget
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.engine.tails.siblings import Siblings
from kvtier_workers.engine.tails.stored import StoredTails, TailBudget

_POOL_SHARE = 1 / 8  # of a tenant's
_FEWEST_KEPT = 2  # a prompt's and its answer's


class TailCache:
    def __init__(self, pool: Pool, store: StoreClient, groups: int) -> None:
        self.stored = StoredTails()
        self.budget = TailBudget()
        self._pool = pool
        self._directory = pool.directory
        self._store = store
        self._groups = range(1, groups + 1)
        self._siblings = Siblings()
        self._staying: defaultdict[str, dict[Key, None]] = defaultdict(dict)  # by tenant, oldest first
        self._unpaid: set[Key] = set()  # pages that stay on the device
        pool.directory.on_move = self._moved

    def page_keys(self, key: Key) -> list[Key]:
        """Of a tail or a full block, the spine's first."""
        in_group = partial_in_group if is_partial(key) else leaf_key
        return [key, *(in_group(key, group) for group in self._groups)]

    def pages(self, key: Key) -> list[Entry]:
        """All of them, or none."""
        entries = self._directory.match(keys := self.page_keys(key))
        return entries if len(entries) == len(keys) else []

    def nearest(self, parent: Key, caller: str, packed_tokens: bytes) -> tuple[int, list[Entry]]:
        """The most of these tokens that any child of the parent begins with, and its pages."""
        for tokens, key in self._siblings.nearest(parent, caller, packed_tokens):
            if entries := self.pages(key):
                return tokens, entries
        return 0, []

    def add_block(self, parent: Key, caller: str, packed_tokens: bytes, key: Key) -> None:
        """A block or a tail has entered the device."""
        if superseded := self._siblings.add(parent, caller, packed_tokens, key):
            self._demote(superseded)

    def publish(
        self, parent: Key, caller: str, packed_tokens: bytes, blocks: list[Block], slots: list[int], used_at: float
    ) -> None:
        """Share a tail's pages, and offer them to the tiers below if that pays. It takes the slots over."""
        key, tenant = blocks[0].key, blocks[0].owner.tenant
        is_paid = key in self.stored or (key in self._directory and key not in self._unpaid)
        entries = [self._pool.publish(block, slot, used_at) for block, slot in zip(blocks, slots, strict=True)]
        for entry in () if blocks[0].memory_only else entries:
            entry.allow_disk()
        if is_paid or self.budget.spend(tenant, partial_tokens(key)):
            self._unpaid.difference_update(block.key for block in blocks)
            self._store.save(entries, (), used_at)
        else:
            self._unpaid.update(block.key for block in blocks)
        self.use(entries, used_at)
        self.add_block(parent, caller, packed_tokens, key)

    def use(self, entries: list[Entry], used_at: float) -> None:
        self._directory.touch([entry.block.key for entry in entries], used_at)
        if is_partial(key := entries[0].block.key):
            staying = self._staying[tenant := entries[0].tenant]
            staying[key] = staying.pop(key, None)
            if len(staying) > max(self._directory.order.share(tenant) * _POOL_SHARE / len(entries), _FEWEST_KEPT):
                self._demote(next(iter(staying)))

    def worth_spilling(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry.block.key not in self._unpaid] if self._unpaid else entries

    def forget_siblings(self, target: PurgeTarget) -> None:
        """A purged block's siblings may begin with its tokens, so they no longer give hits within a block."""
        for entry in self._directory if target.parents else ():
            if target.is_sibling(entry.block):
                self._siblings.discard(entry.block.key)

    def _demote(self, key: Key) -> None:
        entries = list(filter(None, map(self._directory.get, self.page_keys(key))))
        for entry in entries[:1]:
            self._forget(entry)
        entries = [entry for entry in entries if entry.listed and not entry.leaving]
        for entry in entries:
            self._directory.leave(entry)
        if self._store.transfers.spill_blocks and (entries := self.worth_spilling(entries)):
            self._store.transfers.offer(self.lease(entries), (), entries[0].used_at, spill=True)

    def lease(self, entries: list[Entry]) -> Lease:
        self._directory.update_ages(entries)
        return Lease(self._directory, entries)

    def _moved(self, entry: Entry) -> None:
        if not entry.listed:
            self._siblings.discard(key := entry.block.key)
            if is_partial(key):
                self._unpaid.discard(key)
                self._forget(entry)

    def _forget(self, entry: Entry) -> None:
        self._staying[entry.tenant].pop(entry.block.key, None)
        if not self._staying[entry.tenant]:
            del self._staying[entry.tenant]
