"""Typed messages between a worker's processes, over a socket pair."""

import asyncio
import contextlib
import selectors
import socket
import threading
from typing import Any

import msgspec

from kvtier.runtime.framing import PREFIX_BYTES, body_bytes, frame

_READ_BYTES = 1 << 18
_FD_SETSIZE = 1024


class _Decoder:
    def __init__(self, incoming: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[incoming])
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        if not data:
            raise EOFError
        self._buffer += data
        messages = []
        while len(self._buffer) >= PREFIX_BYTES:
            end = PREFIX_BYTES + body_bytes(self._buffer)
            if len(self._buffer) < end:
                break
            messages += self._decoder.decode(self._buffer[PREFIX_BYTES:end])
            del self._buffer[:end]
        return messages


class Link:
    """A child's blocking end. Any thread may send; one receives. Both raise EOFError once the parent is gone."""

    def __init__(self, fd: int, incoming: Any) -> None:
        self._socket = socket.socket(fileno=fd)
        self._incoming = _Decoder(incoming)
        self._sending = threading.Lock()
        # Only select() can wait for less than a millisecond, but it takes no high descriptor.
        self._selector = selectors.SelectSelector() if fd < _FD_SETSIZE else selectors.PollSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def send(self, *messages: object) -> None:
        if messages:
            try:
                with self._sending:
                    self._socket.sendall(frame(messages))
            except ConnectionError:
                raise EOFError from None

    def receive(self, timeout_s: float | None = None) -> list[Any]:
        """Every message that has arrived. Waits for the first up to `timeout_s`, or for ever."""
        messages: list[Any] = []
        while self._selector.select(0 if messages else timeout_s):
            try:
                messages += self._incoming.feed(self._socket.recv(_READ_BYTES))
            except ConnectionError:
                raise EOFError from None
        return messages

    def close(self) -> None:
        self._selector.close()
        self._socket.close()


class AsyncLink:
    """The service's end. What is sent in one turn of the event loop travels as one frame."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._incoming = _Decoder(incoming)
        self._outbox: list[object] = []

    def send(self, message: object) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self.flush)
        self._outbox.append(message)

    def flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._writer.is_closing():
            self._writer.write(frame(messages))

    async def receive(self) -> list[Any]:
        """The next messages; none once the child is gone."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                if messages := self._incoming.feed(await self._reader.read(_READ_BYTES)):
                    return messages
        return []

    def close(self) -> None:
        self._writer.close()
