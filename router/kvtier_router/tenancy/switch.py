"""The cache's off switch, and its gradual rollout."""

import hashlib
from dataclasses import dataclass

from kvtier.core.modes import CacheMode
from kvtier_router.request import Request


@dataclass(frozen=True, slots=True)
class CacheSwitch:
    mode: CacheMode = CacheMode.ON
    percent: float = 100

    def within(self, mode: CacheMode, percent: float) -> "CacheSwitch":
        """The stricter of each."""
        return CacheSwitch(max(self.mode, mode), min(self.percent, percent))

    def decide(self, tenant_id: str, request: Request) -> tuple[CacheMode, str | None]:
        """The request's mode, and its group if a rollout is under way. Raising `percent` only moves traffic in."""
        mode = max(self.mode, request.cache_mode)
        if self.percent >= 100 or mode == CacheMode.OFF:
            return mode, None
        digest = hashlib.sha256(f"{tenant_id}/{request.conversation}".encode()).digest()
        if int.from_bytes(digest[:4]) / (1 << 32) * 100 < self.percent:
            return mode, "treatment"
        return CacheMode.OFF, "control"
