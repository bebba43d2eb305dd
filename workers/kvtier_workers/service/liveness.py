"""For how long the engine has owed a sign of life. Heartbeats come from the service, so only it can tell.

With requests, the engine owes their progress. Without, it owes the answer to a ping: otherwise a hung engine would
look healthy as soon as its requests had left.
"""

from collections.abc import Callable

from kvtier_workers import messages as m

PING_AFTER_S = 1.0


class EngineLiveness:
    def __init__(self, send: Callable[[m.Ping], None], now: float) -> None:
        self._send = send
        self._heard_at = now
        self._owed_since: float | None = None
        self._pinged = False

    def hear(self, now: float) -> None:
        self._heard_at, self._owed_since, self._pinged = now, None, False

    def check(self, now: float, requests: int) -> float:
        """Call it often. Returns the seconds of the stall."""
        if self._owed_since is None:
            if not requests and now - self._heard_at < PING_AFTER_S:
                return 0.0
            self._owed_since = now
        if not (requests or self._pinged):
            self._pinged = True
            self._send(m.Ping())
        return now - self._owed_since
