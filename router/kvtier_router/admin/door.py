"""Checks an admin call's token before its request is read."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from kvtier.runtime.grpc_server import Context, bearer
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import admin_pb2
from kvtier.v1.admin_pb2_grpc import AdminServicer
from kvtier_router.admin.tokens import AdminTokens
from kvtier_router.frontends.failures import release_frames
from kvtier_router.frontends.rpc.intake import Intake
from kvtier_router.frontends.rpc.wire import parse_message
from kvtier_router.tenancy.limits import RequestLimits

_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
_MAX_DENIALS = 32  # on their way to the audit log, which keeps only a few a second anyway


class AdminDoor:
    """Stands before the admin service, which checks the token again and decides what it may do."""

    def __init__(self, admin: AdminServicer, tokens: AdminTokens, intake: Intake, limits: RequestLimits) -> None:
        self._admin = admin
        self._tokens = tokens
        self._intake = intake
        self._limits = limits
        self._denials = 0

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method.name: grpc.stream_unary_rpc_method_handler(
                self._guarded(getattr(self._admin, method.name), GetMessageClass(method.input_type)),
                response_serializer=GetMessageClass(method.output_type).SerializeToString,
            )
            for method in _SERVICE.methods
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)])

    def _guarded(
        self, method: Callable[[Message, Any], Awaitable[Message]], kind: type[Message]
    ) -> Callable[[object, Context], Awaitable[Message]]:
        async def call(_: object, context: Context) -> Message:
            try:
                caller = f"({self._tokens.role(bearer(context))})"
            except Refusal as refusal:
                await self._audit_denial(method, kind(), context.peer())
                await context.abort(refusal.code, refusal.message)
            try:
                with self._intake.serving(context, caller), self._limits.memory(caller) as memory:
                    request = await self._intake.read(context, caller, memory, lambda raw: parse_message(kind, raw))
                    return await method(request, context)
            except Refusal as error:
                release_frames(error)
                return await context.abort(error.code, error.message)

        return call

    async def _audit_denial(
        self, method: Callable[[Message, Any], Awaitable[Message]], empty: Message, peer: str
    ) -> None:
        """The service records the changes that it denies, so it is asked for an empty one without a token."""
        if self._denials < _MAX_DENIALS:
            self._denials += 1
            try:
                with contextlib.suppress(Refusal):
                    await method(empty, RelayedContext("", peer))
            finally:
                self._denials -= 1


class RelayedContext:
    """As much of gRPC's context as the admin service uses."""

    def __init__(self, token: str, peer: str) -> None:
        self._token = token
        self._peer = peer

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return [("authorization", f"Bearer {self._token}")]

    def peer(self) -> str:
        return self._peer

    async def abort(self, code: StatusCode, message: str) -> NoReturn:
        raise Refusal(code, message)
