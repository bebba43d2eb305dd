"""The peers from which one worker's fetches keep failing, as behind a firewall. No I/O and no clock.

Such a peer is paused: the router neither counts on its blocks for that worker nor names it. After the pause one request
tries it again, and each further failure doubles the pause.
"""

import math
from dataclasses import dataclass, field

from kvtier.core.backoff import Backoff

FAILURES_IN_A_ROW = 3  # one fetch may only have come too late for the peer's blocks
PEERS_IN_A_ROW = 4  # then the fault is likely the worker's own, and a large fleet need not be tried pair by pair
FIRST_PAUSE_S = 5.0
MAX_PAUSE_S = 300.0
MAX_PEERS = 1024


@dataclass(slots=True)
class _Pause:
    failures: int = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_PAUSE_S, MAX_PAUSE_S))
    began_at: float = -math.inf
    ends_at: float = -math.inf

    def lengthen(self, asked_at: float, now: float) -> None:
        """Fetches that fail together count once."""
        if asked_at >= self.began_at:
            self.backoff.fail()
            self.began_at, self.ends_at = now, now + self.backoff.delay_s


class FailingPeers:
    """Peers go by their peer address."""

    def __init__(self) -> None:
        self.paused_until = -math.inf  # none is paused after this
        self._pauses: dict[str, _Pause] = {}
        self._of_all = _Pause()
        self._in_a_row: set[str] = set()

    def is_failing(self, address: str, now: float) -> bool:
        """From its first pause until a fetch works, or until none has been tried for long."""
        return self.is_paused(address, now - MAX_PAUSE_S)

    def pauses_all(self, now: float) -> bool:
        return now < self._of_all.ends_at

    def is_paused(self, address: str, now: float) -> bool:
        return any(now < pause.ends_at for pause in self._of(address))

    def asked(self, address: str, now: float) -> None:
        """If this fetch tries a peer again, the others wait for its outcome."""
        for pause in self._of(address):
            if pause.backoff.delay_s:
                pause.ends_at = now + pause.backoff.delay_s
                self.paused_until = max(self.paused_until, pause.ends_at)

    def failed(self, address: str, asked_at: float, now: float) -> None:
        pause = self._pauses[address] = self._pauses.pop(address, _Pause())
        if len(self._pauses) > MAX_PEERS:
            del self._pauses[next(iter(self._pauses))]
        pause.failures += 1
        if pause.failures >= FAILURES_IN_A_ROW:
            pause.lengthen(asked_at, now)
        if len(self._in_a_row) < PEERS_IN_A_ROW:
            self._in_a_row.add(address)
        if len(self._in_a_row) == PEERS_IN_A_ROW:
            self._of_all.lengthen(asked_at, now)
        self.paused_until = max(self.paused_until, pause.ends_at, self._of_all.ends_at)

    def worked(self, address: str) -> None:
        self._pauses.pop(address, None)
        if self._in_a_row:
            self._of_all, self._in_a_row = _Pause(), set()

    def forget(self, address: str) -> None:
        """The peer has started anew, perhaps with other settings."""
        if address in self._pauses:
            self.worked(address)

    def _of(self, address: str) -> list[_Pause]:
        return [self._of_all, pause] if (pause := self._pauses.get(address)) else [self._of_all]
