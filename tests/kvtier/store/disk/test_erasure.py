"""What the files hold after a purge, with the real disk process."""

import contextlib
import shutil
import subprocess

import pytest

from kvtier.core.blocks import RemovalCause
from kvtier.disk_process.environment import Environment
from kvtier.runtime.datadir import write_whole
from tests.chains import chain
from tests.kvtier.store.disk.rig import content, disk, save, traces
from tests.waiting import until

KEPT, GONE, EARLIER = chain("kept", 12), chain("gone", 25), chain("earlier", 6)


@pytest.mark.parametrize("block_bytes", [512, 20_480])
async def test_a_sync_leaves_no_trace_of_purged_evicted_or_foreign_records(tmp_path, block_bytes):
    options = {"block_bytes": block_bytes, "compression": "off"}
    await save(tmp_path, GONE, namespace=b"o" * 16, budget_bytes=8 << 20, **options)
    async with disk(tmp_path, 8 << 20, **options) as store:
        await store.write(KEPT + GONE + EARLIER)
        assert traces(tmp_path, GONE + EARLIER) == 31
        store.remove(EARLIER, RemovalCause.EVICTED)
        store.remove(GONE)
        assert sum(store.tier.space.remove_foreign(block.key) for block in GONE) == 25
        assert await store.sync() is None
        assert traces(tmp_path, GONE + EARLIER) == 0
        assert await store.hits(KEPT) == 12


async def test_expired_records_are_erased_unasked(tmp_path):
    async with disk(tmp_path, compression="off") as store:
        await store.write(KEPT + GONE)
        await store.sync()
        store.remove(GONE, RemovalCause.EXPIRED)
        await until(lambda: not traces(tmp_path, GONE), 20)
        assert await store.hits(KEPT) == 12


async def test_a_clean_stop_erases_what_was_deleted(tmp_path):
    async with disk(tmp_path, compression="off") as store:
        await store.write(GONE)
        store.remove(GONE, RemovalCause.EVICTED)
    assert not traces(tmp_path, GONE)


async def test_the_next_start_erases_what_a_killed_process_had_only_deleted(tmp_path):
    await save(tmp_path, KEPT + GONE, compression="off")
    environment = Environment(tmp_path / "env-0", 2 << 20)
    environment.open()
    environment.delete([b"n" * 16 + block.key for block in GONE])
    environment.close()
    assert content(GONE[0]) in (tmp_path / "env-0/data.mdb").read_bytes()
    async with disk(tmp_path) as store:
        await until(lambda: not traces(tmp_path, GONE), 20)
        assert await store.hits(KEPT) == 12


async def test_a_sync_is_not_confirmed_while_a_file_cannot_be_erased(tmp_path):
    async with disk(tmp_path, compression="off") as store:
        await store.write(GONE)
        store.remove(GONE, RemovalCause.EVICTED)
        assert await store.run(store.tier.commit()) is None
        limits = store.process().rlimit(1)  # RLIMIT_FSIZE
        store.process().rlimit(1, (1, limits[1]))
        assert "cannot be written" in await store.sync()
        store.process().rlimit(1, limits)
        assert await store.sync() is None
        assert not traces(tmp_path, GONE)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize("block_bytes", [1500, 65_536])
async def test_a_tier_that_fills_its_disk_leaves_room_to_purge_and_to_audit(small_disk, block_bytes):
    blocks = []
    async with disk(small_disk / "disk", 1 << 30, block_bytes=block_bytes, compression="off") as store:
        while store.incidents().get("disk_full", 0) < 4:
            await store.write(some := chain(len(blocks), 32))
            blocks += some
        store.remove(blocks[::2])
        assert await store.sync() is None
        assert not traces(small_disk, blocks[::2][:20], by_key=False)
        assert shutil.disk_usage(small_disk).free > 1 << 19
        write_whole(small_disk / "audit.log", bytes(1 << 19))
        assert await store.hits(blocks[1::2][-200:]) > 10


async def test_a_migration_on_a_full_disk_waits_for_its_spare_and_loses_neither_blocks_nor_purges(small_disk):
    folder, filler, options = small_disk / "disk", small_disk / "filler", {"compression": "off", "secrets": ["a1" * 32]}
    async with disk(folder, compression="off") as store:
        for block in KEPT + GONE:
            await store.write([block])
    (folder / "env-0/spare").unlink()  # the last release kept none
    with contextlib.suppress(OSError):
        filler.write_bytes(bytes(8 << 20))
    async with disk(folder, **options) as store:
        store.remove(GONE[-3:])
        assert await store.sync() is None
        assert not traces(folder, GONE[-3:], by_key=False)
        assert store.tier.to_encrypt == [len(KEPT + GONE)]
        filler.unlink()
        await store.encrypted()
        assert await store.hits(KEPT) == 12
    assert (folder / "env-0/spare").stat().st_size


async def test_a_purge_is_confirmed_on_a_disk_that_others_have_filled(small_disk):
    async with disk(small_disk / "disk", 1 << 30, compression="off") as store:
        await store.write(KEPT + GONE)
        with contextlib.suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(8 << 20))
        assert not shutil.disk_usage(small_disk).free
        store.remove(GONE)
        assert await store.sync() is None
        assert not traces(small_disk / "disk", GONE)
        assert await store.hits(KEPT) == 12
