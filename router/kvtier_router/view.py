"""What a router knows of one worker: its blocks, the load that it reports, and this router's own requests to it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kvtier.costs import Speeds
from kvtier.keys import Key
from kvtier_router.index import Index, Match


@dataclass(frozen=True, slots=True)
class Prefill:
    """Tokens [start, end) of a request remain to be computed."""

    start: int
    end: int


@dataclass(slots=True)
class _Flight:
    prefill: Prefill
    keys: list[Key]  # expected on the device, until Watch has had its say about them


class WorkerView:
    """Requests count from the moment that they are sent, both as load and as blocks about to exist.

    Reports lag. For ids that start with `own_prefix` this router knows better: each counts exactly while in flight.
    """

    def __init__(self, name: str, device_tokens: int, max_running: int, own_prefix: str) -> None:
        self.name = name
        self.device_tokens = device_tokens
        self.max_running = max_running
        self.index = Index()
        self.speeds = Speeds()
        self.incidents: dict[str, int] = {}
        self.chosen_at = 0.0
        self._own_prefix = own_prefix
        self._sequence = 0
        self._others: list[Prefill] = []
        self._flights: dict[str, _Flight] = {}
        self._expected: Counter[Key] = Counter()
        self._announced: list[tuple[int, list[Key]]] = []  # expected until the update with that number

    def match(self, keys: list[Key]) -> Match:
        return self.index.match(keys, self._expected)

    def load(self) -> list[Prefill]:
        """One item for each unfinished request."""
        return self._others + [flight.prefill for flight in self._flights.values()]

    def update(self, sequence: int, requests: Iterable[tuple[str, Prefill]], speeds: Speeds) -> None:
        self._sequence = sequence
        self.speeds = speeds
        self._others = []
        for request_id, prefill in requests:
            if flight := self._flights.get(request_id):
                if flight.prefill.start < flight.prefill.end:
                    flight.prefill = prefill
            elif not request_id.startswith(self._own_prefix):
                self._others.append(prefill)
        self._expire()

    def begin(self, request_id: str, prefill: Prefill, keys: list[Key], now: float) -> None:
        self.chosen_at = now
        self._flights[request_id] = _Flight(prefill, keys)
        self._expected.update(keys)

    def prefilled(self, request_id: str, watch_sequence: int) -> None:
        """The first token is here. It can overtake the update that announces the prompt's blocks."""
        flight = self._flights[request_id]
        self._announced.append((watch_sequence, flight.keys))
        self._flights[request_id] = _Flight(Prefill(flight.prefill.end, flight.prefill.end), [])
        self._expire()

    def end(self, request_id: str) -> None:
        self._unexpect(self._flights.pop(request_id).keys)

    def _expire(self) -> None:
        for sequence, keys in self._announced:
            if sequence <= self._sequence:
                self._unexpect(keys)
        self._announced = [item for item in self._announced if item[0] > self._sequence]

    def _unexpect(self, keys: list[Key]) -> None:
        for key in keys:
            self._expected[key] -= 1
            if not self._expected[key]:
                del self._expected[key]
