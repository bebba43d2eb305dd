"""Lets the data-parallel replicas of one vLLM use one store, which knows only one engine. No I/O.

An idle replica reads no messages, so a purge waits for no answer. Until a replica has answered, it can neither load
nor save, for its requests may be from before the purge.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvtier.store import messages as tiers
from kvtier_workers import messages as m

_ID_STRIDE = 1 << 16  # an id at the store is the replica's own id times this, plus the replica's number

Send = Callable[[object], None]


@dataclass(slots=True, eq=False)
class Replica:
    number: int
    send: Send
    transfers: set[int] = field(default_factory=set)  # fetches and offers that await their last answer
    leases: set[int] = field(default_factory=set)
    unanswered_purges: set[int] = field(default_factory=set)

    @property
    def busy(self) -> bool:
        return bool(self.transfers or self.leases)

    def store_id(self, own_id: int) -> int:
        return own_id * _ID_STRIDE + self.number


class Replicas:
    """With `shared`, the store is not told what the devices hold: it would drop its copies, which the others need."""

    def __init__(
        self, to_store: Callable[[tiers.FromEngine | m.Changes | m.Lookup, Send], None], *, shared: bool
    ) -> None:
        self._to_store = to_store
        self._shared = shared
        self._numbers = itertools.count()
        self._replicas: dict[int, Replica] = {}
        self._purges: dict[int, tiers.Purge] = {}

    def __len__(self) -> int:
        return len(self._replicas)

    def join(self, send: Send) -> Replica:
        replica = Replica(next(self._numbers) % _ID_STRIDE, send, unanswered_purges=set(self._purges))
        self._replicas[replica.number] = replica
        for purge in self._purges.values():
            send(purge)
        return replica

    def leave(self, replica: Replica) -> None:
        del self._replicas[replica.number]

    def others_busy(self, replica: Replica) -> bool:
        return any(other.busy for other in self._replicas.values() if other is not replica)

    def from_replica(self, replica: Replica, message: tiers.FromEngine | m.Changes | m.Lookup) -> None:
        match message:
            case tiers.Done():
                replica.unanswered_purges.discard(message.command_id)
                return
            case m.Changes() if self._shared:
                return
            case tiers.Fetch() if replica.unanswered_purges:
                replica.send(tiers.Found(message.fetch_id, None, [], [], [], last=True))
                return
            case tiers.Offer() if replica.unanswered_purges:
                replica.send(tiers.Grant(message.offer_id, None, [], [], last=True))
                return
            case tiers.Fetch():
                replica.transfers.add(message.fetch_id)
                message = replace(message, fetch_id=replica.store_id(message.fetch_id))
            case tiers.EndFetch():
                replica.transfers.discard(message.fetch_id)
                message = replace(message, fetch_id=replica.store_id(message.fetch_id))
            case tiers.Offer():
                replica.transfers.add(message.offer_id)
                message = replace(message, offer_id=replica.store_id(message.offer_id))
            case tiers.EndOffer():
                message = tiers.EndOffer(replica.store_id(message.offer_id))
            case tiers.Release():
                replica.leases.discard(message.lease_id)
        self._to_store(message, replica.send)

    def from_store(self, message: tiers.ToEngine | tiers.Command) -> None:
        if isinstance(message, tiers.Found | tiers.Grant):
            self._answer(message)
            return
        for replica in self._replicas.values():
            replica.send(message)
            if isinstance(message, tiers.Purge):
                replica.unanswered_purges.add(message.command_id)
        if isinstance(message, tiers.Purge):
            self._purges[message.command_id] = message
            self._to_store(tiers.Done(message.command_id, 0), lambda _: None)
        elif isinstance(message, tiers.EndPurge):
            del self._purges[message.command_id]

    def _answer(self, message: tiers.Found | tiers.Grant) -> None:
        name = "fetch_id" if isinstance(message, tiers.Found) else "offer_id"
        own_id, number = divmod(getattr(message, name), _ID_STRIDE)
        if replica := self._replicas.get(number):
            if message.last:
                replica.transfers.discard(own_id)
            if message.lease_id is not None:
                replica.leases.add(message.lease_id)
            replica.send(replace(message, **{name: own_id}))
