"""A rig's transport, as hostile as the contract allows: it is late, fails, sends part, or sends another block.

It spoils a fetch's slots at once, and reads a ready slot only when it delivers it.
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
    fetch: m.PeerFetch
    read_id: int | None = None
    ready: deque = field(default_factory=deque)
    all_lent: bool = False
    delivered: int = 0
    idle_steps: int = 0


class Wire:
    """`peers` maps addresses to rigs. Each step delivers one block at most."""

    def __init__(self, rig):
        self._rig = rig
        self.peers, self.queues, self.reads, self.fetches, self.received = {}, {}, {}, [], []
        self.hangs, self.failure_rate, self.forge = False, 0.0, None
        self._births = {}

    @property
    def works(self):
        return bool(self.queues) and not self.hangs

    def birth_of(self, block):
        """When it was computed, by that rig's clock. A transfer changes `created_at`."""
        return self._births.get((block.key, round(block.created_at, 6)), block.created_at)

    def send(self, message):
        if isinstance(message, m.PeerFetch):
            self.fetches.append(message)
            self.queues.setdefault(message.address, deque()).append(Transfer(message))
            self._spoil(message.slots)
        elif isinstance(message, m.HandoverReceived):
            self.received.append(message)
        elif transfer := self.reads.get(message.read_id):
            births = [self.birth_of(block.shifted(self._rig.store.tiers.wall_now)) for block in message.blocks]
            transfer.ready += zip(message.blocks, message.slots, births, strict=True)
            transfer.all_lent = message.last

    def step(self):
        if not self.works:
            return
        rig = self._rig
        transfer = self.queues[rig.rng.choice(list(self.queues))][0]
        source = self.peers.get(transfer.fetch.address)
        if not source or rig.rng.random() < self.failure_rate:
            self._end(transfer, "the connection broke")
            return
        if transfer.read_id is None:
            transfer.read_id = next(_BORROW_IDS)
            source.wire.reads[transfer.read_id] = transfer
            source.store.handle_peer(
                m.PeerRead(transfer.read_id, transfer.fetch.keys, transfer.fetch.log_digest), source.now
            )
        source.step_disk()
        source.step_service()
        transfer.idle_steps = 0 if transfer.ready else transfer.idle_steps + 1
        if transfer.ready:
            block, slot, birth = transfer.ready.popleft()
            rig.host_bytes[transfer.fetch.slots[transfer.delivered]] = list(source.host_bytes[slot])
            if self.forge and (changes := self.forge(block)):
                block = replace(block, **changes)
                self._spoil([transfer.fetch.slots[transfer.delivered]])
            transfer.delivered += 1
            source.store.handle_peer(m.Sent(transfer.read_id, 1), source.now)
            rig.store.handle_peer(m.PeerFetched(transfer.fetch.fetch_id, [block], last=False), rig.now)
            for entry in rig.host.directory:
                if (entry.block.key, entry.slot) == (block.key, transfer.fetch.slots[transfer.delivered - 1]):
                    self._births[block.key, round(entry.block.created_at, 6)] = birth
        if transfer.all_lent and not transfer.ready:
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
        fetch = transfer.fetch
        self.queues[fetch.address].popleft()
        if not self.queues[fetch.address]:
            del self.queues[fetch.address]
        if transfer.read_id is not None:
            source = self.peers[fetch.address]
            del source.wire.reads[transfer.read_id]
            source.store.handle_peer(m.EndPeerRead(transfer.read_id), source.now)
        self._spoil(fetch.slots[transfer.delivered :])
        self._rig.store.handle_peer(m.PeerFetched(fetch.fetch_id, [], last=True, problem=problem), self._rig.now)
