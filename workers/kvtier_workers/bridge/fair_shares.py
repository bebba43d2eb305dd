"""How tenants share an engine: its places, the slots of its pool, and the time of its steps. Any engine can use it.

A tenant's share is its part of the places or of the pool, whichever is larger. The smallest share is admitted first.
If its request finds no room, there are two ways to get some from other tenants' newest requests:

    at once     while that makes the shares more even
    in a turn   for a request that cannot run beside the others: it runs for a slice of time, and then they do

An engine whose preempted requests lose only their tails can pause a turn for a guest, until that has its first token.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvtier.core.costs import Speeds

_Request = TypeVar("_Request")

CONTEST_EVERY_S = 0.1  # counting what each tenant holds takes time
MAX_PASSED = 16  # requests without room that one round of admission looks past
_LARGE = 1 / 3  # a share with which a single request can keep others out
_PATIENCE_S = 5.0  # a tenant is shut out for so long before its turn, unless that is urgent
_SLICE_S = 0.5
_BUSY_FACTOR = 2  # a tenant with more than so many times another's requests pays so many times as much for its prefill
_HAND_OVER_S = 3.0  # for the victims' slots to come free
_REDO_FACTOR = 4.0  # a longer pause after a turn, for each second that it spent on computing again what it had lost
_SMALL = 1 / 16  # of the room; a guest that needs no more may be of a busy tenant
_HEAD_START_S = 1.0  # of prefill, for a tenant that had none to do
_SHARED_STEP_S = 0.4
_SHARED_FOR_S = 600.0
_KEPT_TENANTS = 4096


@dataclass(slots=True)
class Claim(Generic[_Request]):
    """`slots` are those that a running request holds, or the cached prefix of a waiting one. `needed` includes them."""

    request: _Request
    tenant: str
    slots: Sequence[int]
    needed: int
    has_answered: bool = False


class Holdings(Generic[_Request]):
    """The running requests, oldest first. A slot that several hold counts for the oldest, which leaves last."""

    def __init__(self, places: int, slot_count: int, running: Iterable[Claim[_Request]]) -> None:
        self._places = places
        self._slot_count = slot_count
        self._held: set[int] = set()
        self._tenants: dict[str, list[tuple[_Request, int]]] = {}
        for claim in running:
            self._tenants.setdefault(claim.tenant, []).append((claim.request, self.new_slots(claim)))
            self._held.update(claim.slots)

    def new_slots(self, claim: Claim[_Request]) -> int:
        return max(claim.needed, len(claim.slots)) - len(self._held.intersection(claim.slots))

    def share(self, tenant: str) -> float:
        own = self._tenants.get(tenant, [])
        return self._share(len(own), sum(slots for _, slots in own))

    def largest_share(self, but: str) -> float:
        return max((self.share(tenant) for tenant in self._tenants if tenant != but), default=0.0)

    def most_slots(self, but: str) -> int:
        return max((sum(n for _, n in own) for tenant, own in self._tenants.items() if tenant != but), default=0)

    def is_large(self, claim: Claim[_Request]) -> bool:
        return self.new_slots(claim) > _LARGE * self._slot_count

    def victims(self, claim: Claim[_Request], spared: _Request | None, *, evenly: bool) -> list[_Request] | None:
        """The other tenants' requests that must leave for it to fit, or None if not enough of them may."""
        places = {tenant: len(own) for tenant, own in self._tenants.items()}
        slots = {tenant: sum(count for _, count in own) for tenant, own in self._tenants.items()}
        new_slots = self.new_slots(claim)
        wanted = self._share(places.get(claim.tenant, 0) + 1, slots.get(claim.tenant, 0) + new_slots)
        lacks_places = sum(places.values()) + 1 - self._places
        lacks_slots = sum(slots.values()) + new_slots - self._slot_count
        others = {
            tenant: [item for item in own if item[0] is not spared]
            for tenant, own in self._tenants.items()
            if tenant != claim.tenant
        }

        def share(tenant: str) -> float:
            return self._share(places[tenant], slots[tenant])

        def may_lose(tenant: str) -> bool:
            """Neither side of such a trade can undo it, so requests do not preempt each other by turns."""
            left = self._share(places[tenant] - 1, slots[tenant] - others[tenant][-1][1])
            return not evenly or left >= wanted or (share(tenant) > _LARGE and share(tenant) >= 2 * wanted)

        victims = []
        while lacks_places > 0 or lacks_slots > 0:
            if (loser := max((t for t in others if others[t] and may_lose(t)), key=share, default=None)) is None:
                return None
            request, count = others[loser].pop()
            victims.append(request)
            places[loser], slots[loser] = places[loser] - 1, slots[loser] - count
            lacks_places, lacks_slots = lacks_places - 1, lacks_slots - count
        return victims

    def _share(self, places: int, slots: int) -> float:
        return max(places / self._places, slots / self._slot_count)


@dataclass(slots=True)
class _Turn(Generic[_Request]):
    request: _Request
    tenant: str
    reached: int  # the most tokens that it ever had computed
    began_at: float
    resumed_at: float
    caught_up_at: float = math.inf
    guest: _Request | None = None
    paused_at: float = 0.0
    kept_slots: int = -1  # of those that it had computed, in its latest pause


class FairShares(Generic[_Request]):
    def __init__(self) -> None:
        self.winner: _Request | None = None  # room is being made for it, so no other request is admitted
        self._won_at = 0.0
        self._turn: _Turn[_Request] | None = None
        self._next_turn_at = -math.inf
        self._turn_at: dict[str, float] = {}  # when each tenant may have its next
        self._requests: Counter[str] = Counter()
        self._left_at: dict[str, float] = {}
        self._served_s: dict[str, float] = {}  # start-time fair queueing
        self._virtual_s = 0.0
        self._latest_tenant = ""
        self._shared_until = -math.inf

    @property
    def in_turn(self) -> _Request | None:
        """No other tenant takes its room."""
        return self._turn.request if self._turn else None

    @property
    def guest(self) -> _Request | None:
        """The turn is paused for it."""
        return self._turn.guest if self._turn else None

    @property
    def is_shared(self) -> bool:
        return len(self._requests) > 1

    def arrive(self, tenant: str, now: float) -> None:
        self._requests[tenant] += 1
        if self._latest_tenant not in ("", tenant):
            self._shared_until = now + _SHARED_FOR_S
        self._latest_tenant = tenant

    def depart(self, request: _Request, tenant: str, now: float) -> None:
        self.leave(request, now)
        self._requests[tenant] -= 1
        if not self._requests[tenant]:
            del self._requests[tenant]
            self._left_at.pop(tenant, None)

    def left_at(self, tenant: str) -> float:
        """When one of its requests last stopped running. Its older requests have waited only since then."""
        return self._left_at.get(tenant, -math.inf)

    def contest(
        self, holdings: Holdings[_Request], claim: Claim[_Request], waited_s: float, reached: int, now: float
    ) -> bool:
        """Whether others must leave for it, which makes it the `winner`. `reached` is its most tokens so far."""
        victims = holdings.victims(claim, self.in_turn, evenly=True)
        # Turn upon turn would leave small answers no time to compute again what each turn displaces.
        may_hurry = not reached or claim.needed <= 2 * holdings.most_slots(but=claim.tenant)
        if victims is None and self._may_have_turn(holdings, claim, waited_s, now, may_hurry):
            victims = holdings.victims(claim, None, evenly=False)
            if victims:
                self._turn = _Turn(claim.request, claim.tenant, reached, now, now)
        if victims:
            self.winner, self._won_at = claim.request, now
        return bool(victims)

    def victims(self, holdings: Holdings[_Request], claim: Claim[_Request], now: float) -> list[_Request]:
        """Those that have yet to leave for the winner. It loses the room if that has become unfair or is slow."""
        victims = holdings.victims(claim, self.in_turn, evenly=claim.request is not self.in_turn)
        if victims is None or now > self._won_at + _HAND_OVER_S:
            self.leave(claim.request, now)
            return []
        return victims

    def start(self, request: _Request) -> None:
        if request is self.winner:
            self.winner = None

    def vacate(self, request: _Request, tenant: str, now: float) -> None:
        """It has stopped running."""
        self._left_at[tenant] = now
        if self.guest is None:
            self.leave(request, now)

    def leave(self, request: _Request, now: float) -> None:
        """It is the winner, or in its turn, no more."""
        if request is self.winner:
            self.winner = None
        if (turn := self._turn) and turn.request is request:
            redo_s = min(turn.caught_up_at, now) - turn.began_at
            self._turn, self._next_turn_at = None, now + _SLICE_S
            self._turn_at.pop(turn.tenant, None)
            self._turn_at[turn.tenant] = now + _REDO_FACTOR * redo_s
            if len(self._turn_at) > _KEPT_TENANTS:
                del self._turn_at[next(iter(self._turn_at))]

    def follow_turn(self, computed: int, now: float) -> None:
        """`in_turn` has so many tokens. Its slice begins once it is back where it was, so no turn is in vain."""
        if (turn := self._turn) and turn.request is not self.winner and not turn.guest and computed >= turn.reached:
            turn.caught_up_at = min(turn.caught_up_at, now)
            if now >= turn.caught_up_at + max(_SLICE_S, turn.caught_up_at - turn.began_at):
                self.leave(turn.request, now)

    def may_pause(self, now: float) -> bool:
        return bool((turn := self._turn) and not (turn.guest or self.winner) and now >= turn.resumed_at + _SLICE_S)

    def pause(self, claims: Iterable[Claim[_Request]], room: int, computed_slots: int, now: float) -> None:
        """Make one of these the `guest`, if the turn keeps more than in its last pause, and so is sure to end.

        `room` is the slots that are free or the turn's.
        """
        turn = self._turn
        assert turn
        for claim in sorted(claims, key=lambda claim: self.served_s(claim.tenant)):
            needed = claim.needed - len(claim.slots)
            kept_slots = min(computed_slots, room - needed)
            is_urgent = needed <= _SMALL * room or not self._is_busy(claim.tenant)
            if claim.tenant != turn.tenant and is_urgent and kept_slots > turn.kept_slots:
                turn.guest, turn.paused_at, turn.kept_slots = claim.request, now, kept_slots
                return

    def is_guest_late(self, now: float) -> bool:
        return bool(self._turn and now > self._turn.paused_at + _HAND_OVER_S)

    def resume(self, now: float, *, is_running: bool) -> None:
        """End the pause, which does not count as a part of the turn."""
        turn = self._turn
        assert turn
        turn.began_at += now - turn.paused_at
        turn.caught_up_at += now - turn.paused_at
        turn.guest, turn.resumed_at = None, now
        if not is_running:
            self.winner, self._won_at = turn.request, now

    def _may_have_turn(
        self, holdings: Holdings[_Request], claim: Claim[_Request], waited_s: float, now: float, may_hurry: bool
    ) -> bool:
        if self._turn or now < max(self._next_turn_at, self._turn_at.get(claim.tenant, -math.inf)):
            return False
        share = holdings.share(claim.tenant)
        is_shut_out = not share or (share < _LARGE and holdings.is_large(claim))
        waited_s = min(waited_s, now - self.left_at(claim.tenant))
        is_urgent = may_hurry and not (claim.has_answered or self._is_busy(claim.tenant))
        is_due = waited_s >= _PATIENCE_S or (is_urgent and holdings.largest_share(but=claim.tenant) > _LARGE)
        return is_shut_out and is_due

    def _is_busy(self, tenant: str) -> bool:
        requests = self._requests[tenant]
        return requests > _BUSY_FACTOR and requests > _BUSY_FACTOR * min(self._requests.values())

    def first_to_leave(self, running: Sequence[Claim[_Request]]) -> _Request:
        """When an answer finds no slot: the newest request of the tenant that keeps most without it."""
        newest: dict[str, tuple[int, int]] = {}  # what the tenant keeps, and the request's index
        totals: dict[str, int] = {}
        for index, claim in enumerate(running):
            if claim.request is not self.in_turn:
                newest[claim.tenant] = totals.get(claim.tenant, 0), index
            totals[claim.tenant] = totals.get(claim.tenant, 0) + claim.needed
        return running[max(newest.values(), default=(0, 0))[1]].request

    def served_s(self, tenant: str) -> float:
        """The tenant for which it is least gets the next step's prefill."""
        return max(self._served_s.get(tenant, -math.inf), self._virtual_s - _HEAD_START_S)

    def count_step(self, prefills: Sequence[tuple[str, int, int]], speeds: Speeds) -> None:
        """Each is a tenant, and its tokens [start, end) in the step."""
        if not prefills:
            return
        virtual_s = min(self.served_s(tenant) for tenant, _, _ in prefills)
        for tenant, start, end in prefills:
            seconds = speeds.prefill_s(start, end) or _SHARED_STEP_S / len(prefills)  # unless unmeasured
            self._served_s[tenant] = self.served_s(tenant) + seconds * (_BUSY_FACTOR if self._is_busy(tenant) else 1)
        self._virtual_s = max(self._virtual_s, virtual_s)
        if len(self._served_s) > _KEPT_TENANTS:
            self._served_s = dict(sorted(self._served_s.items(), key=lambda item: -item[1])[: _KEPT_TENANTS // 2])

    def step_tokens(self, start: int, speeds: Speeds, now: float) -> float:
        """The prefill from `start` that one step may have. A tenant that arrives must wait for the step under way."""
        token_s = speeds.prefill_s(start, start + 1)
        return _SHARED_STEP_S / token_s if token_s and now < self._shared_until else math.inf


class AdmissionOrder(Generic[_Request]):
    """The first request of each tenant's queue, the smallest share first. Ties go by `rank`, which is a time.

    A tenant's next request comes only if the one before was `admitted` or `skipped`.
    """

    def __init__(
        self,
        shares: FairShares[_Request],
        places: int,
        slot_count: int,
        running: Iterable[Claim[_Request]],
        queues: Mapping[str, Iterator[_Request]],
        rank: Callable[[_Request], float],
    ) -> None:
        self._shares = shares
        self._shape = places, slot_count
        self._queues = queues
        self._rank = rank
        self._places: Counter[str] = Counter()
        self._slots: Counter[str] = Counter()
        for claim in running:
            self._places[claim.tenant] += 1
            self._slots[claim.tenant] += claim.needed
        self._heads: list[tuple[float, float, str, _Request]] = []
        self._tenant = ""
        for tenant in queues:
            self._push(tenant)

    def __iter__(self) -> Iterator[_Request]:
        while self._heads:
            *_, self._tenant, request = heapq.heappop(self._heads)
            yield request

    def admitted(self, slots: int) -> None:
        self._places[self._tenant] += 1
        self._slots[self._tenant] += slots
        self._push(self._tenant)

    def skipped(self) -> None:
        self._push(self._tenant)

    def _push(self, tenant: str) -> None:
        if (request := next(self._queues[tenant], None)) is not None:
            share = max(self._places[tenant] / self._shape[0], self._slots[tenant] / self._shape[1])
            rank = max(self._rank(request), self._shares.left_at(tenant))
            heapq.heappush(self._heads, (share, rank, tenant, request))
