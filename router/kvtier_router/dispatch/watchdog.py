"""One timer for all running attempts. It moves them off hung workers, and moves their load to a worker's new session.

A hung worker may only be slow, so the watchdog fails nothing: an attempt stays unless a ready worker can take it.
"""

import asyncio
import time

from kvtier_router.dispatch.attempt import Attempt
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.snapshot import FleetSnapshot
from kvtier_router.routing.request_state import MAX_LOST_WORKERS, FailoverCause

GRACE_S = 2.0  # without a token, on a worker that is stalled or has no session; a broken Watch is back sooner
_TICK_S = 0.1


class AttemptWatchdog:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._snapshot: FleetSnapshot | None = None
        self._attempts: set[Attempt] = set()
        self._idle: dict[Attempt, tuple[int, float]] = {}  # on hung workers: the answer's length, and since when
        self._timer: asyncio.TimerHandle | None = None

    def add(self, attempt: Attempt) -> None:
        self._attempts.add(attempt)
        self._schedule_tick()

    def remove(self, attempt: Attempt) -> None:
        self._attempts.remove(attempt)

    def snapshot(self) -> FleetSnapshot:
        """The fleet, with every running attempt counted on its worker's present view."""
        if (snapshot := self._fleet.snapshot()) is not self._snapshot:
            self._snapshot = snapshot
            for attempt in self._attempts:
                if (session := snapshot.sessions.get(attempt.address)) and session.view is not attempt.view:
                    attempt.move_to(session.view)
        return snapshot

    def _schedule_tick(self) -> None:
        if self._attempts and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._schedule_tick()
        snapshot, now = self.snapshot(), time.monotonic()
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


def _can_move(attempt: Attempt, snapshot: FleetSnapshot) -> bool:
    state = attempt.state
    if attempt.address not in state.hung and state.lost_workers + 1 >= MAX_LOST_WORKERS:
        return False
    ready = (view for group in state.groups(snapshot) for view in group.ready)
    return any(view.device_tokens >= state.tokens for view in ready)
