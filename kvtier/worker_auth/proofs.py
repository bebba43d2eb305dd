"""Under an operator's certificates TLS says nothing of the token, so each call begins with proofs of it.

    caller                                                 worker
      metadata: a nonce, and an opening HMAC ────────────▶   without it, the worker reads no message
      ◀──────────────────── metadata: a nonce, and an HMAC
      a first message: an HMAC over both nonces ─────────▶   so the opening is of no use to a replay
      the call's own messages ───────────────────────────▶

A call never leaves its connection, so a reconnection cannot bypass this. The HMACs cover the caller's certificate, so
the holder of another cannot relay them. Requests share one long call, and so pay no round trip.
"""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest

from kvtier.core.keys import digest_fields
from kvtier.runtime.grpc_server import Context
from kvtier.runtime.tls import first_certificate

PROOF_S = 8.0  # less than a router bears silence, so that its log names this cause
WRONG_TOKEN = "the worker tokens differ; give both sides the same --worker-token-file"
_NO_PROOF = (
    f"it gave no proof of the worker token in {PROOF_S:.0f} s; it hangs, or runs an older release and must be upgraded"
)
_HEADER = "kvtier-proof-bin"
_NONCE_BYTES = 16
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"


def _mac(token: str, role: str, certificate: bytes, nonces: bytes) -> bytes:
    message = digest_fields(role=role.encode(), certificate=certificate, nonces=nonces)
    return hmac.digest(token.encode(), message, "sha256")


def _nonce_and_mac(metadata: Any) -> tuple[bytes, bytes]:
    value = dict(tuple(metadata or ())).get(_HEADER, b"")
    return value[:_NONCE_BYTES], value[_NONCE_BYTES:]


def rpc_error(code: StatusCode, details: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class ProvedCall:
    """The caller's side, for a call of any kind. It sends no message until the worker has proved itself."""

    def __init__(
        self,
        start: Callable[..., Any],
        token: str,
        certificate: bytes,
        request: Message | None = None,
        **options: Any,
    ) -> None:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        self._rpc = start(metadata=[(_HEADER, nonce + _mac(token, "opening", certificate, nonce))], **options)
        self._opening = asyncio.create_task(self._open(token, certificate, nonce, request))
        self._error: grpc.aio.AioRpcError | None = None

    async def write(self, message: Message) -> None:
        await self._opened()
        await self._rpc.write(message.SerializeToString())

    async def read(self) -> Any:
        await self._opened()
        return await self._rpc.read()

    async def __aiter__(self) -> AsyncIterator[Any]:
        await self._opened()
        async for message in self._rpc:
            yield message

    async def response(self) -> Any:
        try:
            return [message async for message in self][0]  # noqa: RUF015 (the status comes last)
        except IndexError:
            raise rpc_error(StatusCode.UNAVAILABLE, "the worker ended the call") from None
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._rpc.cancel()
        self._opening.cancel()

    async def _opened(self) -> None:
        if not self._opening.done():
            await asyncio.wait([self._opening])
        self._opening.result()
        if self._error:
            raise self._error

    async def _open(self, token: str, certificate: bytes, nonce: bytes, request: Message | None) -> None:
        try:
            async with asyncio.timeout(PROOF_S):
                theirs, mac = _nonce_and_mac(await self._rpc.initial_metadata())
                if not mac:
                    await self._rpc.read()  # which raises the status of a call that has failed
            if not hmac.compare_digest(mac, _mac(token, "worker", certificate, nonce + theirs)):
                raise rpc_error(StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
            await self._rpc.write(_mac(token, "caller", certificate, nonce + theirs))
            if request is not None:
                await self._rpc.write(request.SerializeToString())
        except asyncio.InvalidStateError:  # the call has ended, and a read says why
            pass
        except (TimeoutError, grpc.aio.AioRpcError) as error:
            self._error = rpc_error(StatusCode.UNAUTHENTICATED, _NO_PROOF) if isinstance(error, TimeoutError) else error
            self._rpc.cancel()


class ProofInterceptor(grpc.aio.ServerInterceptor):
    """The worker's side, for every method but the health check. Handlers of streams must write, and not yield."""

    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        if handler is None:
            return None
        if details.method == _HEALTH_CHECK:
            return _without_reading(handler)
        admitted = False

        def deserialize(data: bytes) -> Any:
            return handler.request_deserializer(data) if admitted else data

        async def serve(requests: Any, context: Context) -> None:
            nonlocal admitted
            await self._admit(context)
            admitted = True
            request = requests if handler.request_streaming else await context.read()
            response = await (handler.unary_unary or handler.unary_stream or handler.stream_stream)(request, context)
            if not handler.response_streaming:
                await context.write(response)

        return grpc.stream_stream_rpc_method_handler(serve, deserialize, handler.response_serializer)

    async def _admit(self, context: Context) -> None:
        certificate = first_certificate(next(iter(context.auth_context()["x509_pem_cert"])))
        theirs, mac = _nonce_and_mac(context.invocation_metadata())
        if not mac:
            details = "the call has no proof of the worker token; a router of an older release must be upgraded"
            await context.abort(StatusCode.UNAUTHENTICATED, details)
        if not hmac.compare_digest(mac, _mac(self._token, "opening", certificate, theirs)):
            await context.abort(StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        await context.send_initial_metadata(
            [(_HEADER, nonce + _mac(self._token, "worker", certificate, theirs + nonce))]
        )
        try:
            async with asyncio.timeout(PROOF_S):
                proof = await context.read()
        except TimeoutError:
            await context.abort(StatusCode.UNAVAILABLE, "the caller's proof of the worker token came too late")
        expected = _mac(self._token, "caller", certificate, theirs + nonce)
        if not (isinstance(proof, bytes) and hmac.compare_digest(proof, expected)):
            await context.abort(StatusCode.UNAUTHENTICATED, WRONG_TOKEN)


def _without_reading(health_check: Any) -> Any:
    """A worker has one status, so the request is not needed, and a caller without the token cannot make it large."""

    async def check(_: Any, context: Context) -> Any:
        return await health_check.unary_unary(HealthCheckRequest(), context)

    return grpc.stream_unary_rpc_method_handler(check, None, health_check.response_serializer)
