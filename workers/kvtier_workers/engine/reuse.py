"""What a sequence takes from the cache when it is admitted, and what it leaves there. The scheduler says when."""

import math

from kvtier.cache.hit_plan import HitPlan
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Tier
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.engine.block_table import BlockTable
from kvtier_workers.engine.sequence import Sequence
from kvtier_workers.engine.tails.reuse import TailReuse
from kvtier_workers.messages import Held, MissReason


class PrefixReuse:
    """For a model whose layers all keep every token. `groups.reuse` extends it to the others."""

    def __init__(self, pool: Pool, store: StoreClient, tails: TailReuse, block_size: int) -> None:
        self.tails = tails
        self._pool = pool
        self._store = store
        self._block_size = block_size

    @property
    def answer_due_at(self) -> float:
        """As `Transfers.answer_due_at`, for its own questions to the store."""
        return -math.inf

    def hear(self, held: Held) -> None:
        raise AssertionError("it has asked nothing")

    def cached_slots(self, sequence: Sequence) -> list[int]:
        """Those that a waiting sequence would start with."""
        return [entry.slot for entry in self._pool.directory.match(sequence.reusable_keys)]

    def table_for(self, sequence: Sequence, running: list[Sequence], now: float) -> BlockTable | None:
        """A table that holds its prefix. None if it is to wait for a running one, so the prefix is computed once."""
        keys = sequence.reusable_keys
        prefix = self._pool.directory.match(keys)
        depth = len(prefix)
        if depth < len(keys) and any(other.will_seal(keys[depth], depth) for other in running):
            return None
        if self.tails.is_coming(sequence, depth):
            return None
        return BlockTable(self._pool, sequence.tenant, prefix, now)

    def start(self, sequence: Sequence, now: float) -> None:
        """It has been admitted, and its table has all its slots."""
        table = sequence.table
        hit = sequence.plan_hit([(Tier.DEVICE, len(table.sealed))])
        sequence.computed = hit.tokens
        self._pool.directory.use(sequence.tenant, sequence.keys, now, again=sequence.admitted_at is not None)
        self._store.touch(sequence, now, self.tails.stored_keys(sequence))
        self._start_load(sequence, now)
        if not sequence.load:
            hit = self.tails.resume(sequence, hit, {})
            sequence.computed = hit.tokens
        self._report_start(sequence, hit, now)

    def advance(self, sequence: Sequence, now: float) -> None:
        """For a sequence that is `loading`."""
        self._store.check_load(sequence, now)
        if (load := sequence.load) and load.done:
            hit, miss_reason = self._store.end_load(sequence, now)
            self._report_load(sequence, self.tails.resume(sequence, hit, load.leaves), miss_reason, now)

    def seal(self, sequence: Sequence) -> None:
        """Share the blocks that it has filled, and write them through."""
        if sequence.writes and sequence.computed // self._block_size > len(sequence.table.sealed):
            first = self._seal_spine(sequence)
            self._store.save(sequence.table.sealed[first:], sequence.params.retention, sequence.table.used_at)

    def leave(self, sequence: Sequence, now: float) -> bool:
        """It has stopped running. False if its table has gone with a load, which releases it."""
        if sequence.load:
            self._store.abandon_load(sequence, now)
            return False
        sealed = sequence.table.sealed
        self._pool.directory.touch(sequence.keys[: len(sealed)], now)
        if sequence.writes:  # offering the whole chain also mends it below, where a tier has lost or declined a part
            sequence.allow_disk(sealed)
            self._store.save(sealed, sequence.params.retention, now)
        return True

    def _start_load(self, sequence: Sequence, now: float) -> None:
        """Of the rest of its spine, and of a partial block wherever that may end."""
        first, keys, peer = len(sequence.table.sealed), sequence.reusable_keys, sequence.params.peer
        last = len(keys)
        # The peer is asked for the blocks named last. After a preemption, the tiers here may have more than it has.
        if peer and peer.partial_tokens and first <= peer.blocks < last and not sequence.reported_hits:
            last = peer.blocks
        endings = self.tails.wanted(sequence, first, last, is_asking=first < last)
        slots = {depth: self.tails.expect(sequence, depth, key) for depth, key in endings.items()}
        leaves, skip = slots.get(last, ()), self._tiers_to_skip(sequence, now, with_tail=bool(endings))
        endings.pop(last, None)
        self._store.load(
            sequence,
            sequence.table,
            keys[first:last],
            now,
            skip=skip,
            patient=sequence.load_only,
            leaves=leaves,
            endings=endings,
        )

    def _seal_spine(self, sequence: Sequence) -> int:
        """Returns the depth at which it began."""
        first, block_size = len(sequence.table.sealed), self._block_size
        for depth in range(first, sequence.computed // block_size):
            older = self._pool.directory.get(sequence.keys[depth])
            if not older and depth < sequence.prompt_tokens // block_size:
                sequence.report.written += block_size
            if older and sequence.launched:
                sequence.spare_slots.append(sequence.table.share(older))
            else:
                sequence.table.seal(sequence.block(depth))
        self.tails.sealed(sequence, range(first, len(sequence.table.sealed)))
        return first

    def _tiers_to_skip(self, sequence: Sequence, now: float, *, with_tail: bool = False) -> tuple[Tier, ...]:
        end = (len(sequence.reusable_keys) + with_tail) * self._block_size
        return () if sequence.load_only else self._store.load_policy.tiers_to_skip(sequence.computed, end, now)

    def _report_start(self, sequence: Sequence, hit: HitPlan, now: float) -> None:
        if not sequence.loading:
            sequence.expected_cached = 0
        if not sequence.reported_hits:
            sequence.admitted_at = now
            sequence.report.queue_s = now - sequence.arrived_at
            sequence.report.cached = hit.tokens_by_tier(self._block_size)
            sequence.reported_hits = not sequence.loading

    def _report_load(self, sequence: Sequence, hit: HitPlan, miss_reason: MissReason | None, now: float) -> None:
        borrowed = hit.tokens % self._block_size if hit.partial_tier == Tier.DEVICE else 0
        loaded, seconds = hit.tokens - borrowed > sequence.computed, now - sequence.table.used_at
        sequence.computed, sequence.expected_cached = hit.tokens, 0
        if not sequence.reported_hits:
            sequence.reported_hits = True
            sequence.report.cached = hit.tokens_by_tier(self._block_size)
            sequence.report.miss_reason = miss_reason
            if loaded or miss_reason:
                sequence.report.load_s = seconds
            else:
                sequence.report.queue_s += seconds
