"""The worker's side of Watch: a snapshot, then numbered updates, to each router."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable

from kvtier.core.incidents import Incident, Incidents
from kvtier.core.keys import KEY_BYTES
from kvtier.core.units import MIB
from kvtier.runtime.notifier import Notifier
from kvtier.store.catalog import Catalog
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.service.block_events import KEYS_EACH, block_events

DIGEST_EVERY_S = 5.0
_STATS_EVERY_S = 0.9
_MAX_BEHIND_BYTES = 64 * MIB
_UPDATE_OVERHEAD_BYTES = 1024


class _Subscriber:
    def __init__(self, router_id: str) -> None:
        self.router_id = router_id
        self.updates: asyncio.Queue[tuple[pb.WatchResponse, int] | None] = asyncio.Queue()
        self.behind_bytes = 0
        self.sequence = 0  # of the last update that it has taken


class Publisher:
    """`stats` gives the fields that an update has about once a second."""

    def __init__(
        self,
        catalog: Catalog,
        hello: pb.Hello,
        load: Callable[[], pb.Load],
        incidents: Incidents,
        stats: Callable[[], pb.Update] = pb.Update,
    ) -> None:
        self._catalog = catalog
        self._hello = hello
        self._load = load
        self._incidents = incidents
        self._stats = stats
        self._subscribers: list[_Subscriber] = []  # oldest first
        self._sent_incidents: dict[Incident, int] = {}
        self._digest_due_at = self._stats_due_at = 0.0
        self._closed = False
        self.sequence = 0
        self.draining = False
        self.purge_position = 0
        self.changed = Notifier()  # a subscriber has taken an update, or left

    @property
    def subscribers(self) -> int:
        return len(self._subscribers)

    @property
    def routers(self) -> set[str]:
        return {subscriber.router_id for subscriber in self._subscribers} - {""}

    def pass_on(self, question: pb.Question, routers: set[str]) -> None:
        """A router gets it once, on its newest stream."""
        newest = {subscriber.router_id: subscriber for subscriber in self._subscribers}
        self._queue(pb.WatchResponse(question=question), [newest[router_id] for router_id in routers])

    def publish(self, *, even_if_unchanged: bool = False) -> None:
        adverts = self._catalog.take_adverts()
        if not (self._subscribers and (adverts or even_if_unchanged)):
            return
        events: list[pb.BlockEvent] = []
        keys = 0
        for event in block_events(adverts):
            if keys >= KEYS_EACH:
                self._send(events)
                events, keys = [], 0
            events.append(event)
            keys += len(event.keys) // KEY_BYTES
        self._send(events, self._digest_if_due())  # only the last of these updates ends where the catalog is

    async def subscribe(self, router_id: str = "") -> AsyncGenerator[pb.WatchResponse, None]:
        """Ends when the subscriber falls too far behind, or at `close`."""
        if self._closed:
            return
        self.publish()
        subscriber = _Subscriber(router_id)
        self._subscribers.append(subscriber)
        try:
            first = pb.WatchResponse(hello=self._hello)
            first.hello.sequence = self.sequence
            snapshot = self._catalog.snapshot()
            self._sent_incidents, self._stats_due_at = {}, 0.0
            self._send([])  # it ends the snapshot
            yield first
            for event in block_events(snapshot):
                yield pb.WatchResponse(snapshot=event)
            del snapshot
            while item := await subscriber.updates.get():
                update, size_bytes = item
                subscriber.behind_bytes -= size_bytes
                yield update
                subscriber.sequence = max(subscriber.sequence, update.update.sequence)
                self.changed.notify()
        finally:
            if subscriber in self._subscribers:
                self._subscribers.remove(subscriber)
                self.changed.notify()

    async def sent(self, timeout_s: float) -> None:
        """Wait until the changes so far are on their way to every subscriber, or for so long."""
        self.publish()
        sequence = self.sequence
        await self.changed.until(lambda: all(other.sequence >= sequence for other in self._subscribers), timeout_s)

    def close(self) -> None:
        self._closed = True
        for subscriber in list(self._subscribers):
            self._drop(subscriber)

    def _drop(self, subscriber: _Subscriber) -> None:
        self._subscribers.remove(subscriber)
        while not subscriber.updates.empty():
            subscriber.updates.get_nowait()
        subscriber.updates.put_nowait(None)
        self.changed.notify()

    def _digest_if_due(self) -> int | None:
        if (now := time.monotonic()) < self._digest_due_at:
            return None
        self._digest_due_at = now + DIGEST_EVERY_S
        return self._catalog.digest

    def _send(self, events: list[pb.BlockEvent], digest: int | None = None) -> None:
        self.sequence += 1
        update = pb.Update(
            sequence=self.sequence, events=events, load=self._load(), digest=digest, draining=self.draining
        )
        update.purge_position = self.purge_position
        response = pb.WatchResponse(update=update)
        if self._incidents.counts != self._sent_incidents:
            self._sent_incidents = self._incidents.counts.copy()
            response.update.incidents.update({kind.value: count for kind, count in self._sent_incidents.items()})
        if (now := time.monotonic()) >= self._stats_due_at:
            self._stats_due_at = now + _STATS_EVERY_S
            response.update.MergeFrom(self._stats())
        self._queue(response, list(self._subscribers))

    def _queue(self, response: pb.WatchResponse, subscribers: list[_Subscriber]) -> None:
        size_bytes = response.ByteSize() + _UPDATE_OVERHEAD_BYTES
        for subscriber in subscribers:
            subscriber.behind_bytes += size_bytes
            subscriber.updates.put_nowait((response, size_bytes))
            if subscriber.behind_bytes > _MAX_BEHIND_BYTES:
                self._drop(subscriber)
