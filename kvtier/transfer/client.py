"""The calling half: fetches into host slots, and the offer of a handover.

An address has one connection and, while it has fetches, one thread. So blocks arrive in the order of their use.
Only that thread writes to a fetch's slots, and it reports the fetch's end after its last write.
"""

import socket
import threading
import time
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor

from kvtier.core.blocks import Block
from kvtier.runtime.addresses import split_address
from kvtier.store.peers.messages import PeerFetch, PeerFetched
from kvtier.transfer import frames as f
from kvtier.transfer.channel import FAILURES, Channel, PeerError, describe
from kvtier.transfer.endpoint import Endpoint

_MAX_THREADS = 32
_MAX_IDLE_CONNECTIONS = 64
_IDLE_S = 240.0  # less than a firewall takes to forget a connection


class TransferClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "peer-fetch")
        self._lock = threading.Lock()
        self._queues: dict[str, deque[PeerFetch]] = {}  # bounded by the store, which gives each fetch a slot
        self._idle: OrderedDict[str, tuple[Channel, float]] = OrderedDict()

    def fetch(self, fetch: PeerFetch) -> None:
        with self._lock:
            if fetch.address not in self._queues:
                self._queues[fetch.address] = deque()
                self._threads.submit(self._work, fetch.address)
            self._queues[fetch.address].append(fetch)

    def hand_over(self, address: str, offer: f.OfferHandover) -> int:
        """Wait while the peer fetches what it wants of the handovers, and return how many blocks that was."""
        channel = self._connect(address)
        try:
            channel.send(offer)
            return int(channel.receive(f.HandoverTaken, timeout_s=offer.timeout_s).blocks)
        finally:
            self._endpoint.drop(channel)

    def close(self) -> None:
        """Call it once the endpoint is closed."""
        self._threads.shutdown(wait=False)
        with self._lock:
            while self._idle:
                self._endpoint.drop(self._idle.popitem()[1][0])

    def _work(self, address: str) -> None:
        asked: deque[PeerFetch] = deque()
        try:
            while fetch := self._next(address):
                asked.append(fetch)
                self._run(address, asked)
        except Exception as error:  # whatever it is, the store must get its slots back
            with self._lock:
                asked += self._queues.pop(address)
            for fetch in asked:
                self._endpoint.deliver(PeerFetched(fetch.fetch_id, [], True, describe(error) or repr(error)))

    def _next(self, address: str) -> PeerFetch | None:
        with self._lock:
            if self._queues[address]:
                return self._queues[address].popleft()
            del self._queues[address]
            return None

    def _run(self, address: str, asked: deque[PeerFetch]) -> None:
        """Ask for each queued fetch while the one before it arrives, so that the peer never waits for a request."""
        channel, frame = self._ask(asked[0])
        queue, slots = self._queues[address], deque(asked[0].slots)
        try:
            while True:
                while queue:
                    asked.append(queue.popleft())
                    channel.send(f.GetBlocks(asked[-1].keys, asked[-1].log_digest))
                if isinstance(frame, f.Head):
                    self._receive(channel, frame.block, slots)
                    self._endpoint.deliver(PeerFetched(asked[0].fetch_id, [frame.block], False))
                elif frame.problem:
                    raise PeerError(frame.problem)
                else:
                    self._endpoint.deliver(PeerFetched(asked.popleft().fetch_id, [], True))
                    if not asked:
                        break
                    slots = deque(asked[0].slots)
                frame = channel.receive(f.Head | f.End)
        except BaseException:
            self._endpoint.drop(channel)
            raise
        self._keep(address, channel)

    def _receive(self, channel: Channel, block: Block, slots: deque[int]) -> None:
        if not slots:
            raise PeerError("it sent more blocks than were asked for")
        channel.receive_into(data := self._endpoint.slot(slots.popleft()))
        if f.checksum(block, data) != channel.receive(f.Tail).checksum:
            raise PeerError("a block has the wrong checksum")

    def _ask(self, fetch: PeerFetch) -> tuple[Channel, f.Head | f.End]:
        """The peer may have closed a kept connection, or restarted, which is no failure."""
        kept = self._take_kept(fetch.address)
        channel = kept or self._connect(fetch.address)
        try:
            channel.send(f.GetBlocks(fetch.keys, fetch.log_digest))
            return channel, channel.receive(f.Head | f.End)
        except FAILURES as error:
            self._endpoint.drop(channel)
            if not kept or isinstance(error, TimeoutError | PeerError):
                raise
        return self._ask(fetch)

    def _connect(self, address: str) -> Channel:
        if self._endpoint.closed:
            raise PeerError("this worker is stopping")
        try:
            channel = self._endpoint.track(socket.create_connection(split_address(address), self._endpoint.timeout_s))
        except ValueError as error:
            raise PeerError(str(error)) from None
        try:
            self._endpoint.handshake.greet(channel)
        except BaseException:
            self._endpoint.drop(channel)
            raise
        return channel

    def _take_kept(self, address: str) -> Channel | None:
        with self._lock:
            self._trim()
            return self._idle.pop(address)[0] if address in self._idle else None

    def _keep(self, address: str, channel: Channel) -> None:
        with self._lock:
            self._idle[address] = channel, time.monotonic()
            self._trim()

    def _trim(self) -> None:
        for address, (channel, kept_at) in list(self._idle.items()):
            if len(self._idle) > _MAX_IDLE_CONNECTIONS or time.monotonic() - kept_at > _IDLE_S or self._endpoint.closed:
                del self._idle[address]
                self._endpoint.drop(channel)
