"""The models and generations that each owner has used recently. The same prompt has different keys under each."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from kvtier.core.keys import Key
from kvtier_router.explain.reasons import MissCause
from kvtier_router.fleet.connection import ServedModel
from kvtier_router.routing.request_state import PreparedRequest

_KEEP_S = 86_400.0
_MAX_OWNERS = 1 << 16
_MAX_EACH = 4  # each costs a missing request the hashing of its prompt

_Item = TypeVar("_Item")


class OtherNamespace(NamedTuple):
    root: Key
    cause: MissCause
    at: float


@dataclass(slots=True)
class _Used:
    """One owner's models and salts, each with the time of its last use, oldest first."""

    models: dict[ServedModel, float] = field(default_factory=dict)
    salts: dict[bytes, float] = field(default_factory=dict)
    purged_salts: dict[bytes, float] = field(default_factory=dict)


class RecentNamespaces:
    def __init__(self) -> None:
        self._owners: OrderedDict[str, _Used] = OrderedDict()

    def use(self, prepared: PreparedRequest, now: float) -> None:
        used = self._used(prepared.tenant.owner)
        _renew(used.models, prepared.model, now)
        _renew(used.salts, prepared.tenant.salt, now)

    def purged(self, owner: str, salt: bytes, now: float) -> None:
        used = self._used(owner)
        for known in filter(None, [*used.salts, salt]):
            _renew(used.purged_salts, known, now)
        used.salts = {}

    def others(self, prepared: PreparedRequest, now: float) -> Iterator[OtherNamespace]:
        """The namespaces that differ from the request's in either the model or the generation."""
        used, own = self._owners.get(prepared.tenant.owner) or _Used(), prepared.model
        cache_salt = prepared.request.cache_salt
        for cause, salts in ((MissCause.PURGED, used.purged_salts), (MissCause.OTHER_GENERATION, used.salts)):
            for salt, at in reversed(salts.items()):
                if salt != prepared.tenant.salt and now - at < _KEEP_S:
                    yield OtherNamespace(own.root(salt, cache_salt), cause, at)
        for model, at in reversed(used.models.items()):
            other = (model.fingerprint, model.adapter_digest) != (own.fingerprint, own.adapter_digest)
            if other and model.block_size == own.block_size and now - at < _KEEP_S:
                yield OtherNamespace(model.root(prepared.tenant.salt, cache_salt), MissCause.OTHER_MODEL, at)

    def _used(self, owner: str) -> _Used:
        used = self._owners[owner] = self._owners.get(owner) or _Used()
        self._owners.move_to_end(owner)
        if len(self._owners) > _MAX_OWNERS:
            self._owners.popitem(last=False)
        return used


def _renew(recent: dict[_Item, float], item: _Item, now: float) -> None:
    recent.pop(item, None)
    recent[item] = now
    if len(recent) > _MAX_EACH:
        del recent[next(iter(recent))]
