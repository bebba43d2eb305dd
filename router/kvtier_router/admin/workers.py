"""What the verbs share about workers: finding one by name, calling them, and the receipt of what they confirmed."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from kvtier.core.errors import one_line, quoted
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet

_MAX_LISTED = 20
PROMPT_MATCH_HINT = (
    "A prompt must match from its first token, under the same model and cache_salt. Text alone does not match a chat's "
    "system prompt: give the request's body (--request-file)."
)


def workers_named(fleet: Fleet, name: str) -> list[Connection]:
    """By name or by address."""
    return [worker for worker in fleet.connections if name in (worker.label, worker.address)]


def find_worker(fleet: Fleet, name: str) -> Connection:
    found = workers_named(fleet, name)
    found = [worker for worker in found if worker.session] or found  # a worker may have moved to another address
    if not found:
        raise unknown_worker(fleet, name)
    if len(found) > 1:
        addresses = join_names(worker.address for worker in found)
        raise invalid(f"{len(found)} workers have the name {quoted(name)}; give one of the addresses {addresses}")
    return found[0]


def unknown_worker(fleet: Fleet, name: str) -> Refusal:
    known = join_names(worker.label for worker in fleet.connections) or "none"
    return Refusal(StatusCode.NOT_FOUND, f"the worker {quoted(name)} is unknown; this router knows {known}")


def join_names(names: Iterable[str]) -> str:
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


async def wait_until(worker: Connection, condition: Callable[[], object], timeout_s: float) -> None:
    """For news that comes through the worker's Watch stream. A timeout is no error."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.changed.until(condition), timeout_s)


class ConfirmedCalls:
    """Calls of one method to workers, with each worker's block counts added up. A worker that fails gets no more."""

    def __init__(self, method: str, timeout_s: float) -> None:
        self._method = method
        self._timeout_s = timeout_s
        self._confirmations: dict[str, pb.Confirmation] = {}  # by address

    @property
    def confirmations(self) -> list[pb.Confirmation]:
        return sorted(self._confirmations.values(), key=lambda item: item.name)

    async def call(self, workers: Iterable[Connection], request: Message) -> None:
        await asyncio.gather(*(self._call(worker, request) for worker in workers))

    async def _call(self, worker: Connection, request: Message) -> None:
        confirmation = self._confirmations.setdefault(worker.address, pb.Confirmation(name=worker.label))
        if not (confirmation.problem or worker.session):
            confirmation.problem = why_out(worker)
        if confirmation.problem:
            return
        try:
            counts = await worker.call(self._method, request, self._timeout_s)
        except grpc.aio.AioRpcError as error:
            confirmation.problem = why_failed(error, self._timeout_s) if worker.session else why_out(worker)
            return
        for tier, blocks in counts.blocks.items():
            confirmation.blocks[tier] += blocks


def receipt(
    summary: str,
    workers: Sequence[pb.Confirmation] = (),
    routers: Sequence[pb.Confirmation] = (),
    change: pb.TenantsChange | None = None,
) -> pb.Receipt:
    """Whatever is left undone is added to the summary."""
    undone = []
    if change and not change.written:
        undone.append("The router cannot write the tenants file, so the new one is not in force until you install it.")
    for kind, confirmations in (("workers", workers), ("routers", routers)):
        if failed := [item.name for item in confirmations if item.problem]:
            undone.append(f"These {kind} did not confirm: {join_names(failed)}.")
    return pb.Receipt(
        summary=" ".join([summary, *undone]), confirmed=not undone, workers=workers, routers=routers, tenants=change
    )


def found_nothing(workers: Sequence[pb.Confirmation]) -> bool:
    return not any(item.problem or any(item.blocks.values()) for item in workers)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
