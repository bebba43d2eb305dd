"""What a router says of its workers and its tenants."""

import msgspec

from kvtier.core.errors import one_line
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.roster import Roster
from kvtier_router.tenancy.tenants import Tenant, Tenants

_SHOWN_DIGITS = 8


def worker_statuses(fleet: Fleet) -> list[pb.WorkerStatus]:
    roster = fleet.roster()
    return [_worker_status(worker, roster) for worker in fleet.connections]


def _worker_status(worker: Connection, roster: Roster) -> pb.WorkerStatus:
    if not (session := worker.session):
        return pb.WorkerStatus(name=worker.name, address=worker.address, state="out", problem=worker.problem)
    view, model, load = session.view, session.base_model, session.view.load()
    return pb.WorkerStatus(
        name=view.name,
        address=worker.address,
        state="draining" if view.draining else "stalled" if view in roster.stalled else "serving",
        model=one_line(model.name),
        fingerprint=model.fingerprint.hex()[:_SHOWN_DIGITS],
        block_size=model.block_size,
        requests=len(load),
        queued_tokens=sum(prefill.end - prefill.start for prefill in load),
        indexed_blocks=len(view.mirror),
        tiers=view.tiers,
        speeds=worker_pb.Speeds(**msgspec.structs.asdict(view.speeds)),
        incidents=view.incidents,
        pinned_blocks=view.pinned_blocks,
    )


def tenant_list(tenants: Tenants) -> pb.ListTenantsResponse:
    """Each with the switch that applies to it: the strictest of its own, the fleet's and the router's."""
    if not tenants.file:
        return pb.ListTenantsResponse(tenants=[_tenant_info(tenants.find(""))])
    response = pb.ListTenantsResponse(tenants_version=tenants.version)
    for entry in tenants.file.tenants:
        info = pb.TenantInfo(
            group=entry.group,
            keys=[digest[:_SHOWN_DIGITS] for digest in entry.api_key_sha256],
            requests_per_minute=entry.requests_per_minute,
            max_concurrent=entry.max_concurrent and min(entry.max_concurrent, 2**32 - 1),
        )
        info.MergeFrom(_tenant_info(tenants.find(entry.id)))
        response.tenants.append(info)
    return response


def _tenant_info(tenant: Tenant) -> pb.TenantInfo:
    return pb.TenantInfo(
        id=tenant.id,
        generation=tenant.generation,
        cache_mode=str(tenant.switch.mode),
        cache_percent=tenant.switch.percent,
        max_age_s=tenant.policy.max_age_s or None,
        memory_only=tenant.policy.memory_only,
    )
