"""Who runs in the next step: continuous batching with chunked prefill, cheap prompts first.

    waiting ──admit──▶ loading ──▶ prefilling ──▶ decoding ──▶ removed
       ▲                  └────────────┴─────────────┘ preempt, newest first

A sequence gets the slots for its whole prompt when it is admitted, so only decoding can run out of them. With
groups of layers it gets what its longest step needs, and a chunk borrows more while it runs (see `groups.table`).

`FairShares` orders the tenants. One tenant's prompts go by their arrival plus a multiple of the prefill that they still
need. So a cheap one passes an expensive one, but only if it arrives within that time of it, and none starves.

A step may be planned while the one before it is still on the device. No slot that a launched step reads or writes is
freed until that step has completed, so copies need not wait for the device's steps.
"""

import enum
import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from kvtier.cache.pool import Pool
from kvtier.core.costs import Meters
from kvtier_workers.bridge.fair_shares import CONTEST_EVERY_S, MAX_PASSED, AdmissionOrder, Claim, FairShares, Holdings
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.engine.block_table import BlockTable
from kvtier_workers.engine.groups.paging import PLAIN, Paging
from kvtier_workers.engine.parking import Parking
from kvtier_workers.engine.reuse import PrefixReuse
from kvtier_workers.engine.sequence import Sequence, Work

BATCH_TOKENS = {"cpu": 512, "cuda": 8192}
WARM_UP_TOKENS = {"cpu": 256, "cuda": 2048}  # a step that is large enough to show the speed of prefill
_PATIENCE = 20.0  # a prompt lets cheaper ones pass for so many times its own prefill
_SHORT_STEP_PARTS = 8
_EARLY_S = 1.0  # a short prompt that arrives so soon after an answer has resumed passes its recomputation
_FEWEST_TOKENS = 64  # a smaller chunk is mostly overhead
_MAX_LOADING = 8  # of one tenant
_MAX_NEW_TENANTS = 64  # that one round of admission looks at; they have waited longest


@dataclass(frozen=True, slots=True)
class SchedulerLimits:
    block_size: int
    max_running: int
    max_batch_tokens: int
    cheap_first: bool = True
    paging: Paging = PLAIN


class _Admission(enum.Enum):
    STARTED = enum.auto()
    NOT_READY = enum.auto()  # its tenant's next request may pass it
    NOT_NEEDED = enum.auto()  # its tenant has enough work for the next step
    NO_ROOM = enum.auto()


class Scheduler:
    def __init__(
        self, pool: Pool, store: StoreClient, reuse: PrefixReuse, meters: Meters, limits: SchedulerLimits
    ) -> None:
        self._meters = meters
        self._speeds = meters.speeds()
        self._pool = pool
        self._store = store
        self._limits = limits
        self._queues: dict[str, list[Sequence]] = {}  # by tenant: the preempted, then the others by arrival
        self.running: list[Sequence] = []  # oldest first
        self.launched: deque[list[Work]] = deque()  # oldest first; two at most
        self.preemptions = 0
        self._short_of_slots = False
        self._shares = FairShares[Sequence]()
        self._parking = Parking(pool, limits.block_size)
        self.reuse = reuse
        self._contest_at = -math.inf
        self._now = 0.0

    @property
    def waiting(self) -> list[Sequence]:
        return list(itertools.chain.from_iterable(self._queues.values()))

    @property
    def has_waiting(self) -> bool:
        return bool(self._queues)

    @property
    def decoding(self) -> bool:
        return any(s.decoding for s in self.running)

    def add(self, sequence: Sequence) -> None:
        self._shares.arrive(sequence.caller, sequence.arrived_at)
        if sequence.caller not in self._queues:
            self._contest_at = -math.inf
        self._queues.setdefault(sequence.caller, []).append(sequence)

    def remove(self, sequence: Sequence, now: float) -> None:
        """End a sequence in any state. Its full blocks stay cached."""
        sequence.ended = True
        if sequence in self.running:
            self._vacate(sequence, now)
        else:
            self._dequeue(sequence)
            if sequence in self._parking:
                self._parking.drop(sequence)
        self._shares.depart(sequence, sequence.caller, now)

    def arrange(self, now: float) -> None:
        """Give out slots: to running sequences, then to waiting ones."""
        self._speeds, self._now = self._meters.speeds(), now
        if in_turn := self._shares.in_turn:
            self._shares.follow_turn(in_turn.computed, now)
        for sequence in self.running:
            if sequence.loading:
                self.reuse.advance(sequence, now)
        self._short_of_slots = not self._grow_running(now)
        if not self._short_of_slots:
            self._admit(now)

    def batch(self) -> list[Work]:
        """Decodes come first, so that a long prefill delays them by one chunk at most.

        A prompt that ends in this step, or is being loaded, waits for the whole step. So those behind it get little.
        Only short prompts behind other short ones get more, so that a burst of them fills the step.
        """
        if self.launched and (self._short_of_slots or len(self.launched) > 1):
            return []  # preempting has to wait until the device is idle
        most = self._limits.max_batch_tokens
        short = max(most // _SHORT_STEP_PARTS, _FEWEST_TOKENS) if self._limits.cheap_first else most
        batch, prompts = self._ready()
        # A short prompt that waited out another tenant's turn does not also wait for the answers that it displaced.
        resumed = (s.table.used_at for s in prompts if s.generated and self._shares.is_shared)
        early_until = max(resumed, default=-math.inf) + _EARLY_S
        early = {s for s in prompts if s.arrived_at <= early_until and not s.generated and len(s.tokens) <= short}
        prompts.sort(key=lambda s: (self._shares.served_s(s.caller), s not in early, self._turn(s)))
        shared = self._shares.step_tokens(max((s.next_start for s in prompts), default=0), self._speeds, self._now)
        budget = chunk_budget = int(min(most - len(batch), max(shared, short)))
        for sequence in prompts:
            start, length = sequence.next_start, len(sequence.tokens)
            fills = length <= short and not sequence.loading
            tokens = 0 if sequence.loading else min(length - start, budget if fills else chunk_budget)
            if tokens and (tokens := sequence.table.cover(start, sequence.chunk_end(start, start + tokens)) - start):
                batch.append(Work(sequence, start, start + tokens, samples=start + tokens == length))
            budget = budget - tokens if fills else min(budget - tokens, short)
            chunk_budget = max(0, min(chunk_budget - tokens, budget, short))
        return self.reuse.tails.add_copies(batch)

    def launch(self, batch: list[Work]) -> None:
        self.launched.append(batch)
        for work in batch:
            work.sequence.launched += work.end - work.start

    def retire(self) -> list[Work]:
        """The oldest launched step has left the device: free the slots that were kept for its sake."""
        batch = self.launched.popleft()
        for work in batch:
            sequence = work.sequence
            sequence.launched -= work.end - work.start
            if sequence.spare_slots:
                self._pool.give_back(sequence.spare_slots)
                sequence.spare_slots = []
            if sequence.ended:
                self.reuse.tails.ran_in_vain(work)
            if sequence.ended and not sequence.launched:
                self.reuse.tails.leave(sequence, self._now)
                sequence.table.release()
        return batch

    def count_step(self, batch: list[Work]) -> None:
        prefills = [(work.sequence.caller, work.start, work.end) for work in batch if work.end - work.start > 1]
        self._shares.count_step(prefills, self._speeds)

    def complete(self, work: Work) -> None:
        """The work's KV is in the pool: share the blocks that it filled, and write them through."""
        work.sequence.computed = work.end
        self.reuse.seal(work.sequence)
        self.reuse.tails.ran(work)

    def _ready(self) -> tuple[list[Work], list[Sequence]]:
        """Of the running sequences that could take part in a step: the decodes, and those with a prompt or a load."""
        decodes, prompts = [], []
        for sequence in self.running:
            start, end = sequence.next_start, sequence.length
            if start >= end or sequence.awaits_mask or sequence.table.size < sequence.slots_needed:
                continue
            if sequence.loading or not sequence.decoding:
                prompts.append(sequence)
            else:
                decodes.append(Work(sequence, start, end, samples=True))
        del decodes[self._limits.max_batch_tokens :]
        if not self._limits.paging.is_plain:
            decodes = [work for work in decodes if work.sequence.table.cover(work.start, work.end) == work.end]
        return decodes, prompts

    def _turn(self, sequence: Sequence) -> float:
        if sequence.generated or not self._limits.cheap_first:
            return sequence.arrived_at
        return sequence.arrived_at + _PATIENCE * self._speeds.prefill_s(sequence.expected_start, len(sequence.tokens))

    def _waiting_in_turn(self, tenant: str) -> Iterator[Sequence]:
        """No turn is before its arrival, so the first few are known without looking at all of a long queue."""
        turns: list[tuple[float, int, Sequence]] = []
        for place, sequence in enumerate(self._queues[tenant].copy()):
            while turns and sequence.admitted_at is None and turns[0][0] <= sequence.arrived_at:
                yield heapq.heappop(turns)[-1]
            heapq.heappush(turns, (self._turn(sequence), place, sequence))
        yield from (sequence for _, _, sequence in sorted(turns))

    def _grow_running(self, now: float) -> bool:
        """Whether every running sequence got a slot for its next token, at no other's cost."""
        enough = True
        for sequence in list(self.running):
            while sequence.table.size < sequence.slots_needed and sequence in self.running:
                if self._parking.grow(sequence.table, sequence.slots_needed):
                    break
                if any(s.table.give_back_spare(s.next_start, s.slots_needed) for s in self.running if not s.loading):
                    continue
                enough = False
                if self._store.transfers.reclaim(1, now) or self.launched:
                    break
                self._preempt(self._shares.first_to_leave(self._claims()), now)
        return enough

    def _preempt(self, sequence: Sequence, now: float) -> None:
        self._vacate(sequence, now)
        sequence.most_computed = max(sequence.most_computed, sequence.computed)
        self._queues.setdefault(sequence.caller, []).insert(0, sequence)
        self.preemptions += 1

    def _vacate(self, sequence: Sequence, now: float) -> None:
        self.running.remove(sequence)
        self._shares.vacate(sequence, sequence.caller, now)
        if not self.reuse.leave(sequence, now):
            return
        self.reuse.tails.leave(sequence, now)
        if sequence.launched:
            return
        if self._shares.is_shared and not (sequence.writes or sequence.ended):
            self._parking.park(sequence)
        else:
            sequence.table.release()

    def _dequeue(self, sequence: Sequence) -> None:
        queue = self._queues.pop(sequence.caller)
        queue.remove(sequence)
        if queue:  # its tenant goes to the back
            self._queues[sequence.caller] = queue

    def _admit(self, now: float) -> None:
        """A request that finds no room holds up only its own tenant's."""
        if self._shares.in_turn and self._serve_guest(now):
            return
        if (winner := self._shares.winner) and not self._make_room(winner, now):
            return
        contests = now >= self._contest_at and self._shares.is_shared
        if not (self._queues and (contests or len(self.running) < self._limits.max_running)):
            return
        tenants = itertools.islice(self._queues, len(self.running) + _MAX_NEW_TENANTS)
        queues = {tenant: self._waiting_in_turn(tenant) for tenant in tenants}
        shape, passed, holdings = (self._limits.max_running, self._pool.slot_count), 0, None
        running = self._claims() if len(queues) > 1 else []
        order = AdmissionOrder(self._shares, *shape, running, queues, self._turn)
        for sequence in order:
            admission = self._try_start(sequence, now)
            if admission == _Admission.STARTED:
                holdings = None
                order.admitted(sequence.slots_needed)
            elif admission == _Admission.NOT_READY:
                order.skipped()
            elif admission == _Admission.NO_ROOM:
                if contests:
                    self._contest_at, holdings = now + CONTEST_EVERY_S, holdings or Holdings(*shape, self._claims())
                    claim, waited_s = self._waiting_claim(sequence), now - sequence.arrived_at
                    if self._shares.contest(holdings, claim, waited_s, sequence.most_computed, now):
                        self._contest_at = now
                        self._make_room(sequence, now)
                        return
                if (passed := passed + 1) == MAX_PASSED:
                    return

    def _serve_guest(self, now: float) -> bool:
        """Whether the turn is paused for another tenant's first token. No other request is admitted meanwhile."""
        shares, host = self._shares, self._shares.in_turn
        assert host
        if shares.may_pause(now) and not (host.loading or host.decoding):
            firsts = (next((s for s in queue if not s.generated), None) for queue in self._queues.values())
            claims = (self._waiting_claim(s) for s in firsts if s and not s.awaits_mask)
            room, computed = self._pool.available + host.table.size, host.computed // self._limits.block_size
            if not host.table.can_shrink:  # it would lose all, not just its tail
                spare = room - self._limits.paging.pages(computed + 1, prefilling=False)
                claims = (claim for claim in claims if claim.needed - len(claim.slots) <= spare)
            shares.pause(itertools.islice(claims, _MAX_NEW_TENANTS), room, computed, now)
        if not (guest := shares.guest):
            return False
        if guest.generated or guest.ended or (guest not in self.running and shares.is_guest_late(now)):
            shares.resume(now, is_running=host in self.running)
            return False
        if guest not in self.running:
            self._short_of_slots = bool(self.launched)
            if not self.launched:
                if host in self.running:
                    self._preempt(host, now)
                if self._try_start(guest, now) in (_Admission.NOT_READY, _Admission.NOT_NEEDED):
                    shares.resume(now, is_running=False)
        return True

    def _make_room(self, winner: Sequence, now: float) -> bool:
        """Whether its wait is over. Slots come free only when the device is idle and their blocks are saved."""
        if self.launched:
            self._short_of_slots = True
            return False
        holdings = Holdings(self._limits.max_running, self._pool.slot_count, self._claims())
        for victim in self._shares.victims(holdings, self._waiting_claim(winner), now):
            self._preempt(victim, now)
        if self._shares.winner and self._try_start(winner, now) in (_Admission.NOT_READY, _Admission.NOT_NEEDED):
            self._shares.leave(winner, now)
        return not self._shares.winner

    def _claims(self) -> list[Claim[Sequence]]:
        return [Claim(s, s.caller, s.table.held_slots, s.slots_needed) for s in self.running]

    def _waiting_claim(self, sequence: Sequence) -> Claim[Sequence]:
        prefix = self.reuse.cached_slots(sequence)
        return Claim(sequence, sequence.caller, prefix, sequence.slots_needed, bool(sequence.generated))

    def _try_start(self, sequence: Sequence, now: float) -> _Admission:
        if sequence.awaits_mask:
            return _Admission.NOT_READY
        if self._has_enough_work(sequence):
            return _Admission.NOT_NEEDED
        if len(self.running) >= self._limits.max_running:
            return _Admission.NO_ROOM
        if sequence in self._parking:
            if not self._get_slots(sequence, sequence.table, now):
                return _Admission.NO_ROOM
            self._parking.unpark(sequence)
            return _Admission.STARTED
        if not (table := self.reuse.table_for(sequence, self.running, now)):
            return _Admission.NOT_READY
        if not self._get_slots(sequence, table, now):
            table.release()
            return _Admission.NO_ROOM
        sequence.table = table
        self.reuse.start(sequence, now)
        return _Admission.STARTED

    def _get_slots(self, sequence: Sequence, table: BlockTable, now: float) -> bool:
        """If it gets them, it is running."""
        if not self._parking.grow(table, sequence.slots_needed):
            self._store.transfers.reclaim(self._parking.lacking(table, sequence.slots_needed), now)
            return False
        self._dequeue(sequence)
        self._shares.start(sequence)
        self.running.append(sequence)
        return True

    def _has_enough_work(self, sequence: Sequence) -> bool:
        """Admitting more than the next step can use would only evict blocks early."""
        own, turn = [s for s in self.running if s.caller == sequence.caller], self._turn(sequence)
        ahead = (s for s in own if s.decoding or (not s.loading and self._turn(s) <= turn))
        if self._shares.is_shared:  # `batch` lets short prompts pass answers that resume
            ahead = (s for s in ahead if s.decoding or not s.generated)
        tokens = sum(s.length - s.next_start for s in ahead)
        return sum(1 for s in own if s.loading) >= _MAX_LOADING or tokens >= self._limits.max_batch_tokens
