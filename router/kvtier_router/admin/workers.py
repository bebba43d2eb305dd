"""Workers as the admin service names them and calls on them."""

import asyncio
from collections.abc import Iterable, Sequence

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from kvtier.core.errors import one_line, quoted
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet

_MAX_LISTED = 20


def named(fleet: Fleet, name: str) -> list[Connection]:
    """By name or by address."""
    return [worker for worker in fleet.connections if name in (worker.label, worker.address)]


def the_worker(fleet: Fleet, name: str) -> Connection:
    found = named(fleet, name)
    found = [worker for worker in found if worker.session] or found  # a worker may have moved to another address
    if not found:
        raise unknown_worker(fleet, name)
    if len(found) > 1:
        addresses = listed(worker.address for worker in found)
        raise invalid(f"{len(found)} workers have the name {quoted(name)}; give one of the addresses {addresses}")
    return found[0]


def unknown_worker(fleet: Fleet, name: str) -> Refusal:
    known = listed(worker.label for worker in fleet.connections) or "none"
    return Refusal(StatusCode.NOT_FOUND, f"the worker {quoted(name)} is unknown; this router knows {known}")


def listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    more = f" and {len(ordered) - _MAX_LISTED} more" if len(ordered) > _MAX_LISTED else ""
    return ", ".join(ordered[:_MAX_LISTED]) + more


def why_out(worker: Connection) -> str:
    return f"it is out: {worker.problem}"


def why_failed(error: grpc.aio.AioRpcError, timeout_s: float) -> str:
    match error.code():
        case StatusCode.DEADLINE_EXCEEDED:
            return f"it did not answer within {timeout_s:g} s"
        case StatusCode.UNIMPLEMENTED:
            return "its release does not have this call"
    return one_line(error.details() or error.code().name)[:300]


class Round:
    """Calls that workers must confirm. A worker that has failed one gets no more."""

    def __init__(self) -> None:
        self._confirmations: dict[str, pb.Confirmation] = {}  # by address

    @property
    def confirmations(self) -> list[pb.Confirmation]:
        return sorted(self._confirmations.values(), key=lambda item: item.name)

    async def call(self, workers: Iterable[Connection], method: str, request: Message, timeout_s: float) -> None:
        """`method` returns BlockCounts, which add up."""
        await asyncio.gather(*(self._call(worker, method, request, timeout_s) for worker in workers))

    async def _call(self, worker: Connection, method: str, request: Message, timeout_s: float) -> None:
        confirmation = self._confirmations.setdefault(worker.address, pb.Confirmation(name=worker.label))
        if not (confirmation.problem or worker.session):
            confirmation.problem = why_out(worker)
        if confirmation.problem:
            return
        try:
            counts = await worker.call(method, request, timeout_s)
        except grpc.aio.AioRpcError as error:
            confirmation.problem = why_failed(error, timeout_s) if worker.session else why_out(worker)
            return
        for tier, blocks in counts.blocks.items():
            confirmation.blocks[tier] += blocks


HOW_TO_NAME = (
    "A prompt must match from its first token, under the same model and cache_salt. Text alone does not match a chat's "
    "system prompt: give the request's body (--request-file)."
)


def receipt(
    summary: str,
    workers: Sequence[pb.Confirmation] = (),
    routers: Sequence[pb.Confirmation] = (),
    change: pb.TenantsChange | None = None,
) -> pb.Receipt:
    undone = []
    if change and not change.written:
        undone.append("The router cannot write the tenants file, so the new one is not in force until you install it.")
    for kind, confirmations in (("workers", workers), ("routers", routers)):
        if failed := [item.name for item in confirmations if item.problem]:
            undone.append(f"These {kind} did not confirm: {listed(failed)}.")
    return pb.Receipt(
        summary=" ".join([summary, *undone]), confirmed=not undone, workers=workers, routers=routers, tenants=change
    )


def found_nothing(workers: Sequence[pb.Confirmation]) -> bool:
    return not any(item.problem or any(item.blocks.values()) for item in workers)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
