"""How long work takes on a worker, from its own measurements."""

from msgspec import Struct

_DECAY = 0.9


class Speeds(Struct, frozen=True):
    """Seconds for one unit of each kind of work; 0 until measured. Mirrors the `Speeds` message."""

    prefill_token_s: float = 0.0
    attention_pair_s: float = 0.0
    host_token_s: float = 0.0
    disk_token_s: float = 0.0
    request_s: float = 0.0

    def prefill_s(self, start: int, end: int) -> float:
        """Seconds to compute tokens [start, end), each of which attends to all before it."""
        return (end - start) * self.prefill_token_s + (end * end - start * start) / 2 * self.attention_pair_s


class Meter:
    """Seconds a unit, with more weight on recent and on large samples."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._units = 0.0

    def add(self, seconds: float, units: float) -> None:
        self._seconds = self._seconds * _DECAY + seconds
        self._units = self._units * _DECAY + units

    @property
    def unit_s(self) -> float:
        return self._seconds / self._units if self._units else 0.0


class Meters:
    """A worker's measurements. `pair_cost` is the model's arithmetic for one query-key pair, in tokens' worth."""

    def __init__(self, pair_cost: float) -> None:
        self._shape = Speeds(prefill_token_s=1.0, attention_pair_s=pair_cost)
        self._prefill = Meter()
        self.host = Meter()
        self.disk = Meter()
        self.request = Meter()

    def add_step(self, seconds: float, spans: list[tuple[int, int]]) -> None:
        self._prefill.add(seconds, sum(self._shape.prefill_s(start, end) for start, end in spans))

    def speeds(self) -> Speeds:
        token_s = self._prefill.unit_s
        pair_s = token_s * self._shape.attention_pair_s
        return Speeds(token_s, pair_s, self.host.unit_s, self.disk.unit_s, self.request.unit_s)
