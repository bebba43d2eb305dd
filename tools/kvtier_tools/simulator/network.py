"""A stand-in for the transport between peers (see `kvtier.store.peers.messages`). It only takes time."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvtier.core.blocks import Block
from kvtier.store.peers import messages as m
from kvtier_tools.simulator.clock import Clock
from kvtier_tools.simulator.hardware import LinkSpeed
from kvtier_tools.simulator.links import Pipe


@dataclass(frozen=True, slots=True)
class _Port:
    deliver: Callable[[m.FromPeers], None]
    incoming: Pipe
    outgoing: Pipe


@dataclass(slots=True)
class _Transfer:
    route: tuple[str, str]  # source, receiver
    fetch: m.PeerFetch
    arrives_at: float = 0.0


class Network:
    """Each worker has one link in each direction, which all its peers share."""

    def __init__(self, clock: Clock, link: LinkSpeed, block_bytes: int) -> None:
        self._clock = clock
        self._new_pipe = partial(Pipe, clock, link, block_bytes)
        self._ports: dict[str, _Port] = {}
        self._queues: defaultdict[tuple[str, str], deque[m.PeerFetch]] = defaultdict(deque)
        self._transfers: dict[int, _Transfer] = {}
        self._ids = itertools.count()

    def attach(self, address: str, deliver: Callable[[m.FromPeers], None]) -> Callable[[m.ToPeers], None]:
        self._ports[address] = _Port(deliver, self._new_pipe(), self._new_pipe())
        return partial(self._send, address)

    def _send(self, sender: str, message: m.ToPeers) -> None:
        if isinstance(message, m.PeerFetch):
            route = (message.address, sender)
            self._queues[route].append(message)
            if len(self._queues[route]) == 1:
                self._clock.after(0.0, partial(self._read, route))
        elif isinstance(message, m.PeerBlocks):
            transfer = self._transfers[message.read_id]
            source, receiver = (self._ports[address] for address in transfer.route)
            for block in message.blocks:
                transfer.arrives_at = max(source.outgoing.move(1), receiver.incoming.move(1))
                self._clock.at(transfer.arrives_at, partial(self._arrive, message.read_id, block))
            if message.last:
                self._clock.at(max(transfer.arrives_at, self._clock.now), partial(self._end, message.read_id))

    def _read(self, route: tuple[str, str]) -> None:
        read_id, fetch = next(self._ids), self._queues[route][0]
        self._transfers[read_id] = _Transfer(route, fetch)
        self._ports[route[0]].deliver(m.PeerRead(read_id, fetch.keys))

    def _arrive(self, read_id: int, block: Block) -> None:
        transfer = self._transfers[read_id]
        self._tell(transfer, m.Sent(read_id, 1), m.PeerFetched(transfer.fetch.fetch_id, [block], False))

    def _end(self, read_id: int) -> None:
        transfer = self._transfers.pop(read_id)
        self._tell(transfer, m.EndPeerRead(read_id), m.PeerFetched(transfer.fetch.fetch_id, [], True))
        self._queues[transfer.route].popleft()
        if self._queues[transfer.route]:
            self._read(transfer.route)

    def _tell(self, transfer: _Transfer, to_source: m.FromPeers, to_receiver: m.FromPeers) -> None:
        for address, message in zip(transfer.route, (to_source, to_receiver), strict=True):
            self._ports[address].deliver(message)
