"""Purges: of every worker's blocks, and of every router's own caches.

Workers are purged twice. While one has not done it yet, another can fetch blocks from it, or be handed them.
"""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import grpc

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier.v1.relay_pb2 import Forget, RouterQuestion
from kvtier_router.admin.prompts import Asked
from kvtier_router.admin.routers import Routers
from kvtier_router.admin.workers import HOW_TO_NAME, Round, found_nothing, listed, receipt, why_failed
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.view import WorkerView
from kvtier_router.tenancy.tenants import Tenants

FORGET_S = 5.0
_NO_ERASURE = "A purge is not secure erasure: the bytes stay in memory and on disks until they are overwritten."

_Requests = Sequence[worker_pb.WorkerPurgeRequest]


@dataclass(frozen=True, slots=True)
class Retirement:
    """A new generation, between the two passes. `workers` is what to tell them then."""

    routers: list[pb.Confirmation]
    workers: _Requests


class Purging:
    def __init__(self, fleet: Fleet, routers: Routers) -> None:
        self._fleet = fleet
        self._routers = routers

    async def everything(self) -> pb.Receipt:
        return await self._purge("Purged all blocks.", [worker_pb.WorkerPurgeRequest(all=True)], Forget())

    async def prefix(self, asked: Asked, from_token: int) -> pb.Receipt:
        chains = asked.with_blocks()
        sized = [(chain.keys, chain.job.model.block_size) for chain in chains]
        starts = [(keys[from_token // size], size) for keys, size in sized if from_token // size < len(keys)]
        if not starts:
            tokens = max(len(keys) * size for keys, size in sized)
            raise invalid(f"from_token is {from_token}, but the prompt's whole blocks end at token {tokens}")
        first = min(from_token // size * size for _, size in starts)
        return await self._purge(
            f"Purged the prefix from token {first:,} on, and all that follows it in any prompt of "
            f"{quoted(asked.tenant.owner)}.",
            [worker_pb.WorkerPurgeRequest(key=key, key_owner=asked.tenant.owner) for key, _ in starts],
            Forget(owner=asked.tenant.owner, prefix=True),
            if_none=f"Nothing was purged: no worker held that prompt of {quoted(asked.tenant.owner)} from token "
            f"{first:,} on. {HOW_TO_NAME}",
        )

    async def owner(
        self,
        summary: str,
        owner: str,
        generation: str = "",
        change: pb.TenantsChange | None = None,
        retire: Callable[[], Awaitable[Retirement]] | None = None,
    ) -> pb.Receipt:
        request = worker_pb.WorkerPurgeRequest(owner=worker_pb.OwnerScope(owner=owner))
        return await self._purge(summary, [request], Forget(owner=owner, generation=generation), change, retire)

    async def _purge(
        self,
        summary: str,
        requests: _Requests,
        forget: Forget,
        change: pb.TenantsChange | None = None,
        retire: Callable[[], Awaitable[Retirement]] | None = None,
        if_none: str = "",
    ) -> pb.Receipt:
        calls = Round()
        for request in requests:
            await calls.call(self._fleet.connections, "Purge", request, PURGE_S)
        # Only now, for workers also drop retired blocks unasked, and those would be missing from the counts.
        retirement = await retire() if retire else Retirement([], [])
        for request in (*retirement.workers, *requests):
            await calls.call(self._fleet.connections, "Purge", request, PURGE_S)
        workers = calls.confirmations + self._missing({item.name for item in calls.confirmations})
        routers = {item.name: item for item in await self._forget(forget, {item.name for item in workers})}
        routers |= {item.name: item for item in retirement.routers if item.problem}
        if if_none and found_nothing(workers):
            summary = if_none
        return receipt(f"{summary} {_NO_ERASURE}", workers, list(routers.values()), change)

    def _missing(self, called: set[str]) -> list[pb.Confirmation]:
        if not (departed := self._fleet.departed()) and not called:
            return [pb.Confirmation(name="(all)", problem="this router has found no worker")]
        return [
            pb.Confirmation(name=name, problem=f"it left DNS {gone_s:.0f} s ago, and may return with its disk tier")
            for name, gone_s in sorted(departed.items())
            if name not in called
        ]

    async def _forget(self, forget: Forget, known_workers: set[str]) -> list[pb.Confirmation]:
        confirmations = []
        for router_id, reply in (await self._routers.ask(RouterQuestion(forget=forget), FORGET_S)).items():
            problem = reply.problem
            if unknown := set(reply.workers) - known_workers:
                problem = f"it has workers that this purge did not reach ({listed(unknown)}); purge through it too"
            confirmations.append(pb.Confirmation(name=router_id, problem=problem))
        return confirmations


log = logging.getLogger(__name__)

PURGE_S = 60.0
RETRY_S = 5.0
_POLL_S = 0.1

_Retired = frozenset[tuple[str, str]]


def retired_request(retired: _Retired) -> worker_pb.WorkerPurgeRequest:
    generations = [
        worker_pb.OwnerGeneration(owner=owner, generation=generation) for owner, generation in sorted(retired)
    ]
    return worker_pb.WorkerPurgeRequest(retired=worker_pb.Retired(generations=generations))


async def follow_retirements(fleet: Fleet, tenants: Tenants) -> None:
    """Until cancelled. An empty list is sent too: it ends retirements that an earlier file had."""
    told: weakref.WeakKeyDictionary[WorkerView, _Retired] = weakref.WeakKeyDictionary()
    telling: set[Connection] = set()

    async def tell(worker: Connection, view: WorkerView, retired: _Retired) -> None:
        if await _tell(worker, retired):
            told[view] = retired
        else:
            await asyncio.sleep(RETRY_S)
        telling.remove(worker)

    async with asyncio.TaskGroup() as calls:
        while True:
            known = tenants.retired  # the same object until the list changes
            for worker in fleet.connections if tenants.file else ():
                if (session := worker.session) and told.get(session.view) is not known and worker not in telling:
                    telling.add(worker)
                    calls.create_task(tell(worker, session.view, known))
            await asyncio.sleep(_POLL_S)


async def _tell(worker: Connection, retired: _Retired) -> bool:
    """False if it is worth another try."""
    try:
        counts = await worker.call("Purge", retired_request(retired), PURGE_S)
    except grpc.aio.AioRpcError as error:
        if retired:
            log.warning("the worker %s did not drop retired blocks: %s", worker.label, why_failed(error, PURGE_S))
        return error.code() == grpc.StatusCode.UNIMPLEMENTED
    if any(counts.blocks.values()):
        log.info("the worker %s dropped blocks of retired generations: %s", worker.label, dict(counts.blocks))
    return True
