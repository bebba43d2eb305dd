"""Each side proves that it holds the worker token, without sending it, and that its blocks are the other's kind.

A proof is an HMAC over both sides' nonces, so it cannot be replayed. With TLS it covers both certificates too, so the
holder of another certificate from the same authority cannot relay it.
"""

import hmac
import secrets
from typing import NoReturn, TypeVar

from kvtier.core.keys import digest_fields
from kvtier.runtime.tls import Identity
from kvtier.transfer import frames as f
from kvtier.transfer.channel import Channel, PeerError

_WRONG_TOKEN = "the worker tokens differ; give both workers the same --worker-token-file"

_Answer = TypeVar("_Answer", f.Challenge, f.Welcome)


class Handshake:
    def __init__(self, token: str, namespace: bytes, block_bytes: int, identity: Identity | None = None) -> None:
        self.block_bytes = block_bytes
        self._token = token.encode()
        self._namespace = namespace
        self._identity = identity

    def greet(self, channel: Channel) -> None:
        ours, theirs = self._open(channel, server_side=False)
        channel.send(hello := f.Hello(f.VERSION, secrets.token_bytes(f.NONCE_BYTES)))
        try:
            challenge = _unless_refused(channel, f.Challenge)
        except ConnectionError:
            raise PeerError("it hung up at once; it is full, or the workers' --worker-tls flags differ") from None
        session = self._session(hello.nonce + challenge.nonce, ours, theirs)
        channel.send(f.Proof(self._mac(b"client", session), self._namespace, self.block_bytes))
        if not hmac.compare_digest(_unless_refused(channel, f.Welcome).mac, self._mac(b"server", session)):
            raise PeerError(_WRONG_TOKEN)

    def admit(self, channel: Channel) -> None:
        ours, theirs = self._open(channel, server_side=True)
        hello = channel.receive(f.Hello)
        if hello.version != f.VERSION:
            _refuse(channel, f"the workers speak versions {hello.version} and {f.VERSION} of the peer protocol")
        channel.send(challenge := f.Challenge(secrets.token_bytes(f.NONCE_BYTES)))
        session = self._session(hello.nonce + challenge.nonce, theirs, ours)
        proof = channel.receive(f.Proof)
        if not hmac.compare_digest(proof.mac, self._mac(b"client", session)):
            _refuse(channel, _WRONG_TOKEN)
        if (proof.namespace, proof.block_bytes) != (self._namespace, self.block_bytes):
            _refuse(channel, "the workers differ in weights, dtype or block size")
        channel.send(f.Welcome(self._mac(b"server", session)))

    def _open(self, channel: Channel, *, server_side: bool) -> tuple[bytes, bytes]:
        """Returns our certificate and theirs, if there is TLS."""
        if not self._identity:
            return b"", channel.open(None, server_side=server_side)
        ours = self._identity.current()
        return ours.leaf, channel.open(ours.listening if server_side else ours.calling, server_side=server_side)

    @staticmethod
    def _session(nonces: bytes, client: bytes, server: bytes) -> bytes:
        return digest_fields(peer_nonces=nonces, client_certificate=client, server_certificate=server)

    def _mac(self, role: bytes, session: bytes) -> bytes:
        return hmac.digest(self._token, role + session, "sha256")


def _unless_refused(channel: Channel, kind: type[_Answer]) -> _Answer:
    answer: _Answer | f.End = channel.receive(kind | f.End)
    if isinstance(answer, f.End):
        raise PeerError(answer.problem or "it refuses")
    return answer


def _refuse(channel: Channel, problem: str) -> NoReturn:
    channel.send(f.End(problem))
    raise PeerError(problem)
