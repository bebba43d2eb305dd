"""The client of a router's admin service."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc
from grpc import StatusCode

from kvtier.core import keepalive
from kvtier.core.errors import SetupError
from kvtier.core.units import MIB
from kvtier.runtime.addresses import DEFAULT_ROUTER, split_address
from kvtier.runtime.datadir import read_secret
from kvtier.v1.admin_pb2_grpc import AdminStub
from kvtier_tools.cli.admin.exits import AdminError, Exit

_DATA_DIR = Path("~/.local/share/kvtier")
_LOOPBACKS = ("127.", "localhost:", "[::1]:")
_EXITS = {
    StatusCode.NOT_FOUND: Exit.NOT_FOUND,
    StatusCode.UNAUTHENTICATED: Exit.DENIED,
    StatusCode.PERMISSION_DENIED: Exit.DENIED,
}


@dataclass
class AdminClient:
    """A router's address, token and TLS options, and calls to it. A failed call raises `AdminError`."""

    router: str = DEFAULT_ROUTER
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None
    data_dir: Path | None = None
    tls: bool = False
    tls_ca: Path | None = None
    timeout_s: float | None = None
    as_json: bool = False

    def __enter__(self) -> None:
        """Make the channel and read the token now, before threads share them."""
        _ = self._channel, self._metadata

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def call(self, method: str, request: Any, default_timeout_s: float = 30.0) -> Any:
        timeout_s = self.timeout_s or default_timeout_s
        try:
            return getattr(AdminStub(self._channel), method)(request, metadata=self._metadata, timeout=timeout_s)
        except grpc.RpcError as error:
            raise self._failure(error.code(), error.details() or "", timeout_s) from None

    @cached_property
    def _channel(self) -> grpc.Channel:
        try:
            split_address(self.router)
        except ValueError as error:
            raise AdminError(Exit.USAGE, f"--router: {error}") from None
        options = [("grpc.max_receive_message_length", 256 * MIB), ("grpc.max_reconnect_backoff_ms", 1000)]
        options += keepalive.CLIENT_OPTIONS
        if self.router.startswith(_LOOPBACKS):
            options.append(("grpc.enable_http_proxy", 0))
        if not (self.tls or self.tls_ca):
            return grpc.insecure_channel(self.router, options)
        from kvtier.runtime.tls import read_authority

        authority = read_authority("--tls-ca", self.tls_ca) if self.tls_ca else None
        return grpc.secure_channel(self.router, grpc.ssl_channel_credentials(authority), options)

    @cached_property
    def _metadata(self) -> list[tuple[str, str]]:
        try:
            given = read_secret(self.token_file) if self.token_file else (self.token or "").strip()
            token = given or self._local_token()
        except SetupError as error:
            raise AdminError(Exit.DENIED, str(error)) from None
        if not (token.isascii() and token.isprintable()):
            raise AdminError(Exit.DENIED, "the admin token must be printable ASCII")
        return [("authorization", f"Bearer {token}")]

    def _local_token(self) -> str:
        """The token in a data folder. That of the default folder is sent only to a loopback address."""
        if not (self.data_dir or self.router.startswith(_LOOPBACKS)):
            raise SetupError(f"{self.router} needs an admin token; give --token-file, or set KVTIER_ADMIN_TOKEN")
        path = (self.data_dir or _DATA_DIR).expanduser() / "secrets" / "admin-token"
        try:
            return read_secret(path)
        except SetupError as error:
            raise SetupError(f"{error}; give the router's --data-dir, or --token-file") from None

    def _failure(self, code: StatusCode, details: str, timeout_s: float) -> AdminError:
        if code == StatusCode.DEADLINE_EXCEEDED:
            message = f"{self.router} gave no answer within {timeout_s:g} s (--timeout-s); a change may still be made"
            return AdminError(Exit.UNREACHABLE, message)
        if code == StatusCode.UNAVAILABLE and re.search("CERTIFICATE_VERIFY_FAILED|verification check failed", details):
            message = f"the certificate of {self.router} is not trusted, or does not name that host; check --tls-ca"
            return AdminError(Exit.UNREACHABLE, message)
        if code == StatusCode.UNAVAILABLE and "failed to connect" in details:
            hint = "" if "refused" in details else ", and that both sides or neither use TLS"
            return AdminError(Exit.UNREACHABLE, f"no router answers at {self.router}; check --router{hint}")
        if code == StatusCode.UNIMPLEMENTED:
            return AdminError(Exit.UNREACHABLE, f"{self.router} has no admin service; give a router's gRPC port")
        return AdminError(_EXITS.get(code, Exit.FAILED), f"{code.name}: {details}")
