"""Reads the message of a call that has passed its checks.

gRPC reads a unary call's message before the handler runs. So every method is served as if its client streamed, which
is the same on the wire. gRPC also tells a message's size only once it has all of it, so few are read at once.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

import grpc
from grpc import StatusCode

from kvtier.core.units import MIB
from kvtier.runtime.grpc_server import Context
from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.frontends.connections import Connection, Connections
from kvtier_router.frontends.parsing import Parsing
from kvtier_router.frontends.rpc.slots import Slots
from kvtier_router.tenancy.limits import RETRY_S, MemoryLease

_Parsed = TypeVar("_Parsed")

_READING_BYTES = 256 * MIB  # if every message that is being read has the largest size
_FEWEST_READS = 4
_PATIENCE_S = 0.5
_SOLE_PATIENCE_S = 10.0  # a third of the time for which the others wait by default
_INLINE_BYTES = 1 << 16


class Intake:
    """The tenants and the admin service share one."""

    def __init__(self, max_message_bytes: int, stall_s: float, connections: Connections | None = None) -> None:
        reads = max(_READING_BYTES // max_message_bytes, _FEWEST_READS)
        self._reads = Slots(reads, _PATIENCE_S, sole_patience_s=_SOLE_PATIENCE_S)
        self._stall_s = stall_s
        self._parsing = Parsing()
        self._connections = connections or Connections()

    def serving(self, context: Context, tenant: str) -> contextlib.AbstractContextManager[None]:
        if (peer := context.peer()) not in self._connections.open:
            self._connections.open[peer] = Connection()
        return self._connections.serving(peer, tenant)

    async def read(
        self, context: Context, caller: str, memory: MemoryLease, parse: Callable[[bytes], _Parsed]
    ) -> _Parsed:
        try:
            async with self._reads.held(caller, self._stall_s):
                raw = await read_message(context)
        except TimeoutError:
            message = "this caller's requests arrive too slowly, and others wait; send it again"
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, RETRY_S) from None
        memory.resize(len(raw))
        return await self._parsing.parse(memory, lambda: parse(raw), is_small=len(raw) <= _INLINE_BYTES)


async def read_message(context: Context) -> bytes:
    """gRPC itself ends a call whose message is too large."""
    try:
        raw = await context.read()
    except (grpc.aio.InternalError, asyncio.InvalidStateError):  # the client has left, and its call with it
        raise asyncio.CancelledError from None
    if not isinstance(raw, bytes):
        raise invalid("the call has no request, or one that is too large")
    return raw
