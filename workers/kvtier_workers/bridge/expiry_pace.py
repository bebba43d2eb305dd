"""How fast an engine drops expired blocks, when many expire at once."""

import math

from kvtier.core.steps import STEP_BLOCKS

_BLOCKS_PER_S = 10_000


class ExpiryPace:
    """The service follows each removal before it passes on a later token, so it must not get them faster than that."""

    def __init__(self) -> None:
        self._resumes_at = -math.inf

    def pause_s(self, now: float) -> float:
        return max(self._resumes_at - now, 0.0)

    def allowance(self, now: float) -> int:
        return 0 if self.pause_s(now) else STEP_BLOCKS

    def dropped(self, blocks: int, now: float) -> None:
        """Call it only while more are due."""
        self._resumes_at = max(self._resumes_at, now + blocks / _BLOCKS_PER_S)
