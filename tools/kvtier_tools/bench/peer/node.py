"""A worker's real host tier, store and transport, driven as an engine would drive them. It has no disk tier."""

import asyncio
import itertools
import os
import time
from collections.abc import AsyncIterator

from kvtier.core.blocks import Block, Peer
from kvtier.disk_process.messages import Open
from kvtier.runtime.addresses import join_address
from kvtier.runtime.host_memory import create_host_file, map_host_file
from kvtier.store import messages as m
from kvtier.transfer.handshake import Handshake
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.service.tiers.tiers import Peering, Tiers

LOOPBACK = "127.0.0.1"


class PeerNode:
    """Make it inside an event loop."""

    def __init__(self, handshake: Handshake, slot_count: int, port: int = 0) -> None:
        size = handshake.block_bytes
        self._host_fd = create_host_file()
        os.ftruncate(self._host_fd, slot_count * size)
        pool = memoryview(map_host_file(self._host_fd, slot_count * size))
        self.slots = [pool[slot * size : (slot + 1) * size] for slot in range(slot_count)]
        self._inbox: asyncio.Queue[m.ToEngine] = asyncio.Queue()
        self._ids = itertools.count()
        budgets = Budgets(1, size, slot_count, slot_count, host_blocks=slot_count, disk_blocks=0, disk_bytes=0)
        disk, peering = Open([], b"", 0, size, self._host_fd), Peering(handshake, LOOPBACK, port)
        self.tiers = Tiers("bench", budgets, disk, -1, self._inbox.put_nowait, lambda: None, peering=peering)
        assert self.tiers.transport
        self.address = join_address(LOOPBACK, self.tiers.transport.port)

    async def offer(self, blocks: list[Block], *, fill: bool = True) -> None:
        """Without `fill`, the blocks get whatever bytes their slots have."""
        async for grant in self._ask(m.Offer(next(self._ids), blocks, [0.0] * len(blocks), time.monotonic())):
            assert isinstance(grant, m.Grant)
            for index, slot in zip(grant.indexes, grant.slots, strict=True) if fill else ():
                self.slots[slot][:] = self._content(blocks[index])

    async def fetch(self, blocks: list[Block], address: str, *, check: bool = True) -> int:
        """How many of a chain's blocks came; with `check`, how many came with the bytes that `offer` gave them."""
        keys, peer = [block.key for block in blocks], Peer(address, len(blocks))
        count = 0
        async for found in self._ask(
            m.Fetch(next(self._ids), keys, time.monotonic(), (), peer, blocks[0].owner.tenant)
        ):
            assert isinstance(found, m.Found)
            arrived = zip(found.blocks, found.slots, strict=True)
            count += sum(not check or bytes(self.slots[slot]) == self._content(block) for block, slot in arrived)
        return count

    async def close(self) -> None:
        await self.tiers.close()
        os.close(self._host_fd)

    async def _ask(self, question: m.Offer | m.Fetch) -> AsyncIterator[m.ToEngine]:
        self._tell(question)
        last = False
        while not last:
            answer = await self._inbox.get()
            assert not isinstance(answer, m.Partials), "it does not watch them"
            yield answer
            if answer.lease_id is not None:
                self._tell(m.Release(answer.lease_id))
            last = answer.last

    def _tell(self, message: m.FromEngine) -> None:
        self.tiers.store.handle(message, time.monotonic())
        self.tiers.advance()
        self.tiers.catalog.take_adverts()

    def _content(self, block: Block) -> bytes:
        size = len(self.slots[0])
        return (block.key * (size // len(block.key) + 1))[:size]
