"""Draining: the worker takes no new requests, gives those that it has some time, and hands its best blocks to peers.

An operator's drain cuts no request, and lasts through restarts until it is ended. The one before a stop cuts requests,
cannot be ended, and leaves no trace.
"""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from grpc import StatusCode

from kvtier.core.incidents import Incident
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.transfer.channel import FAILURES, describe
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.service.drain_file import DrainFile
from kvtier_workers.service.requests import Requests
from kvtier_workers.service.tiers.tiers import Tiers
from kvtier_workers.service.watch import Publisher

log = logging.getLogger(__name__)

_FINISH_S = 5.0  # for running requests
_PEERS_WAIT_S = 1.5  # for a router to name them
_MAX_PEERS = 16
_MAX_WAIT_S = 3600.0


class Drain:
    def __init__(
        self,
        requests: Requests,
        publisher: Publisher,
        tiers: Tiers,
        file: DrainFile,
        handover_blocks: int,
        handover_timeout_s: float,
    ) -> None:
        self._requests = requests
        self._publisher = publisher
        self._tiers = tiers
        self._file = file
        self._blocks = handover_blocks
        self._timeout_s = handover_timeout_s
        self._peers: list[str] | None = None
        self._handing: asyncio.Task[None] | None = None
        self._handed_blocks = 0
        self._stopping = False
        if file.is_drained:
            log.warning("still drained from an earlier run; it takes no requests until `kvtier admin undrain`")
            publisher.draining = True
            tiers.store.refuse_handovers()

    @property
    def begun(self) -> bool:
        return self._publisher.draining

    def name_peers(self, addresses: Sequence[str]) -> None:
        if self._peers is None:
            self._peers = list(dict.fromkeys(addresses))[:_MAX_PEERS]
            self._publisher.changed.notify()

    async def set(self, request: pb.SetDrainingRequest) -> pb.SetDrainingResponse:
        if not 0 <= request.wait_s <= _MAX_WAIT_S:
            raise invalid(f"wait_s is {request.wait_s}; it must be from 0 to {_MAX_WAIT_S:g}")
        if self._stopping and not request.draining:
            raise Refusal(StatusCode.FAILED_PRECONDITION, "the worker is stopping, so its drain cannot be ended")
        if request.draining != self.begun:
            log.info("draining" if request.draining else "no longer draining")
            if request.draining:
                self._begin()
            else:
                self._end()
        elif request.draining and not self._handing:  # a kill may have cut the earlier run's handover short
            self._start_handover()
        if problem := await self._file.save(is_drained=request.draining):
            state = "drained" if request.draining else "no longer drained"
            raise Refusal(StatusCode.UNAVAILABLE, f"the worker is {state}, but a restart may undo that: {problem}")
        if request.draining:
            await self._requests.changed.until(lambda: not (self.begun and self._has_work), request.wait_s)
        return pb.SetDrainingResponse(
            requests=len(self._requests), handing_over=self._is_handing, handed_blocks=self._handed_blocks
        )

    async def run(self) -> None:
        """Before a stop. Afterwards no request runs. Watch streams stay open, and peers can still fetch."""
        self._stopping = True
        if not self.begun:
            self._begin()
        elif not self._is_handing:  # requests may have ended since, and peers skip what they have
            self._start_handover()
        assert self._handing
        await asyncio.gather(self._end_requests(), self._handing)

    @property
    def _is_handing(self) -> bool:
        return self._handing is not None and not self._handing.done()

    @property
    def _has_work(self) -> bool:
        return bool(self._requests) or self._is_handing

    def _start_handover(self) -> None:
        self._handing = asyncio.create_task(self._hand_over())
        self._handing.add_done_callback(lambda _: self._requests.changed.notify())

    def _begin(self) -> None:
        self._peers, self._handed_blocks = None, 0
        self._announce(draining=True)
        self._tiers.store.refuse_handovers()
        self._start_handover()

    def _end(self) -> None:
        if self._handing:
            self._handing.cancel()
        self._handing = None
        self._tiers.store.accept_handovers()
        self._announce(draining=False)
        self._requests.changed.notify()

    def _announce(self, *, draining: bool) -> None:
        self._publisher.draining = draining
        self._publisher.publish(even_if_unchanged=True)

    async def _end_requests(self) -> None:
        await self._requests.changed.until(lambda: not self._requests or self._requests.closed, _FINISH_S)
        self._requests.close()

    async def _hand_over(self) -> None:
        if not (self._blocks and (transport := self._tiers.transport)):
            return
        publisher = self._publisher
        await publisher.changed.until(lambda: self._peers is not None or not publisher.subscribers, _PEERS_WAIT_S)
        if not self._peers:
            return
        try:
            shares = await asyncio.wait_for(
                self._tiers.choose_handovers(len(self._peers), self._blocks), self._timeout_s
            )
        except TimeoutError:
            log.warning("handed no blocks over: choosing them took over %g s (--handover-timeout-s)", self._timeout_s)
            return
        threads, loop = ThreadPoolExecutor(len(self._peers), "peer-handover"), asyncio.get_running_loop()
        calls = [
            self._count(
                address, loop.run_in_executor(threads, transport.hand_over, address, handovers, self._timeout_s)
            )
            for address, handovers in zip(self._peers, shares, strict=True)
            if handovers
        ]
        threads.shutdown(wait=False)
        self._handed_blocks = sum(await asyncio.gather(*calls))
        log.info("handed %d blocks over to peers", self._handed_blocks)

    async def _count(self, address: str, giving: asyncio.Future[int]) -> int:
        try:
            return await asyncio.wait_for(giving, self._timeout_s)
        except FAILURES as error:
            self._tiers.incidents.note(Incident.PEER_FAILED, f"cannot hand over all to {address}: {describe(error)}")
            return 0
