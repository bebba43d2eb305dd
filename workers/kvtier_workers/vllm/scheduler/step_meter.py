"""The speed of vLLM's prefill, from the time between a step's scheduling and its output. Steps may overlap.

A step that encodes images is not measured. Routers would take the worker that got an image for a slow one, and send
the next turn away from it, although a hit encodes nothing.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

from kvtier.core.costs import MIN_MEASURED_TOKENS, Meters
from kvtier_workers.bridge.load_policy import LoadPolicy
from kvtier_workers.vllm.scheduler.request import RequestChain


def pair_cost(model: Any) -> float:
    """The arithmetic of a query-key pair as a share of a token's, for a layer of the usual 12 x width² weights."""
    return 1 / (6 * int(model.get_hidden_size()))


@dataclass(frozen=True, slots=True)
class _Running:
    scheduled: list[tuple[RequestChain, int]]  # each request's tokens, up to and with this step
    began_at: float
    spans: list[tuple[int, int]]
    progress: dict[str, int]
    encodes: bool

    @property
    def has_output(self) -> bool:
        """What the ranks report is no sign of it, since vLLM may send that with the step before."""
        return any(one.scheduled_tokens - one.request.num_in_flight_tokens >= end for one, end in self.scheduled)

    @property
    def is_abandoned(self) -> bool:
        return all(chain.request.is_finished() for chain, _ in self.scheduled)


class StepMeter:
    def __init__(self, meters: Meters, policy: LoadPolicy, max_batch_tokens: int) -> None:
        self._meters = meters
        self._policy = policy
        self._max_batch_tokens = max_batch_tokens
        self._running: deque[_Running] = deque(maxlen=64)
        self._last_end_at = 0.0

    def begin(
        self,
        chains: list[RequestChain],
        spans: list[tuple[int, int]],
        progress: dict[str, int],
        now: float,
        *,
        encodes: bool,
    ) -> None:
        if spans:
            scheduled = [(chain, chain.scheduled_tokens) for chain in chains]
            self._running.append(_Running(scheduled, now, spans, progress, encodes))

    def end(self, now: float) -> dict[str, int]:
        """Call it after each output. Returns the progress that the steps which have ended were begun with."""
        progress: dict[str, int] = {}
        while self._running and ((has_output := self._running[0].has_output) or self._running[0].is_abandoned):
            step, is_timed = self._running.popleft(), has_output and self._last_end_at < now
            seconds, self._last_end_at = now - max(step.began_at, self._last_end_at), now
            lengths = [end - start for start, end in step.spans]
            self._policy.count_step(seconds, min(1.0, sum(lengths) / self._max_batch_tokens))
            if max(lengths) >= MIN_MEASURED_TOKENS and is_timed and not step.encodes:
                self._meters.add_step(seconds, step.spans)
            progress |= step.progress
        return progress
