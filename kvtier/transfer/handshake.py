"""Each side proves that it holds the worker token, without sending it, and that its blocks are the other's kind.

A proof is an HMAC over both sides' nonces, so it cannot be replayed. With TLS it covers both certificates too, so the
holder of another certificate from the same authority cannot relay it.

Without TLS it covers the address that the client reached. If that is not the server's own, something passes the bytes
on: address translation, or a stranger at a worker's old address. Then both change to TLS with the token's certificates.
"""

import hmac
import ipaddress
import secrets
from typing import NoReturn, TypeVar

import msgspec

from kvtier.core.groups import Groups
from kvtier.core.keys import digest_fields
from kvtier.runtime.addresses import join_address
from kvtier.runtime.tls import Identity
from kvtier.transfer import frames as f
from kvtier.transfer.channel import Channel, PeerError
from kvtier.worker_auth.token_certificate import token_certificate

_WRONG_TOKEN = "the worker tokens differ; give both workers the same --worker-token-file"

_Answer = TypeVar("_Answer", f.Challenge, f.Welcome)


def block_format(namespace: bytes, block_bytes: int, groups: Groups, *, has_tls: bool) -> bytes:
    """For routers, so that they pair no workers that the handshake would refuse. They check the token themselves."""
    return digest_fields(namespace=namespace, terms=msgspec.msgpack.encode([f.VERSION, block_bytes, groups, has_tls]))[
        :16
    ]


class Handshake:
    def __init__(self, token: str, namespace: bytes, block_bytes: int, identity: Identity | None = None) -> None:
        self.block_bytes = block_bytes
        self._token = token
        self._namespace = namespace
        self._identity = identity

    def greet(self, channel: Channel) -> None:
        ours, theirs = self._open(channel, server_side=False)
        reached = join_address(*channel.addresses()[1])
        channel.send(hello := f.Hello(f.VERSION, secrets.token_bytes(f.NONCE_BYTES), reached))
        try:
            challenge = _unless_refused(channel, f.Challenge)
        except ConnectionError:
            raise PeerError("it hung up at once; it is full, or the workers' --worker-tls flags differ") from None
        if challenge.relayed and not self._identity:
            channel.open(token_certificate(self._token).context(server_side=False), server_side=False)
        session = self._session(hello, challenge, ours, theirs)
        channel.send(f.Proof(self._mac(b"client", session), self._namespace, self.block_bytes))
        if not hmac.compare_digest(_unless_refused(channel, f.Welcome).mac, self._mac(b"server", session)):
            raise PeerError(_WRONG_TOKEN)

    def admit(self, channel: Channel, own_host: str = "") -> None:
        ours, theirs = self._open(channel, server_side=True)
        hello = channel.receive(f.Hello)
        if hello.version != f.VERSION:
            _refuse(channel, f"the workers speak versions {hello.version} and {f.VERSION} of the peer protocol")
        ip, port = channel.addresses()[0]
        direct = hello.reached in (join_address(ip, port), join_address(_ip_in(own_host) or ip, port))
        channel.send(challenge := f.Challenge(secrets.token_bytes(f.NONCE_BYTES), not (direct or self._identity)))
        if challenge.relayed:
            channel.open(token_certificate(self._token).context(server_side=True), server_side=True)
        session = self._session(hello, challenge, theirs, ours)
        proof = channel.receive(f.Proof)
        if not hmac.compare_digest(proof.mac, self._mac(b"client", session)):
            _refuse(channel, _WRONG_TOKEN)
        if (proof.namespace, proof.block_bytes) != (self._namespace, self.block_bytes):
            _refuse(channel, "the workers differ in weights, dtype, block size or the layout of a block")
        channel.send(f.Welcome(self._mac(b"server", session)))

    def _open(self, channel: Channel, *, server_side: bool) -> tuple[bytes, bytes]:
        """Returns our certificate and theirs, if there is TLS."""
        if not self._identity:
            return b"", channel.open(None, server_side=server_side)
        ours = self._identity.current()
        return ours.leaf, channel.open(ours.listening if server_side else ours.calling, server_side=server_side)

    @staticmethod
    def _session(hello: f.Hello, challenge: f.Challenge, client: bytes, server: bytes) -> bytes:
        opening = msgspec.msgpack.encode([hello, challenge])
        return digest_fields(peer_opening=opening, client_certificate=client, server_certificate=server)

    def _mac(self, role: bytes, session: bytes) -> bytes:
        return hmac.digest(self._token.encode(), role + session, "sha256")


def _ip_in(host: str) -> str | None:
    """None for a name, which may have led the client to a stranger."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return None


def _unless_refused(channel: Channel, kind: type[_Answer]) -> _Answer:
    answer: _Answer | f.End = channel.receive(kind | f.End)
    if isinstance(answer, f.End):
        raise PeerError(answer.problem or "it refuses")
    return answer


def _refuse(channel: Channel, problem: str) -> NoReturn:
    channel.send(f.End(problem))
    raise PeerError(problem)
