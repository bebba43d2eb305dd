"""Tells each worker which generations are retired: when it comes into service, and when the list changes."""

import asyncio
import logging
import weakref

import grpc

from kvtier.v1 import worker_pb2 as pb
from kvtier_router.admin.workers import why_failed
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.view import WorkerView
from kvtier_router.tenancy.tenants import Tenants

log = logging.getLogger(__name__)

PURGE_S = 60.0
RETRY_S = 5.0
_POLL_S = 0.1

_Retired = frozenset[tuple[str, str]]


def retired_request(retired: _Retired) -> pb.WorkerPurgeRequest:
    generations = [pb.OwnerGeneration(owner=owner, generation=generation) for owner, generation in sorted(retired)]
    return pb.WorkerPurgeRequest(retired=pb.Retired(generations=generations))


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
