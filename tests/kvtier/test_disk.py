"""The disk tier with its real process and real LMDB."""

import asyncio
import contextlib
import hashlib
import mmap
import os
import random
import tarfile
from pathlib import Path

import pytest

from kvtier.blocks import Tier
from kvtier.directory import Lease
from kvtier.errors import SetupError
from kvtier.pool import Pool
from kvtier.tiers import disk_messages as m
from kvtier.tiers import record
from kvtier.tiers.disk_layout import DiskLayout, budget_for, footprint_bytes
from kvtier.tiers.disk_space import DiskSpace
from kvtier.tiers.disk_tier import DiskTier
from kvtier.tiers.environment import Environment
from kvtier.tiers.host_memory import HostSlots, create_host_file
from kvtier_workers.service.disk_keeper import DiskKeeper
from tests.chains import chain
from tests.waiting import until

BLOCK_BYTES = 20_000


def content(block):
    """From incompressible to nearly all zeros, so that records differ in size."""
    noise = BLOCK_BYTES * (block.depth % 4 + 1) // 4
    return hashlib.shake_128(block.key).digest(noise).ljust(BLOCK_BYTES, b"\0")


class Disk:
    def __init__(self, tier, host, slots):
        self.tier, self.host, self.slots = tier, host, slots
        self.clock = 0

    async def write(self, blocks):
        self.clock += 1
        for block in blocks:
            await until(lambda: self.host.available)
            self.slots.write(slot := self.host.take("acme"), content(block))
            self.tier.write(self.host.publish(block, slot, self.clock))
        await until(lambda: not self.tier.busy)

    async def read(self, block):
        done = asyncio.Future()
        self.tier.read(self.tier.directory.get(block.key), self.clock, done.set_result)
        return (entry := await done) and self.slots.read(entry.place)

    def holds(self, blocks):
        return [block.key in self.tier.directory for block in blocks]


@contextlib.asynccontextmanager
async def disk(folder, budget_bytes=2 << 20, namespace=b"n" * 16):
    fd = create_host_file()
    os.ftruncate(fd, 32 * BLOCK_BYTES)
    keeper = DiskKeeper("test", m.Open([str(folder)], namespace, budget_bytes, BLOCK_BYTES, fd), fd, lambda: None)
    host = Pool(Tier.HOST, 32, lambda _: None)
    tier = DiskTier(host, DiskSpace(namespace, footprint_bytes(BLOCK_BYTES), keeper.send, lambda _: None), keeper.send)
    try:
        await keeper.start(tier)
        yield Disk(tier, host, HostSlots(fd, BLOCK_BYTES))
    finally:
        await keeper.close()
        os.close(fd)


async def save(folder, blocks, **options):
    async with disk(folder, **options) as store:
        await store.write(blocks)


async def test_the_stored_fixture_of_format_1_opens_whole(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1/disk.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    async with disk(tmp_path / "disk") as store:
        for block in chain("fixture", 4):
            assert store.tier.directory.get(block.key).block.parent == block.parent
            assert await store.read(block) == content(block)


@pytest.mark.parametrize("blocks", [12, 300])
async def test_under_churn_the_files_stay_within_the_budget_and_keep_taking_blocks(tmp_path, blocks):
    budget_bytes = budget_for(blocks, BLOCK_BYTES)
    rng, kept, written = random.Random(0), 0, 0
    async with disk(tmp_path, budget_bytes) as store:
        for name in range(120):
            await store.write(some := chain(name, rng.randint(1, min(blocks, 30))))
            kept, written = kept + sum(store.holds(some)), written + len(some)
        assert len(store.tier.directory) >= 0.9 * blocks
    assert kept >= 0.97 * written
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.mdb")) <= budget_bytes


async def test_of_a_chain_longer_than_the_disk_the_head_is_kept(tmp_path):
    async with disk(tmp_path, budget_for(8, BLOCK_BYTES)) as store:
        for block in (blocks := chain("a", 30)):
            store.clock = 0
            await store.write([block])
        held = store.holds(blocks)
    assert held == sorted(held, reverse=True)
    assert 8 <= sum(held) < 30


async def test_an_old_models_blocks_are_never_served_and_go_first(tmp_path):
    budget_bytes = budget_for(16, BLOCK_BYTES)
    own, other = chain("own", 8), chain("other", 8)
    await save(tmp_path, own, budget_bytes=budget_bytes)
    await save(tmp_path, other, budget_bytes=budget_bytes, namespace=b"o" * 16)
    async with disk(tmp_path, budget_bytes) as store:
        assert not any(store.holds(other))
        await store.write(chain("new", 10))
        assert all(store.holds(own))


async def test_after_a_restart_with_a_lower_budget_tails_have_gone_first_and_the_file_shrinks(tmp_path):
    await save(tmp_path, blocks := chain("a", 60))
    async with disk(tmp_path, budget_for(8, BLOCK_BYTES)) as store:
        held = store.holds(blocks)
        assert held == sorted(held, reverse=True)
        assert 8 <= sum(held) < 20
        await until(lambda: (tmp_path / "env-0/data.mdb").stat().st_size <= budget_for(8, BLOCK_BYTES))
        assert await store.read(blocks[0]) == content(blocks[0])


async def test_a_damaged_record_is_a_miss_once_and_its_neighbours_still_hit(tmp_path):
    await save(tmp_path, blocks := chain("a", 4))
    file = tmp_path / "env-0/data.mdb"
    file.write_bytes(file.read_bytes().replace(content(blocks[3])[:64], bytes(64)))
    async with disk(tmp_path) as store:
        assert await store.read(blocks[3]) is None
        assert store.holds(blocks) == [True, True, True, False]
        assert await store.read(blocks[2]) == content(blocks[2])


@pytest.mark.parametrize("keep_bytes", [100, 20_000])
async def test_a_truncated_environment_starts_empty(tmp_path, keep_bytes):
    await save(tmp_path, blocks := chain("a", 4))
    os.truncate(tmp_path / "env-0/data.mdb", keep_bytes)
    async with disk(tmp_path) as store:
        assert not any(store.holds(blocks))
        await store.write(blocks)
        assert all(store.holds(blocks))


def test_a_sound_file_never_passes_for_truncated_after_bulk_deletes(tmp_path):
    rng = random.Random(0)
    for trial in range(40):
        blocks = chain(trial, rng.randint(200, 1500))
        environment = Environment(tmp_path / str(trial), 64 << 20)
        environment.open()
        environment.put([(b"n" + block.key, *record.encode(block, b"n", b"data")) for block in blocks])
        kept = len(blocks)
        for _ in range(3):
            gone = rng.randrange(kept)
            environment.delete([b"n" + block.key for block in blocks[kept - gone : kept]])
            kept -= gone
            environment.close()
            assert len(environment.open()) == kept
        environment.close()


async def test_an_environment_with_a_damaged_index_page_starts_empty(tmp_path):
    await save(tmp_path, blocks := chain("a", 40))
    data = (tmp_path / "env-0/data.mdb").read_bytes()
    pages = [data[start : start + mmap.PAGESIZE] for start in range(0, len(data), mmap.PAGESIZE)]
    (tmp_path / "env-0/data.mdb").write_bytes(b"".join(bytes(len(p)) if p.count(b"KVTR") > 1 else p for p in pages))
    async with disk(tmp_path) as store:
        assert not any(store.holds(blocks))


async def test_a_newer_format_is_refused_and_left_untouched(tmp_path):
    (tmp_path / "format.json").write_text('{"format": 99}')
    with pytest.raises(SetupError, match="has format 99"):
        await save(tmp_path, [])
    assert [path.name for path in tmp_path.iterdir()] == ["format.json"]


async def test_a_block_that_is_being_read_is_not_evicted(tmp_path):
    async with disk(tmp_path, budget_for(4, BLOCK_BYTES)) as store:
        await store.write(held := chain("held", 1))
        lease = Lease(store.tier.directory, store.tier.directory.match([held[0].key]))
        for name in range(6):
            await store.write(chain(name, 4))
        assert await store.read(held[0]) == content(held[0])
        lease.release()


@pytest.mark.parametrize(("blocks", "block_bytes"), [(1, 100), (7, 2 << 20), (100_000, 4096)])
def test_a_budget_in_tokens_holds_them(blocks, block_bytes):
    assert DiskLayout.plan(budget_for(blocks, block_bytes), block_bytes).blocks(block_bytes) >= blocks
