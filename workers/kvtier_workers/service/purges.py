"""The calls Purge and SyncPurges. A purge that has begun goes on to its end, whatever becomes of its caller."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict

import msgspec
from grpc import StatusCode

from kvtier.core.blocks import Owner
from kvtier.core.incidents import Incident
from kvtier.core.keys import KEY_BYTES, Key
from kvtier.core.purge_log import ID_BYTES, PurgeNews, PurgeRecord, SyncRequest
from kvtier.core.purge_target import EVERYTHING, PurgeTarget, union
from kvtier.core.steps import Steps
from kvtier.format.record import MAX_OWNER_BYTES
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.store.purge_replica import WAIT_S, PurgeReplica
from kvtier.store.purger import Purged
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.service.retired import MAX_GENERATIONS, Retired
from kvtier_workers.service.tiers.purge_files import PurgeFiles
from kvtier_workers.service.tiers.stats import block_counts
from kvtier_workers.service.tiers.tiers import Tiers
from kvtier_workers.service.watch import Publisher

log = logging.getLogger(__name__)

_MAX_SWEEPS = 16  # at once; further purges wait behind their fences
_MAX_RESULTS = 1024
_WAIT_S = 300.0
_ANNOUNCE_S = 2.0  # a router that does not read holds up no purge
_TIDY_EVERY_S = 10.0


class Purges:
    def __init__(self, tiers: Tiers, files: PurgeFiles, publisher: Publisher) -> None:
        self._tiers = tiers
        self._files = files
        self._publisher = publisher
        self._retired = Retired()
        self._sweeps = asyncio.Semaphore(_MAX_SWEEPS)
        self._running: set[asyncio.Task[Purged]] = set()
        # By record. Another router's sync can bring a purge before the call that asks for its result.
        self._results: OrderedDict[bytes, asyncio.Task[Purged]] = OrderedDict()
        self.replica = PurgeReplica(files.found, tiers.store.fence, self._learned, _new_id, time.monotonic())
        self.replica.on_change, self.replica.on_giving_up = files.save_soon, self._gave_up
        publisher.purge_position = self.replica.log.position
        files.follow(self.replica.stored)

    async def sync(self, request: pb.SyncPurgesRequest) -> pb.SyncPurgesResponse:
        try:
            asked = msgspec.msgpack.decode(request.request, type=SyncRequest)
        except msgspec.DecodeError as error:
            raise invalid(f"the purges cannot be read: {error}") from None
        reply = self.replica.sync(asked, time.monotonic(), is_empty=self._tiers.is_empty)
        return pb.SyncPurgesResponse(reply=msgspec.msgpack.encode(reply))

    async def purge(self, request: pb.WorkerPurgeRequest) -> pb.BlockCounts:
        target = _target(request)
        if request.HasField("retired"):
            target = PurgeTarget(owners=self._retired.name(target.owners, time.monotonic()))
            self._refuse_retired()
            if not target.owners:
                return pb.BlockCounts()
            task = self._begin(target)
        else:
            record_id = request.id or self.replica.log.new_id(time.time_ns(), secrets.token_bytes(ID_BYTES))
            self.replica.learn(PurgeNews((PurgeRecord(record_id, target),)))
            task = self._results.pop(record_id) if record_id in self._results else self._begin(target)
        await asyncio.wait([task], timeout=_WAIT_S)
        problem = task.result().problem if task.done() else f"it is still under way after {_WAIT_S:g} s"
        await self._publisher.sent(_ANNOUNCE_S)
        saved = await self._files.saved()
        if problem or not saved:
            problem = problem or "it cannot be recorded in the data folder"
            outlook = "also after a restart" if saved else "and hears of the purge again after a restart"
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

    def _learned(self, records: list[PurgeRecord]) -> None:
        task = self._begin(union([record.target for record in records]))
        self._results.update((record.id, task) for record in records[-_MAX_RESULTS:])
        while len(self._results) > _MAX_RESULTS:
            self._results.popitem(last=False)
        self._publisher.purge_position = self.replica.log.position
        self._publisher.publish(even_if_unchanged=True)

    def _gave_up(self) -> None:
        text = f"workers that may know of a purge have been away for {WAIT_S:g} s, so every block counts as purged"
        self._tiers.incidents.note(Incident.PURGES_UNKNOWN, text)

    def _begin(self, target: PurgeTarget) -> asyncio.Task[Purged]:
        task = asyncio.create_task(self._finish(target, self._tiers.purger.purge(target)))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def _finish(self, target: PurgeTarget, steps: Steps[Purged]) -> Purged:
        async with self._sweeps:
            purged = await self._tiers.run(steps)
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


def _new_id() -> str:
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


def _target(request: pb.WorkerPurgeRequest) -> PurgeTarget:
    if len(request.id) not in (0, ID_BYTES):
        raise invalid(f"the id has {len(request.id)} bytes, and not {ID_BYTES}")
    match request.WhichOneof("scope"):
        case "all" if request.all:
            return EVERYTHING
        case "owner":
            return PurgeTarget(tenants=frozenset([_owner(request.owner.owner, "").tenant]))
        case "key":
            if len(request.key) != KEY_BYTES:
                raise invalid(f"the key has {len(request.key)} bytes, and not {KEY_BYTES}")
            if not (tenant := _owner(request.key_owner, "").tenant):
                raise invalid("the key has no key_owner")
            if len(request.parent) not in (0, KEY_BYTES):
                raise invalid(f"the parent has {len(request.parent)} bytes, and not {KEY_BYTES}")
            parents = frozenset([Key(request.parent)] if request.HasField("parent") else [])
            return PurgeTarget(keys=frozenset([Key(request.key)]), key_tenants=frozenset([tenant]), parents=parents)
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
