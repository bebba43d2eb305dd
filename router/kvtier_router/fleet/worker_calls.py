"""A router's requests to one worker. They share one `Multiplex` call, so a step's tokens arrive in one message.

    start ─▶ one writer ─▶ worker ─▶ one reader ─▶ each request's own queue ─▶ its task ─▶ its client

The reader never waits for a request, so a slow client holds up no other. A queue is bounded by its `max_tokens`.
A request with images has a `Generate` call of its own, so that no other waits behind its megabytes.
"""

import asyncio
import contextlib
import contextvars
import copy
import itertools
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from grpc import StatusCode

from kvtier.core.units import MIB
from kvtier.runtime.grpc_server import DRAINING, MAX_REQUEST_BYTES
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub

_MESSAGE_BYTES = MIB  # requests share a message up to this size
_MAX_START_BYTES = MAX_REQUEST_BYTES - MIB  # the rest is for the cancellations beside it
_CODES = {code.value[0]: code for code in StatusCode}

QueuedToken = int | pb.WorkerGenerateResponse  # a token with nothing but its id is queued as that id


@dataclass(frozen=True, slots=True)
class CallError:
    """Why no more tokens come."""

    code: StatusCode
    details: str = ""
    draining: bool = False


CANCELLED = CallError(StatusCode.CANCELLED, "the router ended the call")
ENDED_EARLY = CallError(StatusCode.UNAVAILABLE, "the worker ended the call")


class WorkerCall:
    """One request on one worker. Its tokens wait in `tokens` until its task takes them."""

    __slots__ = ("_cancel", "_new_future", "_waiter", "error", "tokens", "tokens_left")

    def __init__(self, max_tokens: int, cancel: Callable[[], object]) -> None:
        self.tokens: deque[QueuedToken] = deque()
        self.tokens_left = max_tokens
        self.error: CallError | None = None  # it applies after the queued tokens
        self._cancel = cancel
        self._new_future = asyncio.get_running_loop().create_future
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        """Done at the next token or error."""
        self._waiter = waiter = self._new_future()
        return waiter

    def put(self, token: QueuedToken) -> None:
        if not self.tokens_left:
            self.cancel(ENDED_EARLY)
            return
        self.tokens_left -= 1
        self.tokens.append(token)
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    def fail(self, error: CallError) -> None:
        self.error = self.error or error
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    def cancel(self, error: CallError = CANCELLED) -> None:
        self._cancel()
        self.fail(error)


class WorkerCalls:
    """The shared call is opened for the first request, and again for the first one after it broke."""

    def __init__(self, stub: WorkerStub) -> None:
        self._stub = stub
        self._shared: _SharedCall | None = None
        self._readers: set[asyncio.Task[None]] = set()

    def start(self, request: pb.WorkerGenerateRequest) -> WorkerCall:
        if request.images:
            rpc = self._stub.Generate(request)
            call = WorkerCall(request.max_tokens, rpc.cancel)
            self._run(_read_alone(rpc, call))
            return call
        if not self._shared or self._shared.ended:
            self._shared = _SharedCall(self._stub.Multiplex())
            self._run(self._shared.run())
        return self._shared.start(request)

    def close_when_idle(self) -> None:
        if self._shared:
            self._shared.close_when_idle()

    def _run(self, reader: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(reader, context=contextvars.Context())  # not that of the request that came first
        self._readers.add(task)
        task.add_done_callback(self._readers.discard)


class _SharedCall:
    def __init__(self, rpc: Any) -> None:
        self.ended = False
        self._rpc = rpc
        self._handles = itertools.count()
        self._calls: dict[int, WorkerCall] = {}
        self._unsent: dict[int, tuple[pb.WorkerGenerateRequest, int]] = {}  # with its size
        self._cancels: list[int] = []
        self._has_work = asyncio.Event()
        self._closing = False

    def start(self, request: pb.WorkerGenerateRequest) -> WorkerCall:
        handle = next(self._handles)
        call = WorkerCall(request.max_tokens, partial(self._cancel, handle))
        if (size_bytes := request.ByteSize()) > _MAX_START_BYTES:  # gRPC would end the call of all requests
            details = f"the tokens and the schema have {size_bytes} bytes; a worker takes {_MAX_START_BYTES}"
            call.fail(CallError(StatusCode.RESOURCE_EXHAUSTED, details))
        else:
            self._calls[handle], self._unsent[handle] = call, (request, size_bytes)
            self._has_work.set()
        return call

    def close_when_idle(self) -> None:
        self._closing = True
        if not self._calls:
            self._rpc.cancel()

    async def run(self) -> None:
        writer = asyncio.create_task(self._write())
        error = ENDED_EARLY
        try:
            error = await _read_all(self._rpc, self._distribute)
            if error.code in (StatusCode.INVALID_ARGUMENT, StatusCode.INTERNAL):  # the fault of no one request
                error = CallError(StatusCode.UNAVAILABLE, error.details)
        finally:
            self.ended = True
            writer.cancel()
            self._rpc.cancel()
            for call in self._calls.values():
                call.fail(error)
            self._calls.clear()
            self._unsent.clear()

    async def _write(self) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader learns why
            while await self._has_work.wait():
                self._has_work.clear()
                while self._unsent or self._cancels:
                    await self._rpc.write(self._take_message())

    def _take_message(self) -> pb.MultiplexRequest:
        message, room_bytes = pb.MultiplexRequest(cancels=self._cancels), _MESSAGE_BYTES
        self._cancels = []
        for handle, (request, size_bytes) in list(self._unsent.items()):
            room_bytes -= size_bytes
            if room_bytes < 0 and message.starts:
                break
            message.starts.add(handle=handle, request=request)
            del self._unsent[handle]
        return message

    def _distribute(self, message: pb.MultiplexResponse) -> None:
        calls, handles = self._calls, message.handles[:]
        tokens: list[Any] = message.token_ids[:]
        finished = []
        for detail in message.details:
            response = tokens[detail.index] = copy.deepcopy(detail.response)  # a part would keep the whole in memory
            if response.finish_reason:
                finished.append(handles[detail.index])
        for handle, token in zip(handles, tokens, strict=True):
            if call := calls.get(handle):
                call.put(token)
        for handle in finished:
            self._forget(handle)
        for failure in message.failures:
            if call := self._forget(failure.handle):
                call.fail(CallError(_CODES.get(failure.code, StatusCode.UNKNOWN), failure.details, failure.draining))

    def _cancel(self, handle: int) -> None:
        if self._forget(handle) and not self._unsent.pop(handle, None):
            self._cancels.append(handle)
            self._has_work.set()

    def _forget(self, handle: int) -> WorkerCall | None:
        call = self._calls.pop(handle, None)
        if self._closing:
            self.close_when_idle()
        return call


async def _read_alone(rpc: Any, call: WorkerCall) -> None:
    call.fail(await _read_all(rpc, call.put))


async def _read_all(rpc: Any, take: Callable[[Any], None]) -> CallError:
    try:
        async for message in rpc:
            take(message)
    except grpc.aio.AioRpcError as error:
        return CallError(error.code(), error.details() or "", DRAINING in tuple(error.trailing_metadata() or ()))
    except asyncio.CancelledError:  # gRPC raises it for a cancelled call too
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return CANCELLED
    return ENDED_EARLY
