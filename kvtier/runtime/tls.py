"""Certificates from users' files, which are read again when they change.

They are checked here, because gRPC would only say that it cannot bind or connect.
"""

import base64
import functools
import logging
import ssl
import threading
import time
from pathlib import Path
from typing import Any, Protocol

import grpc

from kvtier.core.errors import SetupError

log = logging.getLogger(__name__)

CHECK_EVERY_S = 1.0  # at most, and only when a connection or a metric needs the files


class ServerIdentity(Protocol):
    def server_credentials(self) -> grpc.ServerCredentials: ...


class Certificates:
    """One good reading of an identity's files."""

    def __init__(self, prefix: str, paths: dict[str, Path]) -> None:
        self.pems = _read_all(prefix, paths)
        self.listening = _context(prefix, paths, ssl.PROTOCOL_TLS_SERVER)
        self.calling = _context(prefix, paths, ssl.PROTOCOL_TLS_CLIENT)
        if self.pems != _read_all(prefix, paths):  # `ssl` takes only paths, so it has read them for itself
            raise SetupError(f"the files of {prefix}-cert {paths['cert']} changed while they were read")
        self.leaf = first_certificate(self.pems["cert"])
        self._flag = prefix.removeprefix("--")

    @functools.cached_property
    def expires_at(self) -> dict[str, float]:
        """By flag. A chain ends with its first link to end, and a bundle with the authority that signed the chain."""
        from cryptography import x509  # clients import this module too

        try:
            chain = x509.load_pem_x509_certificates(self.pems["cert"])
            bundle = x509.load_pem_x509_certificates(self.pems["ca"]) if "ca" in self.pems else []
            signers = [ca for ca in bundle if any(link.issuer == ca.subject for link in chain)] or bundle
        except (ValueError, x509.InvalidVersion):  # OpenSSL takes a few that this parser does not
            return {}
        ends = {f"{self._flag}-cert": min(link.not_valid_after_utc for link in chain)}
        if signers:
            ends[f"{self._flag}-ca"] = max(ca.not_valid_after_utc for ca in signers)
        return {flag: end.timestamp() for flag, end in ends.items()}

    def server_configuration(self) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(self.pems["key"], self.pems["cert"])], self.pems.get("ca"))

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.pems.get("ca"), self.pems["key"], self.pems["cert"])


class Identity:
    """A certificate and its key. With a `ca`, the other side must show a certificate from it.

    A new connection gets what the files hold now, or else the last that was good. Any thread may use it.
    """

    def __init__(self, cert: Path, key: Path, ca: Path | None = None, prefix: str = "--tls") -> None:
        self._prefix = prefix
        self._paths = {"cert": cert, "key": key} | ({"ca": ca} if ca else {})
        self._certificates = Certificates(prefix, self._paths)
        self._checked_at = time.monotonic()
        self._problem = ""
        self._lock = threading.Lock()

    def current(self) -> Certificates:
        """The same object until the files have other, good contents. Contents count, as times and links may not."""
        with self._lock:
            if time.monotonic() - self._checked_at >= CHECK_EVERY_S:
                self._checked_at = time.monotonic()
                self._reload()
            return self._certificates

    def context(self) -> ssl.SSLContext:
        """For an HTTP server."""

        def use_current(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self.current().listening

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.sni_callback = use_current  # it is called for a client that sends no name too
        return context

    def server_credentials(self) -> grpc.ServerCredentials:
        served = self.current()

        def if_renewed() -> Any:
            """None keeps the configuration. gRPC asks at each handshake."""
            nonlocal served
            before, served = served, self.current()
            return None if served is before else served.server_configuration()

        return grpc.dynamic_ssl_server_credentials(served.server_configuration(), if_renewed, "ca" in self._paths)

    def _reload(self) -> None:
        try:
            if _read_all(self._prefix, self._paths) != self._certificates.pems:
                self._certificates = Certificates(self._prefix, self._paths)
                log.info("the %s files have changed; new connections use them", self._prefix)
            self._problem = ""
        except SetupError as error:
            if str(error) != self._problem:
                log.warning("%s; the last good certificates stay in use", error)
            self._problem = str(error)


def load_identity(prefix: str, **files: Path | None) -> Identity | None:
    """From the flags `prefix`-cert, -key and, if it is among `files`, -ca: all of them, or none for no TLS."""
    given = {name: path for name, path in files.items() if path}
    if not given:
        return None
    if missing := [name for name in files if name not in given]:
        raise SetupError(f"{prefix}-{next(iter(given))} also needs {prefix}-{missing[0]}")
    return Identity(given["cert"], given["key"], given.get("ca"), prefix)


def first_certificate(pem: bytes) -> bytes:
    """In DER, as the other side sees it."""
    return base64.b64decode(pem.partition(b"CERTIFICATE-----")[2].partition(b"-----")[0])


def _context(prefix: str, paths: dict[str, Path], protocol: int) -> ssl.SSLContext:
    """With a `ca` it is for peers, which reach each other by address: the authority is checked, and no name."""
    context = ssl.SSLContext(protocol)
    if ca := paths.get("ca"):
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        _trust(context, f"{prefix}-ca", ca)
    try:
        context.load_cert_chain(paths["cert"], paths["key"], password="")
    except OSError:
        raise SetupError(
            f"{prefix}-cert {paths['cert']} and {prefix}-key {paths['key']} must be a PEM certificate "
            "and its own key, without a password"
        ) from None
    return context


def read_authority(name: str, path: Path) -> bytes:
    pem = _read(name, path)
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), name, path)
    return pem


def _trust(context: ssl.SSLContext, name: str, path: Path) -> None:
    try:
        context.load_verify_locations(path)
    except OSError:
        raise SetupError(f"{name} {path} holds no PEM certificate, or a broken one") from None


def _read_all(prefix: str, paths: dict[str, Path]) -> dict[str, bytes]:
    return {name: _read(f"{prefix}-{name}", path) for name, path in paths.items()}


def _read(name: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {name} {path}: {error.strerror}") from None
