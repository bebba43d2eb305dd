"""How often a worker starts its vLLM again."""

import logging
import time
from collections import deque

from kvtier.core.errors import SetupError

log = logging.getLogger(__name__)

_MAX_RESTARTS = 3
_WINDOW_S = 3600.0


class GroupLostError(SetupError):
    """The vLLM of a replica that steps together with others has died. It can start again only with all of them."""

    def __init__(self, how: str) -> None:
        super().__init__(f"vLLM {how}, and replicas of an MoE model can only start together; start them all again")
        self.how = how


class Restarts:
    def __init__(self) -> None:
        self._deaths: deque[float] = deque(maxlen=_MAX_RESTARTS + 1)

    def allow(self, how: str) -> None:
        """Raises SetupError if vLLM has died too often."""
        deaths = self._deaths
        deaths.append(time.monotonic())
        if len(deaths) > _MAX_RESTARTS and deaths[-1] - deaths[0] < _WINDOW_S:
            raise SetupError(f"vLLM {how}; that is {len(deaths)} times in an hour, so the worker stops") from None
        log.error("vLLM %s; starting it again", how)
