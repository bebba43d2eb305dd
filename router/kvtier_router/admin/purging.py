"""Purges every worker's blocks and every router's caches, and tells workers which generations are retired.

Each worker is purged twice: during the first pass, a purged worker can still get blocks from one that is not yet.
"""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable

import grpc

from kvtier.core.errors import quoted
from kvtier.runtime.notifier import Notifier
from kvtier.runtime.refusal import invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier.v1.relay_pb2 import Forget, RouterQuestion
from kvtier_router.admin.prompts import PreparedPrompt
from kvtier_router.admin.routers import RouterRelay
from kvtier_router.admin.workers import (
    PROMPT_MATCH_HINT,
    ConfirmedCalls,
    found_nothing,
    join_names,
    receipt,
    why_failed,
)
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.view import WorkerView
from kvtier_router.tenancy.tenants import Tenants

log = logging.getLogger(__name__)

PURGE_S = 60.0
FORGET_S = 5.0
RETRY_S = 5.0
_NO_ERASURE = "A purge is not secure erasure: the bytes stay in memory and on disks until they are overwritten."

Retired = frozenset[tuple[str, str]]  # (owner, generation)
# Puts a new tenants file in force. It returns the routers' confirmations, and what the file retires.
_Retire = Callable[[], Awaitable[tuple[list[pb.Confirmation], Retired]]]


class FleetPurger:
    """Purges all blocks, a prefix or an owner, and returns a receipt of who confirmed."""

    def __init__(self, fleet: Fleet, routers: RouterRelay) -> None:
        self._fleet = fleet
        self._routers = routers

    async def everything(self) -> pb.Receipt:
        workers, routers = await self._purge([worker_pb.WorkerPurgeRequest(all=True)], Forget())
        return receipt(f"Purged all blocks. {_NO_ERASURE}", workers, routers)

    async def prefix(self, prompt: PreparedPrompt, from_token: int) -> pb.Receipt:
        sized = [(blocks.keys, blocks.prepared.model.block_size) for blocks in prompt.cacheable()]
        starts = [(keys[from_token // size], size) for keys, size in sized if from_token // size < len(keys)]
        if not starts:
            tokens = max(len(keys) * size for keys, size in sized)
            raise invalid(f"from_token is {from_token}, but the prompt's whole blocks end at token {tokens}")
        owner, first = prompt.tenant.owner, min(from_token // size * size for _, size in starts)
        requests = [worker_pb.WorkerPurgeRequest(key=key, key_owner=owner) for key, _ in starts]
        workers, routers = await self._purge(requests, Forget(owner=owner, prefix=True))
        summary = (
            f"Purged the prefix from token {first:,} on, and all that follows it in any prompt of {quoted(owner)}."
        )
        if found_nothing(workers):
            summary = f"Nothing was purged: no worker held that prompt of {quoted(owner)} from token {first:,} on."
            summary += f" {PROMPT_MATCH_HINT}"
        return receipt(f"{summary} {_NO_ERASURE}", workers, routers)

    async def owner(
        self,
        summary: str,
        owner: str,
        generation: str = "",
        change: pb.TenantsChange | None = None,
        retire: _Retire | None = None,
    ) -> pb.Receipt:
        request = worker_pb.WorkerPurgeRequest(owner=worker_pb.OwnerScope(owner=owner))
        workers, routers = await self._purge([request], Forget(owner=owner, generation=generation), retire)
        return receipt(f"{summary} {_NO_ERASURE}", workers, routers, change)

    async def _purge(
        self, requests: list[worker_pb.WorkerPurgeRequest], forget: Forget, retire: _Retire | None = None
    ) -> tuple[list[pb.Confirmation], list[pb.Confirmation]]:
        """The confirmations of the workers, and of the routers."""
        calls = ConfirmedCalls("Purge", PURGE_S)
        for request in requests:
            await calls.call(self._fleet.connections, request)
        reloads: list[pb.Confirmation] = []
        if retire:  # not sooner: workers drop retired blocks by themselves, and the counts would miss those
            reloads, retired = await retire()
            await calls.call(self._fleet.connections, _retired_request(retired))
        for request in requests:
            await calls.call(self._fleet.connections, request)
        workers = calls.confirmations + self._unreached({item.name for item in calls.confirmations})
        routers = {item.name: item for item in await self._forget(forget, {item.name for item in workers})}
        routers |= {item.name: item for item in reloads if item.problem}
        return workers, list(routers.values())

    def _unreached(self, called: set[str]) -> list[pb.Confirmation]:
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
                problem = f"it has workers that this purge did not reach ({join_names(unknown)}); purge through it too"
            confirmations.append(pb.Confirmation(name=router_id, problem=problem))
        return confirmations


def _retired_request(retired: Retired) -> worker_pb.WorkerPurgeRequest:
    generations = [
        worker_pb.OwnerGeneration(owner=owner, generation=generation) for owner, generation in sorted(retired)
    ]
    return worker_pb.WorkerPurgeRequest(retired=worker_pb.Retired(generations=generations))


async def follow_retirements(fleet: Fleet, tenants: Tenants) -> None:
    """Send the retired generations to each worker when it comes into service and when they change, until cancelled.

    An empty list is sent too, because it ends the retirements of an earlier tenants file.
    """
    told: weakref.WeakKeyDictionary[WorkerView, Retired] = weakref.WeakKeyDictionary()
    telling: set[Connection] = set()

    async def tell(worker: Connection, view: WorkerView, retired: Retired) -> None:
        if await _tell(worker, retired):
            told[view] = retired
        else:
            await asyncio.sleep(RETRY_S)
        telling.remove(worker)
        tell_all()

    def tell_all() -> None:
        known = tenants.retired  # the same object until the list changes
        for worker in fleet.connections if tenants.file else ():
            if (session := worker.session) and told.get(session.view) is not known and worker not in telling:
                telling.add(worker)
                calls.create_task(tell(worker, session.view, known))

    async def follow(changes: Notifier) -> None:
        while True:
            tell_all()
            await changes.wait()

    async with asyncio.TaskGroup() as calls:
        calls.create_task(follow(tenants.retired_changed))
        await follow(fleet.joined)


async def _tell(worker: Connection, retired: Retired) -> bool:
    """False if it is worth another try."""
    try:
        counts = await worker.call("Purge", _retired_request(retired), PURGE_S)
    except grpc.aio.AioRpcError as error:
        if retired:
            log.warning("the worker %s did not drop retired blocks: %s", worker.label, why_failed(error, PURGE_S))
        return error.code() == grpc.StatusCode.UNIMPLEMENTED
    if any(counts.blocks.values()):
        log.info("the worker %s dropped blocks of retired generations: %s", worker.label, dict(counts.blocks))
    return True
