"""Each tenant's maximum age. A limit can bring the end of a block forward, and never puts it off."""

import math

from msgspec.structs import replace

from kvtier.blocks import Block


class MaxAges:
    def __init__(self) -> None:
        self._limits_s: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._limits_s)

    def set(self, tenant: str, max_age_s: float) -> bool:
        """Whether the limit has dropped, so that the tenant's blocks need `limited` again."""
        before_s = self._limits_s.pop(tenant, math.inf)
        if max_age_s < math.inf:
            self._limits_s[tenant] = max_age_s
        return max_age_s < before_s

    def limited(self, block: Block) -> Block:
        expires_s = block.created_s + self._limits_s.get(block.owner.tenant, math.inf)
        return replace(block, expires_s=expires_s) if expires_s < block.expires_s else block
