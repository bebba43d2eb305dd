"""Records of other models and layouts. They are never served, and are kept only until their room is needed."""

from collections.abc import Iterable

from kvtier.cache.expiry import Expiry
from kvtier.core.keys import Key
from kvtier.format.index_row import Stored


def _name(record: Stored) -> bytes:
    return record.namespace + record.block.key


class ForeignRecords:
    def __init__(self) -> None:
        self._by_environment: dict[int, dict[bytes, Stored]] = {}  # in each, the last is the deepest
        self._all: dict[bytes, Stored] = {}
        self._namespaces: set[bytes] = set()
        self._expiry = Expiry(self._all, _name)

    def __bool__(self) -> bool:
        return bool(self._all)

    @property
    def is_expiring(self) -> bool:
        return self._expiry.is_behind

    def add(self, environment: int, record: Stored) -> bool:
        """Add them in the order of their depths. False if another environment has this one already."""
        if (name := _name(record)) in self._all:
            return False
        self._namespaces.add(record.namespace)
        self._by_environment.setdefault(environment, {})[name] = self._all[name] = record
        self._expiry.add(record)
        return True

    def records(self) -> list[Stored]:
        return list(self._all.values())

    def take(self, key: Key) -> list[tuple[int, Stored]]:
        """The block's records in every layout, each with its environment."""
        return [self._take(name) for namespace in self._namespaces if (name := namespace + key) in self._all]

    def take_deepest(self, environments: Iterable[int]) -> tuple[int, Stored] | None:
        held = {index: records for index in environments if (records := self._by_environment.get(index))}
        if not held:
            return None
        environment = max(held, key=lambda index: next(reversed(held[index].values())).block.depth)
        name, _ = held[environment].popitem()
        return environment, self._forget(name)

    def take_expired(self, wall_now: float) -> list[tuple[int, Stored]]:
        """A step's worth at most."""
        return [self._take(_name(record)) for record in self._expiry.take_due(wall_now)]

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        self._expiry.limit_age(tenant, max_age_s, has_blocks=bool(self))

    def _take(self, name: bytes) -> tuple[int, Stored]:
        environment = next(index for index, records in self._by_environment.items() if records.pop(name, None))
        return environment, self._forget(name)

    def _forget(self, name: bytes) -> Stored:
        self._expiry.discard(name)
        return self._all.pop(name)
