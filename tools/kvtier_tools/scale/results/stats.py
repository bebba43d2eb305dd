"""Requests that have ended, summed up. Each takes eight bytes, so that a long run fits."""

from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np

from kvtier_tools.bench.replay.player import Played

TIERS = ("device", "host", "disk", "peer")
_MAX_ERROR_KINDS = 20


class RequestStats:
    """Sums over requests. Rates and times are of those that succeeded, and None without any."""

    def __init__(self, requests: Iterable[Played] = ()) -> None:
        self.by_worker: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self._cached: Counter[str] = Counter()
        self._prompt_tokens = 0
        self._ttfts_s = array("f")
        self._lates_s = array("f")
        self.add(requests)

    def add(self, requests: Iterable[Played]) -> None:
        for request in requests:
            self._lates_s.append(request.late_s)
            if error := request.error:
                known = error in self.errors or len(self.errors) < _MAX_ERROR_KINDS
                self.errors[error if known else error.partition(":")[0]] += 1  # then by their status alone
                continue
            self._ttfts_s.append(request.late_s + request.ttft_s)  # a late generator must not hide a wait
            self._prompt_tokens += request.prompt_tokens
            self._cached.update(request.by_tier)
            self.by_worker[request.worker] += 1

    @property
    def requests(self) -> int:
        return len(self._lates_s)

    @property
    def failed(self) -> int:
        return self.errors.total()

    def hit_rate(self, tiers: Iterable[str] = TIERS) -> float | None:
        return sum(self._cached[tier] for tier in tiers) / self._prompt_tokens if self._prompt_tokens else None

    def ttft_s(self, percent: int) -> float | None:
        return _percentile(self._ttfts_s, percent)

    def late_s(self, percent: int) -> float | None:
        return _percentile(self._lates_s, percent)

    def imbalance(self, workers: Iterable[str]) -> float | None:
        """The requests of the busiest of these over their mean."""
        counts = [self.by_worker[name] for name in workers]
        return max(counts) * len(counts) / sum(counts) if any(counts) else None


def _percentile(values: "array[float]", percent: int) -> float | None:
    return round(float(np.percentile(values, percent)), 6) if values else None
