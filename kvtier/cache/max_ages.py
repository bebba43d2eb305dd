"""Each tenant's maximum age. A limit can bring the end of a block forward, and never puts it off."""

import math
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from msgspec.structs import replace

from kvtier.core.blocks import Block
from kvtier.core.steps import STEP_BLOCKS

_T = TypeVar("_T")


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
        return _limited(block, self._limits_s.get(block.owner.tenant, math.inf))


class AgeSweep(Generic[_T]):
    """Goes through a tier in steps, for limits that have dropped. Those that drop meanwhile share the next pass."""

    def __init__(self, list_items: Callable[[], list[_T]]) -> None:
        self._list_items = list_items
        self._items: list[_T] = []
        self._limits_s: dict[str, float] = {}  # of this pass
        self._next_limits_s: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._limits_s or self._next_limits_s)

    def begin(self, tenant: str, max_age_s: float) -> None:
        self._next_limits_s[tenant] = min(max_age_s, self._next_limits_s.get(tenant, math.inf))

    def step(self) -> Iterator[_T]:
        """The next items to apply `limited` to, the newest first."""
        if self._next_limits_s and not self._limits_s:
            self._items, self._limits_s, self._next_limits_s = self._list_items(), self._next_limits_s, {}
        for _ in range(min(len(self._items), STEP_BLOCKS)):
            yield self._items.pop()
        if not self._items:
            self._limits_s.clear()

    def limited(self, block: Block) -> Block:
        tenant = block.owner.tenant
        return _limited(block, min(self._limits_s.get(tenant, math.inf), self._next_limits_s.get(tenant, math.inf)))


def _limited(block: Block, max_age_s: float) -> Block:
    expires_s = block.created_s + max_age_s
    return replace(block, expires_s=expires_s) if expires_s < block.expires_s else block
