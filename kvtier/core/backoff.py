"""Exponential back-off."""

from dataclasses import dataclass


@dataclass(slots=True)
class Backoff:
    """`delay_s` is 0 until the first failure, and doubles with each further one."""

    first_s: float
    max_s: float
    delay_s: float = 0.0

    def fail(self) -> None:
        self.delay_s = min(max(2 * self.delay_s, self.first_s), self.max_s)

    def reset(self) -> None:
        self.delay_s = 0.0
