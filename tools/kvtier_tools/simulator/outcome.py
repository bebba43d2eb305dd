"""What a simulated run measured."""

import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from kvtier.core.blocks import Tier
from kvtier_workers.messages import Report

_GAP_DIGITS = 5


@dataclass(frozen=True, slots=True)
class Outcome:
    """Hit rates are cached tokens over the prompt tokens of the requests that were served."""

    requests: int
    refused: int  # longer than the device pool
    hit_rate: float
    hit_rate_by_tier: dict[str, float]
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    ttft_max_s: float
    tbt_mean_s: float  # time between tokens
    tbt_p99_s: float
    requests_by_worker: list[int]
    stored_bytes: int  # of all pages that were ever cached, each counted once
    written_bytes: dict[str, int]  # from the devices to the host pools, and from those to the disks


class Recorder:
    def __init__(self, workers: int) -> None:
        self.refused = 0
        self._prompt_tokens = 0
        self._cached: Counter[Tier] = Counter()
        self._ttfts_s: list[float] = []
        self._gaps_s: Counter[float] = Counter()
        self._last_token_at: dict[str, float] = {}
        self._by_worker = [0] * workers

    def first_token(self, worker: int, prompt_tokens: int, report: Report, ttft_s: float) -> None:
        self._by_worker[worker] += 1
        self._prompt_tokens += prompt_tokens
        self._cached.update(report.cached)
        self._ttfts_s.append(ttft_s)

    def tokens(self, request_ids: list[str], times: list[float]) -> None:
        for last_at, count in Counter(map(self._last_token_at.get, request_ids)).items():
            if last_at is not None:
                self._gaps_s[round(times[0] - last_at, _GAP_DIGITS)] += count
        self._last_token_at.update(dict.fromkeys(request_ids, times[-1]))
        for before, after in itertools.pairwise(times):
            self._gaps_s[round(after - before, _GAP_DIGITS)] += len(request_ids)

    def ended(self, request_id: str) -> None:
        del self._last_token_at[request_id]

    def outcome(self, stored_bytes: int, written_bytes: dict[str, int]) -> Outcome:
        ttfts_s = self._ttfts_s or [0.0]
        gaps_s, counts = zip(*(self._gaps_s or {0.0: 1}).items(), strict=True)
        by_tier = {tier.name.lower(): self._cached[tier] / max(self._prompt_tokens, 1) for tier in Tier}
        p50_s, p90_s, p99_s = map(float, np.percentile(ttfts_s, [50, 90, 99]))
        return Outcome(
            requests=len(self._ttfts_s),
            refused=self.refused,
            hit_rate=self._cached.total() / max(self._prompt_tokens, 1),
            hit_rate_by_tier=by_tier,
            ttft_mean_s=float(np.mean(ttfts_s)),
            ttft_p50_s=p50_s,
            ttft_p90_s=p90_s,
            ttft_p99_s=p99_s,
            ttft_max_s=max(ttfts_s),
            tbt_mean_s=float(np.average(gaps_s, weights=counts)),
            tbt_p99_s=float(np.percentile(gaps_s, 99, weights=counts, method="inverted_cdf")),
            requests_by_worker=self._by_worker,
            stored_bytes=stored_bytes,
            written_bytes=written_bytes,
        )
