"""Taking a worker out of service, and back in."""

import grpc

from kvtier.runtime.refusal import invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier_router.admin.workers import find_worker, plural, receipt, wait_until, why_failed, why_out
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet

_MAX_WAIT_S = 3600.0
_CALL_S = 10.0
_ANNOUNCED_S = 2.0


async def drain(fleet: Fleet, request: pb.DrainRequest) -> pb.Receipt:
    if not 0 <= request.wait_s <= _MAX_WAIT_S:
        raise invalid(f"the wait is {request.wait_s:g} s; it must be from 0 to {_MAX_WAIT_S:g} s")
    worker, draining = find_worker(fleet, request.worker), not request.undrain
    wait_s = request.wait_s if draining else 0
    if not (session := worker.session):
        return _failed(worker, why_out(worker))
    try:
        state = await worker.call(
            "SetDraining", worker_pb.SetDrainingRequest(draining=draining, wait_s=wait_s), wait_s + _CALL_S
        )
    except grpc.aio.AioRpcError as error:
        return _failed(worker, why_failed(error, wait_s + _CALL_S))
    # So that the caller's next request is routed with the change in force.
    await wait_until(worker, lambda: session.view.draining == draining, _ANNOUNCED_S)
    confirmation = pb.Confirmation(name=worker.label)
    if not draining:
        return receipt(f"{worker.label} takes requests again.", [confirmation])

    confirmation.requests, confirmation.blocks["peer"] = state.requests, state.handed_blocks
    progress = f"{plural(state.requests, 'request')} still running, {plural(state.handed_blocks, 'block')}"
    progress += " handed over so far" if state.handing_over else " handed over"
    summary = f"{worker.label} takes no new requests: {progress}."
    if not any(session.base_model.name in other.models and not other.view.draining for other in fleet.sessions):
        summary += " It was the last serving worker of its model, whose requests fail until one is undrained."
    if wait_s and (state.requests or state.handing_over):
        confirmation.problem = f"it is not idle after {wait_s:g} s"
    return receipt(summary, [confirmation])


def _failed(worker: Connection, problem: str) -> pb.Receipt:
    return receipt(f"{worker.label} may be as it was.", [pb.Confirmation(name=worker.label, problem=problem)])
