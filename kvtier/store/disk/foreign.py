"""Records of other models and layouts. They are never served, and are kept only until their room is needed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from kvtier.cache.expiry import AgeSweep, Deadlines, MaxAges
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS
from kvtier.format.index_row import Stored


class Foreign:
    def __init__(self) -> None:
        # By environment, then by namespace and key. The last is the deepest.
        self._records: defaultdict[int, dict[bytes, Stored]] = defaultdict(dict)
        self._namespaces: set[bytes] = set()
        self._expiry = Deadlines()
        self._max_ages = MaxAges()
        self._sweep: AgeSweep[bytes] = AgeSweep(lambda: list(itertools.chain.from_iterable(self._records.values())))
        self.is_expiring = False

    def __bool__(self) -> bool:
        return any(self._records.values())

    def add(self, environment: int, record: Stored) -> bool:
        """Add them in the order of their depths. False if another environment has this one already."""
        name = record.namespace + record.block.key
        if any(name in records for records in self._records.values()):
            return False
        self._namespaces.add(record.namespace)
        self._records[environment][name] = self._set_expiry(name, record)
        return True

    def records(self) -> list[Stored]:
        return list(itertools.chain.from_iterable(records.values() for records in self._records.values()))

    def take(self, key: Key) -> Iterator[tuple[int, Stored]]:
        """The block's records in every layout."""
        for namespace, (environment, records) in itertools.product(self._namespaces, self._records.items()):
            if record := records.pop(namespace + key, None):
                self._expiry.discard(namespace + key)
                yield environment, record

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

    def take_expired(self, wall_now: float) -> Iterator[tuple[int, Stored]]:
        """A step's worth at most."""
        for name in self._sweep.step():
            for records in self._records.values():
                if (record := records.get(name)) and (block := self._sweep.limited(record.block)) is not record.block:
                    records[name] = self._set_expiry(name, replace(record, block=block))
        for name in self._expiry.take_due(wall_now, STEP_BLOCKS):
            yield next((index, records.pop(name)) for index, records in self._records.items() if name in records)
        self.is_expiring = bool(self._sweep) or self._expiry.is_due(wall_now)

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        if self._max_ages.set(tenant, max_age_s) and self:
            self._sweep.begin(tenant, max_age_s)

    def _set_expiry(self, name: bytes, record: Stored) -> Stored:
        block = self._max_ages.limited(record.block)
        if block.expires_at < math.inf:
            self._expiry.set(name, block.expires_at)
        return record if block is record.block else replace(record, block=block)
