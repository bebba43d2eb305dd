"""The disk tier with its real process and real LMDB, and a host pool of 32 slots."""

import asyncio
import contextlib
import hashlib
import os

import psutil

from kvtier.cache.pool import Pool
from kvtier.core.blocks import RemovalCause, Tier
from kvtier.core.incidents import Incidents
from kvtier.disk_process.layout import footprint_bytes
from kvtier.disk_process.messages import Open
from kvtier.runtime.host_memory import create_host_file
from kvtier.store.catalog import Catalog
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.supervisor import DiskSupervisor
from kvtier.store.disk.tier import DiskTier
from tests.waiting import until

BLOCK_BYTES = 20_480


def content(block, block_bytes=BLOCK_BYTES):
    """From nearly all zeros to incompressible, so that records differ in size."""
    noise = block_bytes * (block.depth % 4 + 1) // 4
    return hashlib.shake_128(block.key).digest(noise).ljust(block_bytes, b"\0")


class Disk:
    def __init__(self, settings, hung_s):
        self.settings, self.clock, self.catalog, self._incidents = settings, 0, Catalog(), Incidents()
        self.supervisor = DiskSupervisor("test", settings, settings.host_fd, lambda: None, self._incidents, hung_s)
        self.host = Pool(Tier.HOST, 32, lambda _: None)
        notify = (self.catalog.apply, self.catalog.add_all)
        space = DiskSpace(settings.namespace, footprint_bytes(settings.block_bytes), self.supervisor.send, *notify)
        self.tier = DiskTier(self.host, space, self.supervisor.send, self._incidents)

    async def write(self, blocks):
        self.clock += 1
        fd, size = self.settings.host_fd, self.settings.block_bytes
        for block in blocks:
            await until(lambda: self.host.available)
            os.pwrite(fd, content(block, size), (slot := self.host.take("acme")) * size)
            self.tier.write(self.host.publish(block, slot, self.clock))
        await until(lambda: not self.tier.busy)

    async def read(self, block):
        if not (stored := self.tier.directory.get(block.key)):
            return None
        while self.host.directory.idle_count:
            self.host.evict()
        done, size = asyncio.Future(), self.settings.block_bytes
        self.tier.read(stored, self.clock, done.set_result)
        return (entry := await done) and os.pread(self.settings.host_fd, size, entry.slot * size)

    async def hits(self, blocks):
        """How many can be read. None may be wrong."""
        found = [(block, data) for block in blocks if (data := await self.read(block))]
        assert all(data == content(block, len(data)) for block, data in found)
        return len(found)

    def remove(self, blocks, cause=RemovalCause.PURGED):
        for block in blocks:
            if entry := self.tier.directory.get(block.key):
                self.tier.space.remove(entry, cause)

    async def encrypted(self):
        await until(lambda: not any(self.tier.to_encrypt))

    async def sync(self):
        return await self.run(self.tier.sync())

    async def run(self, steps):
        try:
            while True:
                next(steps)
                await asyncio.sleep(0.005)
        except StopIteration as end:
            return end.value

    def holds(self, blocks):
        return [block.key in self.tier.directory for block in blocks]

    def advertised(self):
        return {key for advert in self.catalog.snapshot() for key in advert.keys}

    def incidents(self):
        return {kind: count for kind, count in self._incidents.counts.items() if count}

    def process(self):
        return psutil.Process(self.supervisor._child._process.pid)


@contextlib.asynccontextmanager
async def disk(
    folders,
    budget_bytes=2 << 20,
    namespace=b"n" * 16,
    block_bytes=BLOCK_BYTES,
    hung_s=30,
    compression="on",
    width=1,
    reserve_bytes=0,
    secrets=(),
):
    fd = create_host_file()
    os.ftruncate(fd, 32 * block_bytes)
    names = list(map(str, folders if isinstance(folders, list) else [folders]))
    settings = Open(names, namespace, budget_bytes, block_bytes, fd, width, compression, reserve_bytes, [], [*secrets])
    store = Disk(settings, hung_s)
    try:
        await store.supervisor.start(store.tier)
        yield store
        store.supervisor.check()
    finally:
        await store.supervisor.close()
        os.close(fd)


async def save(folder, blocks, **options):
    async with disk(folder, **options) as store:
        await store.write(blocks)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def traces(folder, blocks, *, by_key=True):
    """How many of the blocks have their first bytes, or their key, anywhere in the files."""
    data = b"".join(files_in(folder).values())
    return sum(content(block)[:32] in data or (by_key and block.key in data) for block in blocks)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
