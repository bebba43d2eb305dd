"""Typed messages between a worker's processes: length-prefixed msgpack over a socket pair. Nothing is pickled."""

import asyncio
import contextlib
import selectors
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

import msgspec

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 18


class _Codec:
    def __init__(self, incoming: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[incoming])
        self._buffer = bytearray()

    @staticmethod
    def frame(messages: Sequence[object]) -> bytes:
        body = msgspec.msgpack.encode(messages)
        return _LENGTH.pack(len(body)) + body

    def feed(self, data: bytes) -> list[Any]:
        if not data:
            raise EOFError
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages += self._decoder.decode(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]
        return messages


class Link:
    """A child's blocking end. Any thread may send; one receives. Both raise EOFError once the parent is gone."""

    def __init__(self, fd: int, incoming: Any) -> None:
        self._socket = socket.socket(fileno=fd)
        self._codec = _Codec(incoming)
        self._sending = threading.Lock()
        self._selector = selectors.SelectSelector()  # unlike epoll, it can wait for less than a millisecond
        self._selector.register(self._socket, selectors.EVENT_READ)

    def send(self, *messages: object) -> None:
        if messages:
            try:
                with self._sending:
                    self._socket.sendall(_Codec.frame(messages))
            except ConnectionError:
                raise EOFError from None

    def receive(self, timeout_s: float | None = None) -> list[Any]:
        """Every message that has arrived. Waits for the first up to `timeout_s`, or for ever."""
        messages: list[Any] = []
        while self._selector.select(0 if messages else timeout_s):
            try:
                messages += self._codec.feed(self._socket.recv(_READ_BYTES))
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
        self._codec = _Codec(incoming)
        self._outbox: list[object] = []

    def send(self, message: object) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self.flush)
        self._outbox.append(message)

    def flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._writer.is_closing():
            self._writer.write(_Codec.frame(messages))

    async def receive(self) -> list[Any]:
        """The next messages; none once the child is gone."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                if messages := self._codec.feed(await self._reader.read(_READ_BYTES)):
                    return messages
        return []

    def close(self) -> None:
        self._writer.close()
