"""Hits and saves for a model with groups. Only the pages of one resume point are loaded, so that is chosen first.

    admitted ──Lookup──▶ Held ──▶ load for the deepest point ──▶ resume at the deepest that the device now has
                                    ▲          │ cut short
                                    └──────────┘ a peer's point gives way to the worker's own

A sequence that resumes before the end of the cached spine computes the rest in pages of its own.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import HitPlan, Span, plan_hit
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Tier
from kvtier.core.keys import Key
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.bridge.transfers import ANSWER_S, LeafSlot
from kvtier_workers.engine.groups.paging import Paging
from kvtier_workers.engine.groups.table import GroupedTable, Page
from kvtier_workers.engine.reuse import PrefixReuse
from kvtier_workers.engine.sequence import Sequence
from kvtier_workers.engine.tails.reuse import TailReuse
from kvtier_workers.messages import Held, Lookup, MissReason


@dataclass(slots=True)
class _Run:
    """A sequence from one admission until it stops running. Points are counted in blocks."""

    table: GroupedTable
    lookup_id: int | None = None  # until it is answered
    held: Held | None = None  # until its points are chosen
    to_load: list[int] = field(default_factory=list)  # points, the deepest last
    skip: tuple[Tier, ...] = ()
    came_from: dict[Key, Tier] = field(default_factory=dict)
    miss_reason: MissReason | None = None
    own_point: int = 0  # the deepest that this worker's tiers have
    spine_end: int = 0
    kept: dict[Key, Entry] = field(default_factory=dict)  # pages that it has resumed from or shared; not all are held
    hit: HitPlan | None = None  # in whole blocks, while a partial one is loaded after them
    kept_blocks: int = 0  # of a spine that is a window


class GroupReuse(PrefixReuse):
    """Without `ask`, there is no tier below the device."""

    def __init__(
        self,
        pool: Pool,
        store: StoreClient,
        tails: TailReuse,
        block_size: int,
        paging: Paging,
        ask: Callable[[Lookup], None] | None,
    ) -> None:
        super().__init__(pool, store, tails, block_size)
        self._paging = paging
        self._has_full_spine = 0 not in paging.recent
        self._ask = ask
        self._ids = itertools.count()
        self._runs: dict[Sequence, _Run] = {}
        self._asked: dict[int, _Run] = {}

    @property
    def answer_due_at(self) -> float:
        return max((run.table.used_at + ANSWER_S for run in self._asked.values()), default=-math.inf)

    def hear(self, held: Held) -> None:
        if run := self._asked.pop(held.lookup_id, None):
            run.lookup_id, run.held = None, held

    def cached_slots(self, sequence: Sequence) -> list[int]:
        prefix, end = self._on_device(sequence)
        return [entry.slot for entry in (*prefix[:end], *self._entries(sequence, end).values())]

    def table_for(self, sequence: Sequence, running: list[Sequence], now: float) -> GroupedTable | None:
        """It holds all the spine that the device has, since the other pages for that may be in a tier below."""
        prefix, end = self._on_device(sequence)
        if end < len(sequence.reusable_keys) and any(self._will_keep(other, sequence, end) for other in running):
            return None
        if self.tails.is_coming(sequence, end):
            return None
        table = GroupedTable(self._pool, sequence.tenant, now, self._paging, self._block_size)
        table.resume(prefix[:end] if sequence.lacked_room else prefix, self._entries(sequence, end), end)
        return table

    def start(self, sequence: Sequence, now: float) -> None:
        run, keys = self._begin_run(sequence), sequence.reusable_keys
        sequence.computed, sequence.is_resuming = self._on_device(sequence)[1] * self._block_size, True
        if self._ask and sequence.computed < len(keys) * self._block_size:
            run.lookup_id = next(self._ids)
            self._asked[run.lookup_id] = run
            self._ask(Lookup(run.lookup_id, keys))
        else:
            run.held = Held(0, b"")
            self.advance(sequence, now)

    def advance(self, sequence: Sequence, now: float) -> None:
        run = self._runs[sequence]
        if run.lookup_id is not None:
            return
        if run.held:
            self._choose_points(sequence, run, run.held, now)
        self._store.check_load(sequence, now)
        if (load := sequence.load) and load.done:
            tiers = (tier for tier, count in load.loaded for _ in range(count) if tier)
            run.came_from |= dict(zip(sequence.keys[load.first_depth :], tiers, strict=False)) | load.leaves
            run.miss_reason = self._store.end_load(sequence, now)[1] or run.miss_reason
        if run.hit and not sequence.load:
            self._end_resuming(sequence, run, run.hit, now)
        elif not sequence.load:
            prefix, end = self._on_device(sequence)
            run.to_load = [point for point in run.to_load if end < point <= len(sequence.keys)]
            if run.to_load:
                self._load(sequence, run, prefix, now)
            else:
                self._resume(sequence, run, prefix, now)

    def seal(self, sequence: Sequence) -> None:
        run = self._runs.get(sequence) or self._begin_run(sequence)  # it was parked
        if sequence.writes:
            blocks = sequence.computed // self._block_size
            if self._has_full_spine:
                entries = run.table.sealed[self._seal_spine(sequence) :]
            else:
                entries = self._keep_spine(sequence, run, blocks)
            while sequence.points and sequence.points[0] <= blocks:
                point = sequence.points.pop(0)
                if point == blocks or not self._paging.has_state:  # a snapshot exists only where a chunk has ended
                    entries += self._keep(sequence, run, self._pages(point))
            self._store.save(entries, sequence.params.retention, run.table.used_at)
        run.table.slide(sequence.computed, sequence.slots_needed)

    def leave(self, sequence: Sequence, now: float) -> bool:
        run = self._runs.pop(sequence, None)
        was_resuming, sequence.is_resuming, sequence.points = sequence.is_resuming, False, []
        if sequence.load:
            return super().leave(sequence, now)
        if was_resuming:
            self._asked = {lookup_id: other for lookup_id, other in self._asked.items() if other is not run}
            sequence.table.release()
            return False
        blocks = sequence.computed // self._block_size
        if run and sequence.writes:
            self._keep(sequence, run, self._pages(blocks))
        leaves, directory = run.kept if run and self._has_full_spine else {}, self._pool.directory
        directory.touch([*sequence.keys[:blocks], *leaves], now)
        if sequence.writes:
            # Routers find a spine that is a window only by its head, so that is offered too.
            spine = sequence.table.sealed if self._has_full_spine else map(directory.get, sequence.keys[:blocks])
            sequence.allow_disk(entries := [*filter(None, spine), *leaves.values()])
            self._store.save(entries, sequence.params.retention, now)
        return True

    def _begin_run(self, sequence: Sequence) -> _Run:
        assert isinstance(sequence.table, GroupedTable)
        run = self._runs[sequence] = _Run(sequence.table)
        return run

    def _will_keep(self, other: Sequence, sequence: Sequence, end: int) -> bool:
        """Whether a running sequence is yet to reach the point at which the two part. It is told to keep that point."""
        keys, others = sequence.keys, other.keys
        if not (other.writes or other.loading) or others[end : end + 1] != keys[end : end + 1]:
            return False
        depths = range(min(len(sequence.reusable_keys), len(others)))
        point = bisect.bisect_left(depths, True, end, key=lambda depth: keys[depth] != others[depth])
        if other.computed >= point * self._block_size:
            return False
        if self._has_full_spine and point not in other.points:
            bisect.insort(other.points, point)
        return True

    def _choose_points(self, sequence: Sequence, run: _Run, held: Held, now: float) -> None:
        keys, directory = sequence.reusable_keys, self._pool.directory
        below = {key: Tier(tier) for key, tier in zip(keys, held.tiers, strict=False) if tier} | held.leaves
        on_device = len(self._prefix(sequence))
        spine = [(Tier.DEVICE, on_device), *((below.get(key), 1) for key in keys[on_device:])]

        def plan(skip: tuple[Tier, ...]) -> HitPlan:
            return self._plan(sequence, spine, lambda key: Tier.DEVICE if key in directory else below.get(key), skip)

        hit = plan(())
        pages = max(hit.tokens // self._block_size - on_device, 0) * self._has_full_spine
        pages += sum(leaf.tier != Tier.DEVICE for leaf in hit.leaves)
        skip = self._store.load_policy.tiers_to_skip(sequence.computed, hit.tokens, now, pages)
        run.held, run.skip = None, () if sequence.load_only else skip
        if run.skip:
            hit = plan(run.skip)
        run.own_point = hit.tokens // self._block_size
        run.spine_end = run.own_point + hit.unusable_blocks if self._has_full_spine else 0
        run.miss_reason = "recompute_faster" if hit.skipped else None
        run.to_load = [run.own_point]
        if self._ask and (peer := sequence.params.peer) and min(peer.blocks, len(keys)) > run.own_point:
            run.to_load.append(min(peer.blocks, len(keys)))
        leaves = [sequence.key(depth, number) for number, depth in self._pages(run.to_load[-1]) if number]
        directory.use(sequence.tenant, sequence.keys + leaves, now, again=sequence.admitted_at is not None)
        self._store.touch(sequence, now, leaves + self.tails.stored_keys(sequence), skips_head=not self._has_full_spine)
        self._report_start(sequence, hit, run.table.used_at)

    def _load(self, sequence: Sequence, run: _Run, prefix: list[Entry], now: float) -> None:
        """If the pool is short of pages for it, the scheduler makes room, and this is called again."""
        point, table = run.to_load[-1], run.table
        entries = self._entries(sequence, point)
        table.resume(prefix[:point], entries, point)
        if not table.grow_to(sequence.slots_needed):
            return
        run.to_load.pop()
        missing = [page for page in self._pages(point) if page not in entries]
        if self._has_full_spine:
            pages = {sequence.key(depth, number): (number, depth) for number, depth in missing}
            keys, gap = sequence.keys[len(table.sealed) : point], None
            leaves = list(itertools.starmap(LeafSlot, zip(pages, table.expect(pages), strict=True)))
        else:
            depths = range(missing[0][1], missing[-1][1] + 1)  # a fetch takes an unbroken stretch
            table.expect({sequence.keys[depth]: (0, depth) for depth in depths})
            keys, leaves = sequence.keys[depths.start : depths.stop], []
            gap = range(sequence.computed // self._block_size, depths.start)
        self._store.load(sequence, table, keys, now, skip=run.skip, patient=sequence.load_only, leaves=leaves, gap=gap)

    def _resume(self, sequence: Sequence, run: _Run, prefix: list[Entry], now: float) -> None:
        def tier_of(key: Key) -> Tier | None:
            return run.came_from.get(key, Tier.DEVICE) if key in self._pool.directory else None

        hit = self._plan(sequence, [(tier_of(entry.block.key), 1) for entry in prefix], tier_of)
        end = run.kept_blocks = hit.tokens // self._block_size
        entries = self._entries(sequence, end)
        run.table.resume(prefix[:end], entries, end)
        run.table.slide(hit.tokens, sequence.slots_needed)
        run.kept = {entry.block.key: entry for entry in entries.values()}
        sequence.lacked_room = not run.table.grow_to(sequence.slots_needed)
        if self._has_full_spine:
            prompt_end = sequence.prompt_tokens // self._block_size
            points = {*sequence.points, *sequence.resume_points(hit), run.spine_end, prompt_end}
            sequence.points = sorted(point for point in points if point > end)
        else:
            hit = hit._replace(blocks={max(hit.blocks): end} if end else {})  # no more than the window was read
        if not sequence.reported_hits:
            sequence.report.unusable = max(run.spine_end - max(end, run.own_point), 0) * self._block_size
        run.hit, wanted = hit, self.tails.wanted(sequence, end, end, is_asking=bool(run.came_from))
        if wanted and self._ask and run.table.cover(hit.tokens, hit.tokens + 1) > hit.tokens:
            leaves = self.tails.expect(sequence, end, wanted[end])
            self._store.load(sequence, run.table, [], now, skip=run.skip, leaves=leaves, gap=range(end, end))
        else:
            self._end_resuming(sequence, run, hit, now)

    def _end_resuming(self, sequence: Sequence, run: _Run, hit: HitPlan, now: float) -> None:
        sequence.is_resuming = False
        # Others may have asked it for earlier points while its partial block was loading.
        sequence.points = [point for point in sequence.points if point * self._block_size > hit.tokens]
        self._report_load(sequence, self.tails.resume(sequence, hit, run.came_from), run.miss_reason, now)

    def _keep(self, sequence: Sequence, run: _Run, pages: Iterable[Page]) -> list[Entry]:
        """Returns those that it had not kept yet."""
        entries = []
        for number, depth in pages:
            if not ((entry := run.kept.get(key := sequence.key(depth, number))) and entry.listed):
                run.kept[key] = run.table.keep(number, depth, sequence.block(depth, number))
                entries.append(run.kept[key])
        return entries

    def _keep_spine(self, sequence: Sequence, run: _Run, blocks: int) -> list[Entry]:
        """A spine that is a window keeps every block: they tie its chain together, and each is a resume point."""
        first, run.kept_blocks = run.kept_blocks, blocks
        in_prompt = sequence.keys[first : min(blocks, sequence.prompt_tokens // self._block_size)]
        sequence.report.written += sum(key not in self._pool.directory for key in in_prompt) * self._block_size
        entries = self._keep(sequence, run, [(0, depth) for depth in range(first, blocks)])
        self.tails.sealed(sequence, range(first, blocks))
        return entries

    def _on_device(self, sequence: Sequence) -> tuple[list[Entry], int]:
        """Its spine there, and the deepest point at which it can resume without a load."""
        prefix, directory = self._prefix(sequence), self._pool.directory
        hit = self._plan(sequence, [(Tier.DEVICE, len(prefix))], lambda key: Tier.DEVICE if key in directory else None)
        return prefix, hit.tokens // self._block_size

    def _prefix(self, sequence: Sequence) -> list[Entry]:
        return self._pool.directory.match(sequence.reusable_keys) if self._has_full_spine else []

    def _plan(
        self,
        sequence: Sequence,
        spine: Iterable[Span],
        tier_of: Callable[[Key], Tier | None],
        skip: tuple[Tier, ...] = (),
    ) -> HitPlan:
        if self._has_full_spine:
            return sequence.plan_hit(spine, skip, tier_of)
        keys, window = sequence.reusable_keys, (self._paging.spine,)
        everywhere = [(Tier.DEVICE, len(keys))]  # nothing before the window is needed
        return plan_hit(sequence.token_count, self._block_size, everywhere, skip, window, lambda _, i: tier_of(keys[i]))

    def _pages(self, point: int) -> list[Page]:
        groups = self._paging.recent.items()
        return [(number, depth) for number, group in groups for depth in range(group.first_needed(point), point)]

    def _entries(self, sequence: Sequence, point: int) -> dict[Page, Entry]:
        """Those of a point's pages that the device has."""
        get = self._pool.directory.get
        return {page: entry for page in self._pages(point) if (entry := get(sequence.key(page[1], page[0])))}
