"""Certificates from users' files. They are checked here, because gRPC would only say that it cannot bind or connect."""

import base64
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from kvtier.core.errors import SetupError


@dataclass(frozen=True, slots=True)
class Identity:
    """A certificate and its key. With a `ca`, the other side must show a certificate from it."""

    cert: Path
    key: Path
    ca: Path | None

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.load_cert_chain(self.cert, self.key, password="")
        return context

    def mutual_context(self, *, server_side: bool) -> ssl.SSLContext:
        """Between workers, which reach each other by address: the authority is checked, and no name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_cert_chain(self.cert, self.key, password="")
        context.load_verify_locations(self.ca)
        return context

    def certificate(self) -> bytes:
        """As the other side sees it: the first of the file, in DER."""
        return base64.b64decode(self.cert.read_bytes().partition(b"CERTIFICATE-----")[2].partition(b"-----")[0])

    def server_credentials(self) -> grpc.ServerCredentials:
        ca = self.ca.read_bytes() if self.ca else None
        return grpc.ssl_server_credentials([(self.key.read_bytes(), self.cert.read_bytes())], ca, bool(ca))

    def channel_credentials(self) -> grpc.ChannelCredentials:
        ca = self.ca.read_bytes() if self.ca else None
        return grpc.ssl_channel_credentials(ca, self.key.read_bytes(), self.cert.read_bytes())


def load_identity(prefix: str, **files: Path | None) -> Identity | None:
    """From the flags `prefix`-cert, -key and, if it is among `files`, -ca: all of them, or none for no TLS."""
    given = {name: path for name, path in files.items() if path}
    if not given:
        return None
    if missing := [name for name in files if name not in given]:
        raise SetupError(f"{prefix}-{next(iter(given))} also needs {prefix}-{missing[0]}")
    for name, path in given.items():
        _read(f"{prefix}-{name}", path)
    identity = Identity(given["cert"], given["key"], given.get("ca"))
    if identity.ca:
        read_authority(f"{prefix}-ca", identity.ca)
    try:
        identity.context()
    except ssl.SSLError:
        raise SetupError(
            f"{prefix}-cert {identity.cert} and {prefix}-key {identity.key} must be a PEM certificate "
            "and its own key, without a password"
        ) from None
    return identity


def read_authority(name: str, path: Path) -> bytes:
    pem = _read(name, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise SetupError(f"{name} {path} holds no PEM certificate") from None
    return pem


def _read(name: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {name} {path}: {error.strerror}") from None
