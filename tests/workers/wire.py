"""A rig's transport, as hostile as the contract allows: it is late, fails, sends part, or sends another block.

It spoils a pull's slots at once, and reads a lent slot only when it delivers it.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvtier.store.peers import messages as m

_BORROW_IDS = itertools.count()
_PATIENCE_STEPS = 200


@dataclass
class Transfer:
    pull: m.PeerFetch
    read_id: int | None = None
    lent: deque = field(default_factory=deque)
    all_lent: bool = False
    delivered: int = 0
    idle_steps: int = 0


class Wire:
    """`peers` maps addresses to rigs. Each step delivers one block at most."""

    def __init__(self, rig):
        self._rig = rig
        self.peers, self.queues, self.borrows, self.pulls, self.adopted = {}, {}, {}, [], []
        self.hangs, self.failure_rate, self.forge = False, 0.0, None

    @property
    def works(self):
        return bool(self.queues) and not self.hangs

    def send(self, message):
        if isinstance(message, m.PeerFetch):
            self.pulls.append(message)
            self.queues.setdefault(message.address, deque()).append(Transfer(message))
            self._spoil(message.slots)
        elif isinstance(message, m.HandoverReceived):
            self.adopted.append(message)
        elif transfer := self.borrows.get(message.read_id):
            transfer.lent += zip(message.blocks, message.slots, strict=True)
            transfer.all_lent = message.last

    def step(self):
        if not self.works:
            return
        rig = self._rig
        transfer = self.queues[rig.rng.choice(list(self.queues))][0]
        source = self.peers.get(transfer.pull.address)
        if not source or rig.rng.random() < self.failure_rate:
            self._end(transfer, "the connection broke")
            return
        if transfer.read_id is None:
            transfer.read_id = next(_BORROW_IDS)
            source.wire.borrows[transfer.read_id] = transfer
            source.store.handle_peer(m.PeerRead(transfer.read_id, transfer.pull.keys), source.now)
        source.step_disk()
        source.step_service()
        transfer.idle_steps = 0 if transfer.lent else transfer.idle_steps + 1
        if transfer.lent:
            block, slot = transfer.lent.popleft()
            rig.host_bytes[transfer.pull.slots[transfer.delivered]] = list(source.host_bytes[slot])
            if self.forge and (changes := self.forge(block)):
                block = replace(block, **changes)
                self._spoil([transfer.pull.slots[transfer.delivered]])
            transfer.delivered += 1
            source.store.handle_peer(m.Sent(transfer.read_id, 1), source.now)
            rig.store.handle_peer(m.PeerFetched(transfer.pull.fetch_id, [block], last=False), rig.now)
        if transfer.all_lent and not transfer.lent:
            self._end(transfer, "")
        elif transfer.idle_steps > _PATIENCE_STEPS:
            self._end(transfer, "it lends nothing")

    def time_out(self):
        for transfer in [transfer for queue in self.queues.values() for transfer in queue]:
            self._end(transfer, "it does not answer")

    def _spoil(self, slots):
        for slot in slots:
            self._rig.host_bytes[slot] = ["on the wire"] * len(self._rig.host_bytes[slot])

    def _end(self, transfer, problem):
        pull = transfer.pull
        self.queues[pull.address].popleft()
        if not self.queues[pull.address]:
            del self.queues[pull.address]
        if transfer.read_id is not None:
            source = self.peers[pull.address]
            del source.wire.borrows[transfer.read_id]
            source.store.handle_peer(m.EndPeerRead(transfer.read_id), source.now)
        self._spoil(pull.slots[transfer.delivered :])
        self._rig.store.handle_peer(m.PeerFetched(pull.fetch_id, [], last=True, problem=problem), self._rig.now)
