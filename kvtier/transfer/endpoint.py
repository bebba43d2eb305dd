"""What the two halves of a worker's transport share: the host pool's bytes, the way to the store, the connections."""

import socket
import threading
from collections.abc import Callable

from kvtier.store.peers.messages import FromPeers
from kvtier.transfer.channel import Channel
from kvtier.transfer.handshake import Handshake

TIMEOUT_S = 5.0  # for connecting, for a frame, and for a block


class Endpoint:
    """Any thread may use it, so `deliver` must be safe for that, and keep each thread's messages in order."""

    def __init__(
        self, pool: memoryview, handshake: Handshake, deliver: Callable[[FromPeers], None], timeout_s: float = TIMEOUT_S
    ) -> None:
        self.handshake = handshake
        self.deliver = deliver
        self.timeout_s = timeout_s
        self.closed = False
        self._pool = pool
        self._channels: set[Channel] = set()
        self._lock = threading.Lock()

    def slot(self, slot: int) -> memoryview:
        size = self.handshake.block_bytes
        return self._pool[slot * size : (slot + 1) * size]

    def track(self, connection: socket.socket) -> Channel:
        channel = Channel(connection, self.timeout_s)
        with self._lock:
            self._channels.add(channel)
            if self.closed:
                channel.interrupt()
        return channel

    def drop(self, channel: Channel) -> None:
        with self._lock:  # so that `close` never shuts down a descriptor that has been reused
            self._channels.discard(channel)
            channel.close()

    def close(self) -> None:
        """Every thread's present or next call on a connection fails."""
        with self._lock:
            self.closed = True
            for channel in self._channels:
                channel.interrupt()
