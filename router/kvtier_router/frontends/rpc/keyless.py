"""Bounds the calls that need no key: health checks and reflection. Each connection counts as one caller."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from kvtier.runtime.grpc_server import Context
from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.frontends.rpc.intake import read_message
from kvtier_router.frontends.rpc.slots import Slots

_MAX_MESSAGE_BYTES = 4096
_MAX_CALLS = 2048
_MAX_READS = 4
_PATIENCE_S = 0.05
_READ_S = 30.0


class KeylessCalls(grpc.aio.ServerInterceptor):
    """For the methods of gRPC's own services."""

    def __init__(self) -> None:
        self._calls = Slots(_MAX_CALLS, 0, max_waiting=1)
        self._reads = Slots(_MAX_READS, _PATIENCE_S, max_waiting=64)

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if not (handler and details.method.startswith("/grpc.")):
            return handler

        async def bounded(_: object, context: Context) -> None:
            try:
                async with self._calls.held(context.peer(), None):
                    await self._answer(handler, context)
            except TimeoutError:
                await context.abort(StatusCode.RESOURCE_EXHAUSTED, "this call without a key kept others waiting")
            except Refusal as refusal:
                await context.abort(refusal.code, refusal.message)

        return grpc.stream_stream_rpc_method_handler(bounded, response_serializer=handler.response_serializer)

    async def _answer(self, handler: Any, context: Context) -> None:
        request = await self._read(handler, context)
        if handler.unary_unary:
            await context.write(await handler.unary_unary(request, context))
            return
        answer = (handler.unary_stream or handler.stream_stream)(
            self._requests(request, handler, context) if handler.request_streaming else request, context
        )
        if inspect.isawaitable(answer):
            await answer
        else:
            async for response in answer:
                await context.write(response)

    async def _requests(self, first: Any, handler: Any, context: Context) -> AsyncIterator[Any]:
        yield first
        with contextlib.suppress(Refusal):  # the stream's end
            while True:
                yield await self._read(handler, context)

    async def _read(self, handler: Any, context: Context) -> Any:
        async with self._reads.held(context.peer(), _READ_S):
            raw = await read_message(context)
        if len(raw) <= _MAX_MESSAGE_BYTES:
            with contextlib.suppress(DecodeError):
                return handler.request_deserializer(raw)
        del raw
        raise invalid(f"a request without a key must be a valid message of at most {_MAX_MESSAGE_BYTES} bytes")
