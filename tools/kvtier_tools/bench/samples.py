"""Times to first token, with what was cached, and their summary."""

import statistics
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

from kvtier import Client, Completion

RECOMPUTED = "recomputed"


@dataclass(frozen=True)
class TtftSample:
    """One request's time to first token. A count is None, and `by_tier` empty, where the server does not tell."""

    ttft_ms: float
    prompt_tokens: int | None
    cached_tokens: int | None
    by_tier: dict[str, int]

    @classmethod
    def of(cls, answer: Completion, started_at: float) -> Self:
        return cls(ms_since(started_at), answer.prompt_tokens, answer.cache.cached_tokens, answer.cache.by_tier)


def first_token(client: Client, prompt: list[int]) -> tuple[int, TtftSample]:
    started_at = time.perf_counter()
    answer = client.generate(prompt, max_tokens=1)
    return answer.token_ids[0], TtftSample.of(answer, started_at)


def ms_since(started_at: float) -> float:
    return round((time.perf_counter() - started_at) * 1000, 2)


def summary(samples: list[TtftSample]) -> dict[str, Any]:
    times_ms = [sample.ttft_ms for sample in samples]
    cached = [sample.cached_tokens for sample in samples if sample.cached_tokens is not None]
    return {
        "median_ttft_ms": round(statistics.median(times_ms), 2),
        "mean_ttft_ms": round(statistics.fmean(times_ms), 2),
        "median_cached_tokens": statistics.median_low(cached) if cached else None,
        "samples": [asdict(sample) for sample in samples],
    }


def shares(samples: Iterable[TtftSample]) -> dict[str, float]:
    """Where the prompts' tokens came from: each tier, or `cached` if the server names none, and `recomputed`."""
    tokens: Counter[str] = Counter()
    for sample in samples:
        if sample.prompt_tokens is None or sample.cached_tokens is None:
            return {}
        tokens.update(sample.by_tier or {"cached": sample.cached_tokens})
        tokens[RECOMPUTED] += sample.prompt_tokens - sample.cached_tokens
    return {source: round(count / tokens.total(), 4) for source, count in tokens.items() if count}
