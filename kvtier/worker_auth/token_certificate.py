"""Mutual TLS from the worker token alone, for a fleet that has no certificates of its own.

Every holder of the token derives the same authority from it, and signs a certificate for itself. So each connection,
and each silent reconnection, proves both sides before it carries a byte of a call, and a relay sees only ciphertext.
"""

import contextlib
import datetime
import functools
import hashlib
import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

NAME = "worker.kvtier.invalid"
_AUTHORITY = x509.Name.from_rfc4514_string("CN=kvtier worker token")
# It lasts as long as the token, whatever the clocks say.
_VALID = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)


@dataclass(frozen=True, slots=True)
class TokenCertificate:
    ca: bytes
    cert: bytes
    key: bytes = field(repr=False)

    def server_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key, self.cert)], self.ca, require_client_auth=True)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.cert)

    def context(self, *, server_side: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.ca.decode())
        with _as_file(self.cert) as cert, _as_file(self.key) as key:
            context.load_cert_chain(cert, key)
        return context


@functools.cache
def token_certificate(token: str) -> TokenCertificate:
    # Anyone who connects sees a certificate and can test guesses against it, so a guess must be costly.
    # 31 bytes are below the curve's order.
    seed = hashlib.scrypt(token.encode(), salt=b"kvtier worker token authority", n=2**14, r=8, p=1, dklen=31)
    authority = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={NAME}")
    return TokenCertificate(
        ca=_issue(authority, _AUTHORITY, authority, x509.BasicConstraints(ca=True, path_length=0)),
        cert=_issue(authority, subject, key, x509.SubjectAlternativeName([x509.DNSName(NAME)])),
        key=key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _issue(
    authority: ec.EllipticCurvePrivateKey,
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> bytes:
    builder = x509.CertificateBuilder(_AUTHORITY, subject, key.public_key(), x509.random_serial_number(), *_VALID)
    return builder.add_extension(extension, critical=True).sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)


@contextlib.contextmanager
def _as_file(pem: bytes) -> Iterator[str]:
    """`ssl` loads a key only from a path. A pipe has one, and keeps the key off the disk."""
    reading, writing = os.pipe()
    try:
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(pem)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
