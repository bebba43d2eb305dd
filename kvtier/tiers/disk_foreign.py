"""Records of other models and layouts. They are never served, and are kept only until their room is needed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from kvtier.deadlines import Deadlines
from kvtier.tiers.disk_messages import Stored


class Foreign:
    def __init__(self) -> None:
        # By environment, then by namespace and key. The last is the deepest.
        self._records: defaultdict[int, dict[bytes, Stored]] = defaultdict(dict)
        self._expiry = Deadlines()
        self._max_age_s: dict[str, float] = {}

    def add(self, environment: int, record: Stored) -> bool:
        """Add them in the order of their depths. False if another environment has this one already."""
        name = record.namespace + record.block.key
        if any(name in records for records in self._records.values()):
            return False
        self._records[environment][name] = self._set_expiry(name, record)
        return True

    def take_deepest(self, environments: Iterable[int]) -> tuple[int, Stored] | None:
        lasts = [
            (index, next(reversed(self._records[index].values()))) for index in environments if self._records[index]
        ]
        if not lasts:
            return None
        environment, _ = max(lasts, key=lambda last: last[1].block.depth)
        name, record = self._records[environment].popitem()
        self._expiry.discard(name)
        return environment, record

    def take_expired(self, wall_s: float) -> Iterator[tuple[int, Stored]]:
        for name in self._expiry.take_due(wall_s):
            yield next((index, records.pop(name)) for index, records in self._records.items() if name in records)

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        """As in a directory: a limit can bring an end forward, and never puts it off."""
        before_s = self._max_age_s.pop(tenant, math.inf)
        if max_age_s < math.inf:
            self._max_age_s[tenant] = max_age_s
        if max_age_s < before_s:
            for records in self._records.values():
                for name, record in records.items():
                    if record.block.owner.tenant == tenant:
                        records[name] = self._set_expiry(name, record)

    def _set_expiry(self, name: bytes, record: Stored) -> Stored:
        block = record.block
        if (expires_s := block.created_s + self._max_age_s.get(block.owner.tenant, math.inf)) < block.expires_s:
            record = replace(record, block=replace(block, expires_s=expires_s))
        if record.block.expires_s < math.inf:
            self._expiry.set(name, record.block.expires_s)
        return record
