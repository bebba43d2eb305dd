"""One timer for all running attempts. It moves them off hung workers, and moves their load to a worker's new session.

A hung worker may only be slow, so the watchdog fails nothing: an attempt stays unless a ready worker can take it.
A client may leave before a hang shows, and send the request again. So the watchdog follows that worker for a while.
"""

import asyncio
import time
from collections.abc import Callable

from kvtier_router.dispatch.attempt import Attempt
from kvtier_router.dispatch.poison_requests import REMEMBER_S, Digest, request_digest
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.snapshot import FleetSnapshot, WorkerGroup
from kvtier_router.fleet.view import WorkerView
from kvtier_router.routing.request_state import MAX_LOST_WORKERS, FailoverCause, RequestState

GRACE_S = 2.0  # without a token, on a worker that is stalled or has no session; a broken Watch is back sooner
_TICK_S = 0.1
_DOUBT_S = 0.5  # how far the start of a stall, as a worker reports it, may be off
_MAX_SUSPECTS = 4096


class AttemptWatchdog:
    def __init__(self, fleet: Fleet, add_loss: Callable[[Digest, float], None]) -> None:
        self._fleet = fleet
        self._add_loss = add_loss
        self._suspects: dict[tuple[Digest, WorkerView], tuple[float, float]] = {}  # when they came and left
        self._snapshot: FleetSnapshot | None = None
        self._attempts: set[Attempt] = set()
        self._idle: dict[Attempt, tuple[int, float]] = {}  # on hung workers: the answer's length, and since when
        self._timer: asyncio.TimerHandle | None = None

    def add(self, attempt: Attempt) -> None:
        self._attempts.add(attempt)
        self._schedule_tick()

    def remove(self, attempt: Attempt) -> None:
        self._attempts.remove(attempt)

    def suspect(self, attempt: Attempt) -> None:
        """Its client has left. If its worker turns out to have hung while it had the request, that is a loss."""
        if (not attempt.answered or attempt.view.stalled_s > _DOUBT_S) and attempt.address not in attempt.state.hung:
            key = request_digest(attempt.state.prepared), attempt.view
            self._suspects.setdefault(key, (attempt.began_at, time.monotonic()))
            if len(self._suspects) > _MAX_SUSPECTS:
                del self._suspects[next(iter(self._suspects))]
            self._schedule_tick()

    def snapshot(self) -> FleetSnapshot:
        """The fleet, with every running attempt counted on its worker's present view."""
        if (snapshot := self._fleet.snapshot()) is not self._snapshot:
            self._snapshot = snapshot
            for attempt in self._attempts:
                if (session := snapshot.sessions.get(attempt.address)) and session.view is not attempt.view:
                    attempt.move_to(session.view)
        return snapshot

    def _schedule_tick(self) -> None:
        if (self._attempts or self._suspects) and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._schedule_tick()
        snapshot, now = self.snapshot(), time.monotonic()
        self._judge_suspects(snapshot, now)
        before, self._idle = self._idle, {}
        for attempt in self._attempts:
            session = snapshot.sessions.get(attempt.address)
            if session and session.view not in snapshot.stalled:
                continue
            tokens, since = before.get(attempt, (None, now))
            if tokens != len(attempt.state.answer):
                since = now
            self._idle[attempt] = len(attempt.state.answer), since
            if now - since >= GRACE_S and _can_move(attempt, snapshot):
                if session:
                    attempt.abandon(FailoverCause.STALLED)
                else:
                    attempt.abandon(FailoverCause.DRAINING if attempt.view.draining else FailoverCause.SILENT)

    def _judge_suspects(self, snapshot: FleetSnapshot, now: float) -> None:
        for (digest, view), (began_at, left_at) in list(self._suspects.items()):
            alive_at = view.heard_at - view.stalled_s
            if view in snapshot.stalled or view not in snapshot.addresses or alive_at > left_at + _DOUBT_S:
                del self._suspects[digest, view]
                if view in snapshot.stalled and began_at - _DOUBT_S <= alive_at <= left_at + _DOUBT_S:
                    self._add_loss(digest, now)


def would_hang_the_last(state: RequestState, group: WorkerGroup, snapshot: FleetSnapshot, lost_workers: int) -> bool:
    """Whether a request that has cost all but one of the workers that it may would now get the only one that runs."""
    if lost_workers + 1 < MAX_LOST_WORKERS or time.monotonic() > group.had_siblings_at + REMEMBER_S:
        return False
    running = [view for view in group.ready if view not in state.dead]
    return len(running) == 1 and snapshot.addresses[running[0]] not in state.hung


def _can_move(attempt: Attempt, snapshot: FleetSnapshot) -> bool:
    state = attempt.state
    if attempt.address not in state.hung and state.lost_workers + 1 >= MAX_LOST_WORKERS:
        return False
    lost_workers = state.lost_workers + (attempt.address not in state.hung)
    groups = (
        group for group in state.groups(snapshot) if not would_hang_the_last(state, group, snapshot, lost_workers)
    )
    ready = (view for group in groups for view in group.ready)
    return any(view.device_tokens >= state.tokens for view in ready)
