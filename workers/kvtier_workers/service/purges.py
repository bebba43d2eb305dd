"""The Purge call. A purge that has begun goes on to its end, whatever becomes of its caller."""

import asyncio
import logging
import time

from grpc import StatusCode

from kvtier.core.blocks import Owner
from kvtier.core.keys import KEY_BYTES, Key
from kvtier.core.purge_target import PurgeTarget
from kvtier.format.record import MAX_OWNER_BYTES
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.store.purger import Purged
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.service.retired import MAX_GENERATIONS, Retired
from kvtier_workers.service.tiers.mark_file import MarkFile
from kvtier_workers.service.tiers.stats import block_counts
from kvtier_workers.service.tiers.tiers import Tiers
from kvtier_workers.service.watch import Publisher

log = logging.getLogger(__name__)

_MAX_PURGES = 16
_WAIT_S = 300.0
_ANNOUNCE_S = 2.0  # a router that does not read holds up no purge
_TIDY_EVERY_S = 10.0


class Purges:
    def __init__(self, tiers: Tiers, mark_file: MarkFile, publisher: Publisher) -> None:
        self._tiers = tiers
        self._mark_file = mark_file
        self._publisher = publisher
        self._retired = Retired()
        self._running: set[asyncio.Task[Purged]] = set()

    async def purge(self, request: pb.WorkerPurgeRequest) -> pb.BlockCounts:
        target = _target(request)
        if request.HasField("retired"):
            target = PurgeTarget(owners=self._retired.name(target.owners, time.monotonic()))
            self._refuse_retired()
            if not target.owners:
                return pb.BlockCounts()
        if len(self._running) >= _MAX_PURGES:
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{_MAX_PURGES} purges are under way, the limit; try later")
        task = asyncio.create_task(self._run(target))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        await asyncio.wait([task], timeout=_WAIT_S)
        problem = task.result().problem if task.done() else f"it is still under way after {_WAIT_S:g} s"
        await self._publisher.sent(_ANNOUNCE_S)
        saved = await self._mark_file.saved()
        if problem:
            outlook = "also after a restart" if saved else "but cannot record that for a restart"
            text = f"the purge is not confirmed: {problem}. The worker does not serve these blocks, {outlook}"
            raise Refusal(StatusCode.UNAVAILABLE, text)
        return block_counts(task.result().blocks)

    async def tidy(self) -> None:
        """For ever: let old retirements lapse, and clear the marks that the disk can now confirm."""
        while True:
            self._retired.lapse(time.monotonic())
            self._refuse_retired()
            if self._tiers.marks.all and not self._running:
                await self._tiers.run(self._tiers.purger.confirm())
            await asyncio.sleep(_TIDY_EVERY_S)

    async def _run(self, target: PurgeTarget) -> Purged:
        purged = await self._tiers.run(self._tiers.purger.purge(target, time.time()))
        if not self._tiers.budgets.disk_bytes:
            purged.problem = None  # the mark stays, for the files of an earlier run
        if purged.problem:
            log.warning("a purge is not confirmed: %s", purged.problem)
        else:
            self._retired.note_purged(target.owners)
        if purged.blocks.total():
            log.info("purged %s", ", ".join(f"{n} blocks from the {t.name.lower()}" for t, n in purged.blocks.items()))
        return purged

    def _refuse_retired(self) -> None:
        if (retired := self._retired.all) != self._tiers.store.fence.retired:
            self._tiers.purger.refuse(retired)


def _target(request: pb.WorkerPurgeRequest) -> PurgeTarget:
    match request.WhichOneof("scope"):
        case "all" if request.all:
            return PurgeTarget(everything=True)
        case "owner":
            return PurgeTarget(tenants=frozenset([_owner(request.owner.owner, "").tenant]))
        case "key":
            if len(request.key) != KEY_BYTES:
                raise invalid(f"the key has {len(request.key)} bytes, and not {KEY_BYTES}")
            if not (tenant := _owner(request.key_owner, "").tenant):
                raise invalid("the key has no key_owner")
            return PurgeTarget(keys=frozenset([Key(request.key)]), key_tenants=frozenset([tenant]))
        case "retired":
            if (count := len(request.retired.generations)) > MAX_GENERATIONS:
                raise invalid(f"there are {count} retired generations; the limit is {MAX_GENERATIONS}")
            return PurgeTarget(
                owners=frozenset(_owner(item.owner, item.generation) for item in request.retired.generations)
            )
    raise invalid("the purge has no scope; give all, owner, key or retired")


def _owner(tenant: str, generation: str) -> Owner:
    if len(tenant.encode()) + len(generation.encode()) > MAX_OWNER_BYTES:
        raise invalid(f"owner and generation must have at most {MAX_OWNER_BYTES} bytes together")
    return Owner(tenant, generation)
