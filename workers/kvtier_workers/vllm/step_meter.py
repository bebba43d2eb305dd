"""The speed of vLLM's prefill, from the time between a step's scheduling and its output. Steps may overlap."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from kvtier.costs import MIN_MEASURED_TOKENS, Meters
from kvtier_workers.engine.load_policy import LoadPolicy


def pair_cost(model: Any) -> float:
    """The arithmetic of a query-key pair as a share of a token's, for a layer of the usual 12 x width² weights."""
    return 1 / (6 * int(model.get_hidden_size()))


@dataclass(frozen=True, slots=True)
class _Running:
    number: int
    began_at: float
    spans: list[tuple[int, int]]
    progress: dict[str, int]


class StepMeter:
    def __init__(self, meters: Meters, policy: LoadPolicy, max_batch_tokens: int) -> None:
        self._meters = meters
        self._policy = policy
        self._max_batch_tokens = max_batch_tokens
        self._running: deque[_Running] = deque(maxlen=64)
        self._last_end_at = 0.0

    def begin(self, number: int, spans: list[tuple[int, int]], progress: dict[str, int], now: float) -> None:
        if spans:
            self._running.append(_Running(number, now, spans, progress))

    def end(self, number: int, now: float) -> dict[str, int]:
        """Returns the progress that the steps up to this one were begun with."""
        progress: dict[str, int] = {}
        while self._running and self._running[0].number <= number:
            step = self._running.popleft()
            seconds, self._last_end_at = now - max(step.began_at, self._last_end_at), now
            lengths = [end - start for start, end in step.spans]
            self._policy.count_step(seconds, min(1.0, sum(lengths) / self._max_batch_tokens))
            if max(lengths) >= MIN_MEASURED_TOKENS and step.number == number:
                self._meters.add_step(seconds, step.spans)
            progress |= step.progress
        return progress
