"""The listening half: a thread for each connection sends the blocks that the store leases to it, from their slots."""

import contextlib
import itertools
import queue
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from kvtier.core.units import MIB
from kvtier.runtime.addresses import join_address
from kvtier.store.peers import messages as m
from kvtier.transfer import frames as f
from kvtier.transfer.channel import FAILURES, Channel, describe
from kvtier.transfer.endpoint import Endpoint

MAX_CONNECTIONS = 512
_MAX_REQUEST_BYTES = 4 * MIB  # above the largest handover
_IDLE_S = 300.0
_STORE_SHARE = 0.8  # of the timeout, so that the client hears why it gets nothing
_ACCEPT_PAUSE_S = 0.1


class TransferServer:
    def __init__(
        self, endpoint: Endpoint, listener: socket.socket, own_host: str = "", max_connections: int = MAX_CONNECTIONS
    ) -> None:
        self._endpoint = endpoint
        self._listener = listener
        self._own_host = own_host.strip("[]")
        self._room = threading.Semaphore(max_connections)
        self._ids = itertools.count()
        self._inboxes: dict[int, queue.SimpleQueue[m.PeerBlocks | m.HandoverReceived]] = {}
        threading.Thread(target=self._accept, name="peer-accept", daemon=True).start()

    def answer(self, message: m.PeerBlocks | m.HandoverReceived) -> None:
        if inbox := self._inboxes.get(message.read_id if isinstance(message, m.PeerBlocks) else message.handover_id):
            inbox.put(message)

    def close(self) -> None:
        """Call it once the endpoint is closed."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while not self._endpoint.closed:
            try:
                connection, (host, *_) = self._listener.accept()
            except OSError:  # out of descriptors, or closed
                time.sleep(_ACCEPT_PAUSE_S)
                continue
            if self._room.acquire(blocking=False):
                with contextlib.suppress(RuntimeError):  # out of threads
                    threading.Thread(
                        target=self._serve, args=[connection, host], name="peer-serve", daemon=True
                    ).start()
                    continue
                self._room.release()
            connection.close()
            self._endpoint.deliver(m.CallerRefused(f"{host}: there are too many connections"))

    def _serve(self, connection: socket.socket, host: str) -> None:
        channel = self._endpoint.track(connection)
        try:
            self._endpoint.handshake.admit(channel, self._own_host)
        except FAILURES as error:
            self._endpoint.deliver(m.CallerRefused(f"{host}: {describe(error)}"))
        else:
            with contextlib.suppress(*FAILURES, queue.Empty):  # the client counts a transfer that fails
                while request := channel.receive(f.GetBlocks | f.OfferHandover, _MAX_REQUEST_BYTES, _IDLE_S):
                    channel.send(
                        self._send_blocks(channel, request)
                        if isinstance(request, f.GetBlocks)
                        else self._receive_handover(request, host)
                    )
        finally:
            self._endpoint.drop(channel)
            self._room.release()

    def _send_blocks(self, channel: Channel, request: f.GetBlocks) -> f.End:
        with self._inbox() as (read_id, inbox):
            self._endpoint.deliver(m.PeerRead(read_id, request.keys, request.log_digest))
            try:
                while True:
                    ready: m.PeerBlocks = inbox.get(timeout=self._endpoint.timeout_s * _STORE_SHARE)
                    for block, slot in zip(ready.blocks, ready.slots, strict=True):
                        data = self._endpoint.slot(slot)
                        channel.send(f.Head(block), data)
                        channel.send(f.Tail(f.checksum(block, data)))
                        if not ready.last:
                            self._endpoint.deliver(m.Sent(read_id, 1))
                    if ready.last:
                        return f.End()
            except queue.Empty:
                return f.End("its disk is slow, or its host pool is all in use")
            finally:
                self._endpoint.deliver(m.EndPeerRead(read_id))

    def _receive_handover(self, offer: f.OfferHandover, host: str) -> f.HandoverTaken:
        with self._inbox() as (handover_id, inbox):
            address = join_address(offer.host or host, offer.port)
            self._endpoint.deliver(m.ReceiveHandover(handover_id, address, offer.handovers, offer.timeout_s))
            return f.HandoverTaken(inbox.get(timeout=offer.timeout_s).blocks)

    @contextlib.contextmanager
    def _inbox(self) -> Iterator[tuple[int, queue.SimpleQueue[Any]]]:
        number = next(self._ids)
        self._inboxes[number] = queue.SimpleQueue()
        try:
            yield number, self._inboxes[number]
        finally:
            del self._inboxes[number]
