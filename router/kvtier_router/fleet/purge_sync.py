"""Keeps each worker's purge log and the router's the same, for as long as a session lasts."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import msgspec
from google.protobuf.message import Message

from kvtier.core.purge_log import SyncReply
from kvtier.runtime.notifier import Notifier
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.fleet.purge_keeper import PurgeKeeper

log = logging.getLogger(__name__)

RENEW_EVERY_S = 15.0  # it keeps rosters fresh, and lets a worker that waits in vain give up
_CALL_S = 10.0
_RETRY_S = 0.5
_OTHERS_S = 1.0


class FleetPurges(PurgeKeeper):
    """The keeper, with a sync for each worker."""

    def __init__(self) -> None:
        super().__init__()
        self.syncs: set[PurgeSync] = set()
        self.exchanged = Notifier()
        self.on_change = self._wake_all

    def owes_word(self) -> bool:
        """Whether a worker that withholds its cache has news to get."""
        return any(sync.link.is_withholding and self.is_behind(sync.link) for sync in self.syncs)

    def _wake_all(self) -> None:
        for sync in self.syncs:
            sync.wake.notify()


class PurgeSync:
    """Await `begin` before the worker gets a request."""

    def __init__(
        self, purges: FleetPurges, address: str, call: Callable[[str, Message, float], Awaitable[Any]]
    ) -> None:
        self.link = purges.open(address)
        self.wake = Notifier()
        self._purges, self._address, self._call = purges, address, call
        self._announced = 0  # the position of the worker's log, as its Watch stream last gave it
        self._task: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        """The first exchange brings the worker's log, and the second gives it the router's.

        Others may have waited for this worker. They are told before it counts as ready.
        """
        while not self.link.told:
            await self._exchange()
        self._purges.syncs.add(self)
        self._task = asyncio.create_task(self._follow())
        await self._purges.exchanged.until(lambda: not self._purges.owes_word(), _OTHERS_S)
        if self.link.is_withholding:
            log.info("the worker at %s: %s", self._address, self._purges.why_withholding(self.link))

    def announced(self, position: int) -> None:
        if position > self.link.seen:
            self._announced = position
            self.wake.notify()

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._purges.syncs.discard(self)
        self._purges.close(self._address, self.link)

    async def _follow(self) -> None:
        while True:
            await self.wake.until(self._is_due, RENEW_EVERY_S)
            with contextlib.suppress(grpc.aio.AioRpcError, msgspec.DecodeError):  # a dead worker ends the session
                await self._exchange()
                continue
            await asyncio.sleep(_RETRY_S)

    def _is_due(self) -> bool:
        return self._announced > self.link.seen or self._purges.is_behind(self.link)

    async def _exchange(self) -> None:
        asked, self._announced = self._purges.request(self.link), 0
        request = pb.SyncPurgesRequest(request=msgspec.msgpack.encode(asked[0]))
        reply = msgspec.msgpack.decode((await self._call("SyncPurges", request, _CALL_S)).reply, type=SyncReply)
        self._purges.hear(self._address, self.link, asked, reply)
        self._purges.exchanged.notify()
