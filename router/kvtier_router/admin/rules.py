"""Brings the tenants file to the workers with no request: each owner's rules, retired generations, and removals."""

import asyncio
import contextlib
import logging
import weakref
from dataclasses import dataclass
from pathlib import Path

import grpc
import msgspec

from kvtier.core.purge_target import PurgeTarget
from kvtier.runtime.datadir import write_whole
from kvtier.runtime.notifier import Notifier
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.admin.audit import AuditLog
from kvtier_router.admin.purging import PURGE_S, Retired, record_purge, retired_request
from kvtier_router.admin.workers import join_names, why_failed
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.view import WorkerView
from kvtier_router.tenancy.tenants import Tenants

log = logging.getLogger(__name__)

RETRY_S = 5.0
_NO_POLICY = pb.OwnerPolicy()


@dataclass(frozen=True, slots=True)
class _Rules:
    policies: pb.SetRulesRequest
    retired: Retired


class _Owners(msgspec.Struct):
    """The content of `owners.json`: whom a tenants file named when a router last read it."""

    tenants_file: str = ""
    owners: dict[str, str] = {}  # with their generations


async def follow_rules(fleet: Fleet, tenants: Tenants) -> None:
    """Tell each worker when it comes into service and when they change, until cancelled.

    Empty lists are sent too, because they end the rules of an earlier tenants file.
    """
    told: weakref.WeakKeyDictionary[WorkerView, _Rules] = weakref.WeakKeyDictionary()
    telling: set[Connection] = set()
    version, rules = tenants.version, _rules_of(tenants)

    async def tell(worker: Connection, view: WorkerView, rules: _Rules) -> None:
        if await _tell(worker, rules):
            told[view] = rules
        else:
            await asyncio.sleep(RETRY_S)
        telling.remove(worker)
        tell_all()

    def tell_all() -> None:
        for worker in fleet.connections:
            if (session := worker.session) and told.get(session.view) is not rules and worker not in telling:
                telling.add(worker)
                calls.create_task(tell(worker, session.view, rules))

    async def follow(changes: Notifier) -> None:
        nonlocal version, rules
        while True:
            if version != tenants.version and (latest := _rules_of(tenants)) != rules:
                rules = latest
            version = tenants.version
            tell_all()
            await changes.wait()

    async with asyncio.TaskGroup() as calls:
        calls.create_task(follow(tenants.reloaded))
        await follow(fleet.joined)


async def follow_removals(fleet: Fleet, tenants: Tenants, path: Path, audit: AuditLog) -> None:
    """Purge each owner that leaves the tenants file, until cancelled. `path` remembers them while no router runs."""
    known, name = _Owners(), str(tenants.path and tenants.path.absolute())
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        known = msgspec.json.decode(path.read_bytes(), type=_Owners)
    while True:
        version, latest = tenants.version, _Owners(name, {tenant.owner: tenant.generation for tenant in tenants.all})
        if latest != known:
            gone = known.owners.keys() - latest.owners.keys()
            removed = frozenset(owner for owner in gone if (owner, known.owners[owner]) not in tenants.retired)
            if known.tenants_file == name and removed:
                record = record_purge(fleet, PurgeTarget(tenants=removed))
                entry = {"id": record.id[-8:].hex(), "router": fleet.router_id, "verb": "purge_removed"}
                with contextlib.suppress(OSError):  # the normal log has it
                    await audit.record({**entry, "scope": {"tenants": join_names(removed)}, "outcome": "started"})
            known = latest
            with contextlib.suppress(OSError):  # a router needs no writable folder
                await asyncio.to_thread(write_whole, path, msgspec.json.encode(known))
        await tenants.reloaded.until(lambda: tenants.version != version)  # noqa: B023


def _rules_of(tenants: Tenants) -> _Rules:
    policies = {tenant.owner: tenant.policy for tenant in tenants.all if tenant.policy != _NO_POLICY}
    return _Rules(pb.SetRulesRequest(policies=policies), tenants.retired)


async def _tell(worker: Connection, rules: _Rules) -> bool:
    try:
        await worker.call("SetRules", rules.policies, PURGE_S)
        counts = await worker.call("Purge", retired_request(rules.retired), PURGE_S)
    except grpc.aio.AioRpcError as error:
        if worker.session:
            log.warning("the worker %s did not take the tenants' rules: %s", worker.label, why_failed(error, PURGE_S))
        return False
    if any(counts.blocks.values()):
        log.info("the worker %s dropped blocks of retired generations: %s", worker.label, dict(counts.blocks))
    return True
