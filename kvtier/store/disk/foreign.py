"""Records of other models and layouts. They are never served, and are kept only until their room is needed."""

import itertools
from collections import ChainMap
from collections.abc import Iterable

from kvtier.cache.expiry import Expiry
from kvtier.core.keys import Key
from kvtier.format.index_row import Stored


def _name(record: Stored) -> bytes:
    return record.namespace + record.block.key


class ForeignRecords:
    def __init__(self) -> None:
        self._by_environment: dict[int, dict[bytes, Stored]] = {}  # in each, the last is the deepest
        self._all: ChainMap[bytes, Stored] = ChainMap()
        self._namespaces: set[bytes] = set()
        self._expiry = Expiry(self._all, _name)

    def __bool__(self) -> bool:
        return any(self._by_environment.values())

    @property
    def is_expiring(self) -> bool:
        return self._expiry.is_behind

    def add(self, environment: int, record: Stored) -> bool:
        """Add them in the order of their depths. False if another environment has this one already."""
        if (name := _name(record)) in self._all:
            return False
        if environment not in self._by_environment:
            self._all.maps.append(self._by_environment.setdefault(environment, {}))
        self._namespaces.add(record.namespace)
        self._by_environment[environment][name] = record
        self._expiry.add(record)
        return True

    def records(self) -> list[Stored]:
        return list(itertools.chain.from_iterable(records.values() for records in self._by_environment.values()))

    def take(self, key: Key) -> list[tuple[int, Stored]]:
        """The block's records in every layout, each with its environment."""
        return [self._take(name) for namespace in self._namespaces if (name := namespace + key) in self._all]

    def take_deepest(self, environments: Iterable[int]) -> tuple[int, Stored] | None:
        lasts = [next(reversed(held.values())) for index in environments if (held := self._by_environment.get(index))]
        return self._take(_name(max(lasts, key=lambda record: record.block.depth))) if lasts else None

    def take_expired(self, wall_now: float) -> list[tuple[int, Stored]]:
        """A step's worth at most."""
        return [self._take(_name(record)) for record in self._expiry.take_due(wall_now)]

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        self._expiry.limit_age(tenant, max_age_s, has_blocks=bool(self))

    def _take(self, name: bytes) -> tuple[int, Stored]:
        self._expiry.discard(name)
        environment, records = next(item for item in self._by_environment.items() if name in item[1])
        if name == next(reversed(records)):
            return environment, records.popitem()[1]  # unlike `pop`, this leaves no gap for `reversed` to cross
        return environment, records.pop(name)
