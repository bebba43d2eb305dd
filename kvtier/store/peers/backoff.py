"""Which peers to leave alone for now: those that failed, and those that were too slow twice in a row."""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvtier.core.backoff import Backoff
from kvtier.store.messages import FetchEndReason

FIRST_GAP_S = 1.0
MAX_GAP_S = 30.0
MAX_ADDRESSES = 1024


@dataclass(slots=True)
class _Pause:
    reason: FetchEndReason
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_GAP_S, MAX_GAP_S))
    ends_at: float = 0.0
    trying: bool = True  # a fetch was let through since the last verdict


class PeerBackoff:
    def __init__(self) -> None:
        self._pauses: OrderedDict[str, _Pause] = OrderedDict()

    def refusal(self, address: str, now: float) -> FetchEndReason | None:
        """Why a fetch may not try this peer. When a pause is over, one may, and the others wait for its verdict."""
        if not (pause := self._pauses.get(address)):
            return None
        if now < pause.ends_at:
            return pause.reason
        pause.ends_at, pause.trying = now + pause.backoff.delay_s, True
        return None

    def served(self, address: str) -> None:
        self._pauses.pop(address, None)

    def failed(self, address: str, now: float) -> None:
        self._pause(address, "failed", now)

    def was_slow(self, address: str, now: float) -> None:
        """The first time is forgiven: it may have been spent on connecting."""
        if address in self._pauses:
            self._pause(address, "skipped", now)
        else:
            self._remember(address, _Pause("skipped", trying=False))

    def _pause(self, address: str, reason: FetchEndReason, now: float) -> None:
        """Fetches that fail together lengthen the pause once."""
        pause = self._pauses.pop(address, None) or _Pause(reason)
        if pause.trying or not pause.backoff.delay_s:
            pause.backoff.fail()
        pause.reason, pause.ends_at, pause.trying = reason, now + pause.backoff.delay_s, False
        self._remember(address, pause)

    def _remember(self, address: str, pause: _Pause) -> None:
        self._pauses[address] = pause
        if len(self._pauses) > MAX_ADDRESSES:
            self._pauses.popitem(last=False)
