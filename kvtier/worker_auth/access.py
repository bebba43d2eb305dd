"""Channels to workers, for routers and tools."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import grpc
from google.protobuf.message import Message

from kvtier.core import keepalive
from kvtier.core.units import MIB
from kvtier.runtime.tls import Identity
from kvtier.worker_auth import token_certificate
from kvtier.worker_auth.proofs import ProvedCall

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", 256 * MIB),
    *keepalive.CLIENT_OPTIONS,
]
_NAME_OPTION = "grpc.ssl_target_name_override"
_LAST_CALLS_S = 60.0  # on a connection that a stopping worker has told to leave
_NO_TLS = re.compile("wrong.version.number", re.IGNORECASE)
_UNTRUSTED = re.compile("certificate|verification", re.IGNORECASE)
_CLOSED = re.compile("handshake|ssl|tls|socket closed", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class WorkerAccess:
    """The worker token, and the operator's certificate with the name to expect in workers', if there is one."""

    token: str = field(repr=False)
    identity: Identity | None = None
    tls_name: str | None = None

    def channel(self, address: str, api: Any = grpc.aio) -> Any:
        """For a `WorkerStub`, whose calls need no metadata. Without an identity, `api` may be the blocking `grpc`."""
        if self.identity:
            name = [(_NAME_OPTION, self.tls_name)] if self.tls_name else []
            return _ProvingChannel(address, [*_CHANNEL_OPTIONS, *name], self.token, self.identity)
        credentials = token_certificate.token_certificate(self.token).channel_credentials()
        return api.secure_channel(address, credentials, [*_CHANNEL_OPTIONS, (_NAME_OPTION, token_certificate.NAME)])

    def handshake_problem(self, details: str) -> str | None:
        """What to do about a call that was UNAVAILABLE, if its connection got as far as TLS."""
        flags = "check that the --worker-tls flags of both sides agree"
        if _NO_TLS.search(details):
            return "it speaks no TLS, so it is no worker, or it runs an older release and must be upgraded"
        if _UNTRUSTED.search(details) and not self.identity:
            return f"it cannot prove that it has the worker token; give both the same --worker-token-file, and {flags}"
        if _UNTRUSTED.search(details):
            return f"a certificate is not trusted, has expired or has another name; {flags}"
        if _CLOSED.search(details):
            return f"it closes the connection; upgrade it if it runs an older release, and {flags}"
        return None


class _ProvingChannel:
    """What a stub needs of a channel. Each call is a `ProvedCall`, and a new connection has the latest certificates."""

    def __init__(self, address: str, options: list[Any], token: str, identity: Identity) -> None:
        self._address = address
        self._options = options
        self._token = token
        self._identity = identity
        self._closed = False
        self._replaced: set[asyncio.Task[None]] = set()
        self._connect()

    def unary_unary(self, method: str, response_deserializer: Any, **_: Any) -> Callable[..., Any]:
        start = self.unary_stream(method, response_deserializer)
        return lambda request, **options: start(request, **options).response()

    def unary_stream(self, method: str, response_deserializer: Any, **_: Any) -> Callable[..., ProvedCall]:
        def start(request: Message | None = None, **options: Any) -> ProvedCall:
            stream: Any = self._current().stream_stream(method, None, response_deserializer)
            return ProvedCall(stream, self._token, self._certificates.leaf, request, **options)

        return start

    stream_stream = unary_stream

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._current().get_state(try_to_connect)

    async def close(self, grace: float | None = None) -> None:
        self._closed = True
        await self._channel.close(grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _connect(self) -> None:
        self._certificates = self._identity.current()
        self._channel = grpc.aio.secure_channel(self._address, self._certificates.channel_credentials(), self._options)

    def _current(self) -> grpc.aio.Channel:
        """gRPC fixes a channel's credentials, so a renewal needs a new one. A working connection is left alone."""
        renewed = not self._closed and self._identity.current() is not self._certificates
        if renewed and self._channel.get_state() != grpc.ChannelConnectivity.READY:
            closing = asyncio.create_task(self._channel.close(_LAST_CALLS_S))
            self._replaced.add(closing)
            closing.add_done_callback(self._replaced.discard)
            self._connect()
        return self._channel
