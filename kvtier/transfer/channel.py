"""One connection, for one thread at a time. Every call has a deadline, which a trickle of bytes does not put off."""

import contextlib
import socket
import ssl
import struct
import time
from typing import Any

import msgspec

from kvtier.runtime import framing

SMALL_FRAME_BYTES = 1024

_TIMEVAL = struct.Struct("ll")
_LEAST_WAIT_S = 0.001  # a timeout of 0 would mean none


class PeerError(Exception):
    """The other side has refused us, or broken the protocol."""


# After one of these, a connection is of no more use.
FAILURES = (OSError, PeerError)


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); check that both workers have the same token and --worker-tls flags"
    return (isinstance(error, OSError) and error.strerror) or str(error)


class Channel:
    """Without TLS the kernel keeps the deadline, so that a whole block is one system call, free of the GIL."""

    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._socket = connection
        connection.setblocking(True)

    def open(self, tls: ssl.SSLContext | None, *, server_side: bool) -> bytes:
        """Returns the other side's certificate, if there is TLS."""
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not tls:
            return b""
        self._socket = secure = tls.wrap_socket(self._socket, server_side, do_handshake_on_connect=False)
        secure.settimeout(self.timeout_s)
        secure.do_handshake()
        return secure.getpeercert(binary_form=True) or b""

    def addresses(self) -> tuple[tuple[str, int], tuple[str, int]]:
        """The IP address and port of our end, and of theirs."""
        return self._socket.getsockname()[:2], self._socket.getpeername()[:2]

    def send(self, frame: object, data: memoryview | None = None) -> None:
        parts = [memoryview(framing.frame(frame)), *([data] if data else [])]
        deadline = time.monotonic() + self.timeout_s
        while parts:
            secure = self._wait_until(deadline, socket.SO_SNDTIMEO)
            with contextlib.suppress(BlockingIOError):
                count = self._socket.send(parts[0]) if secure else self._socket.sendmsg(parts)
                while parts and count >= len(parts[0]):
                    count -= len(parts.pop(0))
                if count:
                    parts[0] = parts[0][count:]

    def receive(self, kind: Any, max_bytes: int = SMALL_FRAME_BYTES, timeout_s: float | None = None) -> Any:
        """The next frame, which must be of this kind, or of one in this union."""
        deadline = time.monotonic() + (timeout_s or self.timeout_s)
        self._fill(prefix := memoryview(bytearray(framing.PREFIX_BYTES)), deadline)
        if (size := framing.body_bytes(prefix)) > max_bytes:
            raise PeerError("it speaks another protocol; check the port, and the --worker-tls flags of both workers")
        self._fill(body := memoryview(bytearray(size)), deadline)
        try:
            return msgspec.msgpack.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise PeerError("it sent a malformed frame") from None

    def receive_into(self, data: memoryview) -> None:
        self._fill(data, time.monotonic() + self.timeout_s)

    def interrupt(self) -> None:
        """Any thread may call this. It goes beneath TLS, whose state belongs to the channel's own thread."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _fill(self, data: memoryview, deadline: float) -> None:
        while data:
            secure = self._wait_until(deadline, socket.SO_RCVTIMEO)
            with contextlib.suppress(BlockingIOError):
                if not (count := self._socket.recv_into(data, len(data), 0 if secure else socket.MSG_WAITALL)):
                    raise ConnectionError("it closed the connection")
                data = data[count:]

    def _wait_until(self, deadline: float, option: int) -> bool:
        """Bound the next call on the socket, and say whether that has TLS."""
        if (left_s := deadline - time.monotonic()) < _LEAST_WAIT_S:
            raise TimeoutError
        if secure := isinstance(self._socket, ssl.SSLSocket):
            self._socket.settimeout(left_s)
        else:
            self._socket.setsockopt(socket.SOL_SOCKET, option, _TIMEVAL.pack(*divmod(int(left_s * 1e6), 10**6)))
        return secure
