"""The verbs that only report: status, explain, verify, and the list of tenants."""

import re
import time

import msgspec
from grpc import StatusCode

from kvtier.core.errors import one_line, quoted
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier.v1.relay_pb2 import RouterQuestion
from kvtier_router.admin.routers import OTHER_ROUTERS, RouterRelay
from kvtier_router.admin.verifying import VERIFY_S
from kvtier_router.admin.workers import unknown_worker, workers_named
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.snapshot import FleetSnapshot
from kvtier_router.tenancy.tenants import Tenant, Tenants

ANSWER_S = 2.0
_SHOWN_DIGITS = 8
_STATUS_RELAYS = 16  # `top` asks each second, and every router replies through each of these workers
# 3fa2c01b-42, also with an HTTP response's prefix (chatcmpl-) or the attempt that a worker's log adds (.2).
_REQUEST_ID = re.compile(r"(?:[a-z]+[-_])?(?P<id>(?P<router>[0-9a-f]{8})-[0-9]{1,20})(?:\.[0-9]+)?")


async def status(fleet: Fleet, routers: RouterRelay) -> pb.StatusResponse:
    replies = await routers.ask(RouterQuestion(status=pb.StatusRequest()), ANSWER_S, max_workers=_STATUS_RELAYS)
    statuses = [
        pb.RouterStatus(id=router_id, problem=reply.problem) if reply.problem else reply.status
        for router_id, reply in replies.items()
        if router_id != OTHER_ROUTERS
    ]
    snapshot = fleet.snapshot()
    return pb.StatusResponse(
        routers=statuses, workers=[_worker_status(worker, snapshot) for worker in fleet.connections]
    )


async def explain(routers: RouterRelay, request: pb.ExplainRequest) -> pb.Explanation:
    if not (parts := _REQUEST_ID.fullmatch(request.request_id.strip())):
        raise invalid(f"{quoted(request.request_id)} is not a request id, which looks like 3fa2c01b-42")
    request_id, router_id = parts["id"], parts["router"]
    question = RouterQuestion(explain=pb.ExplainRequest(request_id=request_id))
    if (reply := await routers.ask_one(router_id, question, ANSWER_S)) is None:
        message = f"the router {router_id} has stopped, or shares no worker with this one; only it knew {request_id}"
        raise Refusal(StatusCode.NOT_FOUND, message)
    if reply.problem:
        raise Refusal(StatusCode.UNAVAILABLE, f"cannot ask the router {router_id}: {reply.problem}")
    if not reply.HasField("explanation"):
        message = f"the router {router_id} does not know {request_id}; it keeps only recent requests"
        raise Refusal(StatusCode.NOT_FOUND, message)
    return reply.explanation


async def verify(fleet: Fleet, routers: RouterRelay, request: pb.VerifyRequest) -> pb.VerifyResponse:
    if request.worker:
        if not (found := workers_named(fleet, request.worker)):
            raise unknown_worker(fleet, request.worker)
        # By name if possible: another router may know the worker by another address.
        request = pb.VerifyRequest(worker=found[0].label if len(found) == 1 else request.worker)
    response = pb.VerifyResponse()
    for router_id, reply in (await routers.ask(RouterQuestion(verify=request), VERIFY_S + ANSWER_S)).items():
        response.verdicts.extend(reply.verdicts)
        if reply.problem:
            response.verdicts.add(router=router_id, worker=request.worker, problem=reply.problem)
    return response


def _worker_status(worker: Connection, snapshot: FleetSnapshot) -> pb.WorkerStatus:
    if not (session := worker.session):
        return pb.WorkerStatus(name=worker.name, address=worker.address, state="out", problem=worker.problem)
    view, model, load = session.view, session.base_model, session.view.load()
    return pb.WorkerStatus(
        name=view.name,
        address=worker.address,
        state="draining" if view.draining else "stalled" if view in snapshot.stalled else "serving",
        problem=worker.purges.why_withholding(view.purges) if view.purges.is_withholding else "",
        model=one_line(model.name),
        fingerprint=model.fingerprint.hex()[:_SHOWN_DIGITS],
        block_size=model.block_size,
        further_groups=len(view.groups),
        requests=len(load),
        queued_tokens=sum(prefill.end - prefill.start for prefill in load),
        indexed_blocks=len(view.mirror),
        tiers=view.tiers,
        speeds=worker_pb.Speeds(**msgspec.structs.asdict(view.speeds)),
        incidents=view.incidents,
        pinned_blocks=view.pinned_blocks,
        failing_peers=[peer.name for peer in view.fails_to_fetch_from(snapshot.addresses, time.monotonic())],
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
        special_tokens_in_chats=tenant.special_tokens_in_chats,
    )
