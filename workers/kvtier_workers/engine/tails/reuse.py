"""A sequence's hit within a block, and the two tails that it leaves. A shared page is copied, and never written.

    resume    its first step copies the matching tokens from a cached page into its own, or a load has filled that
    prompt    its first decode copies the prompt's tail into a page that is then shared
    answer    when it ends, its own last page is shared

Copies run with a step, before its pass. So they are in order on a device that runs ahead, and their slots are held as
long as the step's. A page is cleared before a step begins to fill it, so past its tokens a tail has only zeros.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import HitPlan
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Tier
from kvtier.core.groups import is_partial, partial_key, partial_tokens
from kvtier.core.keys import TOKEN_BYTES, Key
from kvtier.core.purge_target import PurgeTarget
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.bridge.transfers import LeafSlot
from kvtier_workers.engine.sequence import PageCopy, Sequence, Work
from kvtier_workers.engine.tails.cache import TailCache

_MOST_PARENTS = 4  # of a prompt's blocks that have tails below the device, so many of the deepest are tried


class TailReuse:
    def __init__(self, pool: Pool, store: StoreClient, block_size: int, groups: int) -> None:
        self.cache = TailCache(pool, store, groups)
        self._pool = pool
        self._store = store
        self._block_size = block_size
        self._ended: dict[Sequence, float] = {}  # with steps on the device, and when

    def is_coming(self, sequence: Sequence, depth: int) -> bool:
        """Whether an answer that has just ended is yet to leave its tail there."""
        size = self._block_size
        return self._reads(sequence) and any(
            _writes(other) and other.computed // size == depth and other.parent_of(depth) == sequence.parent_of(depth)
            for other in self._ended
        )

    def stored_keys(self, sequence: Sequence) -> list[Key]:
        """Those of its prompt's tail, if that is below the device."""
        depth, rest = divmod(sequence.prompt_tokens, self._block_size)
        if not (rest and sequence.uses_partials and _place(sequence, depth) in self.cache.stored.lengths):
            return []
        key = partial_key(sequence.parent_of(depth), sequence.packed_block(depth)[: rest * TOKEN_BYTES])
        return self.cache.page_keys(key) if key in self.cache.stored else []

    def wanted(self, sequence: Sequence, first: int, last: int, *, is_asking: bool) -> dict[int, Key]:
        """By depth, the blocks below the device that would take a hit further, if its spine ends there.

        The store is not asked only for what it may well lack. So a full last block is wanted if the sequence
        `is_asking` anyway, or has no other block.
        """
        if not self._reads(sequence):
            return {}
        size, peer = self._block_size, sequence.params.peer
        places = self.cache.stored.lengths
        depths = [depth for depth in range(last, first - 1, -1) if _place(sequence, depth) in places] if places else []
        keys = {depth: self._stored_tail(sequence, depth) for depth in depths[:_MOST_PARENTS]}
        if peer and first <= peer.blocks <= last and 0 < peer.partial_tokens < size:
            packed = sequence.packed_block(peer.blocks)[: peer.partial_tokens * TOKEN_BYTES]
            own = keys.get(peer.blocks)
            if not own or partial_tokens(own) < peer.partial_tokens:
                keys[peer.blocks] = partial_key(sequence.parent_of(peer.blocks), packed)
        if (last + 1) * size == len(sequence.tokens) and last < len(sequence.keys) and (is_asking or not last):
            keys[last] = keys.get(last) or sequence.keys[last]
        return {
            depth: key
            for depth, key in keys.items()
            if key and self._usable(sequence, depth, self._tokens(key)) > self._on_device(sequence, depth)[0]
        }

    def expect(self, sequence: Sequence, depth: int, key: Key) -> list[LeafSlot]:
        """A load is to put that block's pages in the sequence's own."""
        keys = self.cache.page_keys(key)
        sequence.table.private.update(dict.fromkeys(keys))
        return list(map(LeafSlot, keys, sequence.table.pages(depth)))

    def resume(self, sequence: Sequence, hit: HitPlan, tiers: Mapping[Key, Tier]) -> HitPlan:
        """Take a hit past its last full block, by what a load has put in its own pages or by what the device has."""
        depth, table, tail = hit.tokens // self._block_size, sequence.table, sequence.tail
        tail.loaded, table.private = {key: block for key, block in table.private.items() if block}, {}
        if not self._reads(sequence):
            return hit
        (tokens, entries), tier = self._on_device(sequence, depth), Tier.DEVICE
        first = next(iter(tail.loaded), None)
        if first and self._tokens(first) > tokens and [*tail.loaded] == self.cache.page_keys(first):
            tokens, entries, tier = self._tokens(first), [], max(tiers[key] for key in tail.loaded)
        tail.has_all = hit.tokens + tokens == len(sequence.tokens)
        if entries and tail.has_all:
            self.cache.use(entries, table.used_at)
        usable = self._usable(sequence, depth, tokens)
        if not usable or table.cover(hit.tokens, hit.tokens + 1) == hit.tokens:
            return hit
        tail.source = self.cache.lease(entries) if entries else None
        return hit._replace(tokens=hit.tokens + usable, partial_tier=tier)

    def add_copies(self, batch: list[Work]) -> list[Work]:
        """Planning again is harmless here too."""
        size = self._block_size
        for index, work in enumerate(batch):
            sequence, start = work.sequence, work.start
            is_plain_decode = start > sequence.prompt_tokens and start % size and work.end == start + 1
            if (not is_plain_decode or sequence.tail.source) and (copies := tuple(self._copies(work))):
                batch[index] = replace(work, copies=copies)
        return batch

    def ran(self, work: Work) -> None:
        """Its step has completed, and its full blocks are sealed."""
        sequence, tail = work.sequence, work.sequence.tail
        if tail.source:
            tail.source.release()
            tail.source = None
        if work.end == sequence.prompt_tokens and not sequence.generated and sequence.writes:
            self._count_written(sequence)
        elif tail.prompt_slots and any(copy.target == tail.prompt_slots[0] for copy in work.copies):
            slots, tail.prompt_slots = tail.prompt_slots, []
            self._publish(sequence, sequence.prompt_tokens, slots, sequence.table.used_at)

    def ran_in_vain(self, work: Work) -> None:
        """For a sequence that has ended. The token that it fed is known, so its tail may include that."""
        sequence, size = work.sequence, self._block_size
        sequence.tail.written = work.end
        if work.start == sequence.computed and work.end <= len(sequence.tokens):
            self.ran(work)
            if work.start // size == work.end // size:
                sequence.computed = work.end

    def leave(self, sequence: Sequence, now: float) -> None:
        """It has stopped running. If launched steps still use its pages, call this again after the last."""
        if sequence.launched:
            self._ended[sequence] = now
            return
        tail, size = sequence.tail, self._block_size
        now = self._ended.pop(sequence, now)
        if tail.source:  # the copy was never made
            tail.source.release()
            sequence.computed -= sequence.computed % size
        elif sequence.ended and sequence.computed == tail.written and self._has_tail(sequence, sequence.computed):
            self._publish(sequence, sequence.computed, sequence.table.hand_over(sequence.computed // size), now)
        self._pool.give_back(tail.prompt_slots)
        tail.source, tail.prompt_slots, tail.written, tail.loaded = None, [], 0, {}

    def sealed(self, sequence: Sequence, depths: range) -> None:
        """It has computed these blocks. Those with groups cannot be resumed within, for their windows are not kept."""
        if not depths:
            return
        self.cache.budget.earn(sequence.tenant, len(depths))
        for depth in depths if sequence.uses_partials and not sequence.groups else ():
            if (key := sequence.keys[depth]) in self._pool.directory:
                self.cache.add_block(sequence.parent_of(depth), sequence.caller, sequence.packed_block(depth), key)

    def purge(self, target: PurgeTarget) -> None:
        for sequence in self._ended:
            sequence.uses_partials &= not target.may_have(sequence.params.owner)
        self.cache.forget_siblings(target)

    def _copies(self, work: Work) -> Iterator[PageCopy]:
        sequence, size, tail = work.sequence, self._block_size, work.sequence.tail
        depth, rest = divmod(work.start, size)
        if tail.source and not sequence.launched:
            pairs = zip(tail.source.entries, sequence.table.pages(depth), strict=True)
            yield from (PageCopy(entry.slot, slot, rest) for entry, slot in pairs)
        if not _writes(sequence):
            return
        if work.start == sequence.prompt_tokens and self._has_tail(sequence, work.start):
            pages = sequence.table.pages(depth)
            if not tail.prompt_slots and self._keeps_prompt_tail(sequence, len(pages)):
                tail.prompt_slots = [self._pool.take(sequence.tenant) for _ in pages]
            yield from (PageCopy(*pair, rest) for pair in zip(pages, tail.prompt_slots, strict=False))
        if work.end % size and (last := work.end // size) * size >= work.start:
            yield from (PageCopy(slot, slot, 0) for slot in sequence.table.pages(last))

    def _has_tail(self, sequence: Sequence, end: int) -> bool:
        """One token at a prompt's end is not worth a page: the same prompt computes it again anyway."""
        return _writes(sequence) and end % self._block_size > (end == sequence.prompt_tokens)

    def _keeps_prompt_tail(self, sequence: Sequence, pages: int) -> bool:
        """Not if it is cached already, and as far down as it would get."""
        depth, rest = divmod(sequence.prompt_tokens, self._block_size)
        if self._pool.available < pages or not self._pool.has_room_for(sequence.tenant):
            return False
        packed, parent = sequence.packed_block(depth)[: rest * TOKEN_BYTES], sequence.parent_of(depth)
        if self.cache.nearest(parent, sequence.caller, packed)[0] < rest:
            return True
        is_wanted_below = self._store.has_tiers and self.cache.budget.allows(sequence.tenant, rest)
        return is_wanted_below and partial_key(parent, packed) not in self.cache.stored

    def _publish(self, sequence: Sequence, end: int, slots: list[int], used_at: float) -> None:
        if not _writes(sequence):
            self._pool.give_back(slots)
            return
        depth, rest = divmod(end, self._block_size)
        packed, parent = sequence.packed_block(depth)[: rest * TOKEN_BYTES], sequence.parent_of(depth)
        blocks = [sequence.block_of(key, depth) for key in self.cache.page_keys(partial_key(parent, packed))]
        self.cache.publish(parent, sequence.caller, packed, blocks, slots, used_at)

    def _count_written(self, sequence: Sequence) -> None:
        report = sequence.report
        rest = sequence.prompt_tokens % self._block_size if self._has_tail(sequence, sequence.prompt_tokens) else 0
        written = report.written + rest
        report.written = (
            0 if sequence.tail.has_all else min(written, sequence.prompt_tokens - sum(report.cached.values()))
        )

    def _on_device(self, sequence: Sequence, depth: int) -> tuple[int, list[Entry]]:
        """The most tokens of that block that any pages have."""
        if depth < len(sequence.keys) and (entries := self.cache.pages(sequence.keys[depth])):
            return self._block_size, entries
        return self.cache.nearest(sequence.parent_of(depth), sequence.caller, sequence.packed_block(depth))

    def _stored_tail(self, sequence: Sequence, depth: int) -> Key | None:
        return self.cache.stored.longest(
            _place(sequence, depth), sequence.parent_of(depth), sequence.packed_block(depth)
        )

    def _tokens(self, key: Key) -> int:
        return partial_tokens(key) if is_partial(key) else self._block_size

    def _usable(self, sequence: Sequence, depth: int, tokens: int) -> int:
        """The last token is computed, to get logits. So is the last of a block that could not be hit as a whole."""
        return min(tokens, len(sequence.tokens) - 1 - depth * self._block_size, self._block_size - 1)

    @staticmethod
    def _reads(sequence: Sequence) -> bool:
        return sequence.uses_partials and not (sequence.load_only or sequence.needs_all_logits)


def _writes(sequence: Sequence) -> bool:
    return sequence.writes and sequence.uses_partials


def _place(sequence: Sequence, depth: int) -> bytes:
    return sequence.keys[depth - 1] if depth else sequence.tenant.encode()
