"""How long work takes on a worker, from its own measurements."""

from msgspec import Struct

from kvtier.core.blocks import Tier

MIN_MEASURED_TOKENS = 16  # a smaller step measures overhead, not prefill
_DECAY = 0.9
_BULK_TOKENS = 256
_SMALL_STEP_FACTOR = 2.0  # how much more a token may cost in a small step, such as the warm-up, than in a long prefill
_LOAD_FIELDS: dict[Tier, str] = {tier: f"{tier.name.lower()}_token_s" for tier in Tier if tier != Tier.DEVICE}


class Speeds(Struct, frozen=True):
    """Seconds for one unit of each kind of work; 0 until measured. Mirrors the `Speeds` message."""

    prefill_token_s: float = 0.0
    attention_pair_s: float = 0.0
    host_token_s: float = 0.0
    disk_token_s: float = 0.0
    request_s: float = 0.0
    peer_token_s: float = 0.0
    step_s: float = 0.0

    def load_token_s(self, tier: Tier) -> float:
        """Seconds to bring one token's KV from the tier to the device."""
        return 0.0 if tier == Tier.DEVICE else getattr(self, _LOAD_FIELDS[tier])

    def prefill_s(self, start: int, end: int) -> float:
        """Seconds to compute tokens [start, end), each of which attends to all before it."""
        return (end - start) * self.prefill_token_s + (end * end - start * start) / 2 * self.attention_pair_s


class Meter:
    """Seconds a unit, with more weight on recent and on large samples."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._units = 0.0

    def add(self, seconds: float, units: float, decay: float = _DECAY) -> None:
        """`decay` is the weight that earlier samples keep."""
        self._seconds = self._seconds * decay + seconds
        self._units = self._units * decay + units

    @property
    def unit_s(self) -> float:
        return self._seconds / self._units if self._units else 0.0


class Meters:
    """A worker's measurements. `pair_cost` is the model's arithmetic for one query-key pair, in tokens' worth."""

    def __init__(self, pair_cost: float) -> None:
        self._shape = Speeds(prefill_token_s=1.0, attention_pair_s=pair_cost)
        self._prefill = Meter()
        self._bulk = Meter()
        self._largest_step = _BULK_TOKENS
        self.load = {tier: Meter() for tier in _LOAD_FIELDS}  # seconds a token
        self.request = Meter()

    def add_step(self, seconds: float, spans: list[tuple[int, int]]) -> None:
        units = sum(self._shape.prefill_s(start, end) for start, end in spans)
        self._prefill.add(seconds, units)
        if (tokens := sum(end - start for start, end in spans)) >= _BULK_TOKENS:
            self._largest_step = max(self._largest_step, tokens)
            self._bulk.add(seconds, units, _DECAY ** (tokens / self._largest_step))

    def least_prefill_s(self, start: int, end: int) -> float:
        """What computing tokens [start, end) takes at least, which is what loading them is sure to save."""
        return (self._bulk.unit_s or self._prefill.unit_s / _SMALL_STEP_FACTOR) * self._shape.prefill_s(start, end)

    def speeds(self) -> Speeds:
        """Small steps are mostly overhead, and would make a worker that serves hits look slow."""
        token_s = self._bulk.unit_s or self._prefill.unit_s
        pair_s = token_s * self._shape.attention_pair_s
        loads = {_LOAD_FIELDS[tier]: meter.unit_s for tier, meter in self.load.items()}
        return Speeds(token_s, pair_s, request_s=self.request.unit_s, step_s=token_s * self._largest_step, **loads)
