"""Damaged files, and disks that are full, read-only or hung, with the real disk process."""

import contextlib
import mmap
import os
import random
import signal
import subprocess

import lmdb
import pytest

from kvtier.core.errors import SetupError
from kvtier.store.disk.recovery import Recovery
from tests.chains import chain
from tests.kvtier.store.disk.rig import content, disk, files_in, save, stored_bytes
from tests.waiting import until

BUDGET = 16 << 20  # four environments
CHAINS = [chain(name, 8) for name in range(4)]
ALL = [block for blocks in CHAINS for block in blocks]
PAGE = mmap.PAGESIZE


@pytest.fixture
async def filled(tmp_path):
    """One chain in each environment."""
    async with disk(tmp_path, BUDGET) as store:
        for blocks in CHAINS:
            await store.write(blocks)
        assert [store.tier.directory.get(blocks[-1].key).slot for blocks in CHAINS] == [0, 1, 2, 3]
    return tmp_path


def rewrite(path, change):
    data = change(path.read_bytes())
    with path.open("r+b") as file:
        file.write(data)


def zero_pages(path, wanted):
    def change(data):
        pages = [data[start : start + PAGE] for start in range(0, len(data), PAGE)]
        return b"".join(bytes(PAGE) if wanted(page) else page for page in pages)

    rewrite(path, change)


def log_lines(caplog):
    return [
        record.getMessage().partition(":")[0] for record in caplog.records if record.name == "kvtier.core.incidents"
    ]


async def test_a_flipped_value_is_a_miss_once_and_its_neighbours_still_hit(filled, caplog):
    rewrite(filled / "env-0/data.mdb", lambda data: data.replace(content(ALL[7])[:64], bytes(64)))
    async with disk(filled, BUDGET) as store:
        assert [await store.hits(ALL) for _ in range(2)] == [31, 31]
        assert store.advertised() == {block.key for block in ALL if block != ALL[7]}
        assert store.incidents() == {"record_damaged": 1}
    assert log_lines(caplog) == ["record_damaged"]


@pytest.mark.parametrize("database", [b"blocks", b"index"])
async def test_a_record_or_row_under_the_wrong_key_is_dropped_alone(filled, database):
    with lmdb.open(str(filled / "env-0"), max_dbs=2) as env, env.begin(env.open_db(database), write=True) as change:
        change.put(b"n" * 16 + ALL[7].key, change.get(b"n" * 16 + ALL[3].key))
    async with disk(filled, BUDGET) as store:
        assert await store.hits(ALL) == 31
        assert store.incidents() == {"record_damaged": 1}


DAMAGE = {
    "cut to nothing": lambda path: os.truncate(path, 0),
    "cut in its header": lambda path: os.truncate(path, 100),
    "cut in its pages": lambda path: os.truncate(path, 5 * PAGE),
    "zeroed": lambda path: zero_pages(path, lambda page: True),
    "zeroed leaves": lambda path: zero_pages(path, lambda page: page.count(b"n" * 16) > 1),
    "a page size of 0": lambda path: rewrite(path, lambda data: data.replace(data[32:46], data[32:40] + bytes(6), 2)),
}


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
async def test_only_the_damaged_environment_is_emptied_and_it_works_again(filled, damage, running, caplog):
    async with contextlib.AsyncExitStack() as stack:
        if running:
            store = await stack.enter_async_context(disk(filled, BUDGET))
        DAMAGE[damage](filled / "env-1/data.mdb")
        if running:
            await store.hits(CHAINS[1])
            await stack.aclose()
        store = await stack.enter_async_context(disk(filled, BUDGET))
        assert [await store.hits(blocks) for blocks in CHAINS] == [8, 0, 8, 8]
        await store.write(CHAINS[1])
        assert await store.hits(ALL) == 32
    assert log_lines(caplog).count("environment_damaged") == 1
    assert stored_bytes(filled) <= BUDGET


async def test_a_file_truncated_under_the_running_process_is_withdrawn_from_the_catalog(filled):
    async with disk(filled, BUDGET) as store:
        os.truncate(filled / "env-1/data.mdb", 2 * PAGE)
        assert await store.read(CHAINS[1][0]) is None
        await until(lambda: store.tier.is_open and "environment_damaged" in store.incidents())
        assert store.advertised() == {block.key for block in ALL if block not in CHAINS[1]}


@pytest.mark.parametrize("seed", range(6))
async def test_flipped_bytes_in_lmdbs_own_pages_never_give_wrong_bytes_or_a_crash_loop(filled, seed):
    rng = random.Random(seed)

    def flip(data):
        data = bytearray(data)
        own = [
            start
            for start in range(0, len(data), PAGE)
            if data[start : start + 8] == (start // PAGE).to_bytes(8, "little")
        ]
        for start in rng.sample(own, len(own) // 3):
            data[start + rng.choice([rng.randrange(160), PAGE - 1 - rng.randrange(500)])] ^= 1 << rng.randrange(8)
        return data

    rewrite(filled / "env-1/data.mdb", flip)
    async with disk(filled, BUDGET) as store:
        for name in range(8):
            await until(lambda: store.tier.is_open)
            await store.hits(ALL)
            await store.write(chain(f"later {name}", 8))
        await until(lambda: store.tier.is_open)
        assert [await store.hits(CHAINS[index]) for index in (0, 2, 3)] == [8, 8, 8]
        assert store.incidents().get("disk_crashed", 0) <= 3


@pytest.mark.parametrize("marker", [b'{"format": 2', bytes(14), b"", b"[]", b'{"format": 0}', b'{"format": 1.5}'])
async def test_an_unreadable_format_marker_is_refused_and_nothing_is_changed(tmp_path, marker):
    (tmp_path / "format.json").write_bytes(marker)
    before = files_in(tmp_path)
    with pytest.raises(SetupError, match=r"cannot tell the disk tier's format from .*format\.json"):
        await save(tmp_path, [])
    assert files_in(tmp_path) == before


async def test_a_deleted_format_marker_costs_no_block(filled):
    (filled / "format.json").unlink()
    async with disk(filled, BUDGET) as store:
        assert await store.hits(ALL) == 32
    assert (filled / "format.json").read_text() == '{"format": 1}\n'


async def test_after_each_kill_what_was_committed_is_still_hit(filled):
    async with disk(filled, BUDGET) as store:
        for kills in range(1, 7):
            store.process().kill()
            await until(lambda kills=kills: store.incidents() == {"disk_crashed": kills} and store.tier.is_open)
            assert await store.hits(ALL) == 32


async def test_a_read_that_hangs_is_a_miss_and_no_block_is_lost(filled):
    async with disk(filled, BUDGET, hung_s=2) as store:
        store.process().suspend()
        assert await store.read(ALL[0]) is None
        assert store.host.available == 32
        await until(lambda: store.tier.is_open)
        assert await store.hits(ALL) == 32
        assert store.incidents() == {"disk_hung": 1}


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


async def test_on_a_full_disk_new_blocks_replace_old_ones(small_disk, caplog):
    async with disk(small_disk, BUDGET) as store:
        for name in range(60):
            await store.write(newest := chain(name, 4))
        assert await store.hits(newest) == 4
        assert len(store.tier.directory) >= 16
        assert set(store.incidents()) == {"disk_full"}
    assert log_lines(caplog) == ["disk_full"]
    with contextlib.suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    async with disk(small_disk, BUDGET) as store:
        assert await store.hits(newest) == 4


async def test_a_read_only_disk_serves_what_it_has(small_disk, caplog):
    await save(small_disk, CHAINS[0])
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    async with disk(small_disk) as store:
        await store.write(CHAINS[1])
        assert [await store.hits(blocks) for blocks in CHAINS[:2]] == [8, 0]
    assert log_lines(caplog) == ["disk_unwritable"]


async def test_writes_that_fail_are_paused_and_tried_again_later(filled):
    async with disk(filled, BUDGET) as store:
        limits = store.process().rlimit(1)  # RLIMIT_FSIZE
        store.process().rlimit(1, (1, limits[1]))
        for name in range(6):
            await store.write(later := chain(f"later {name}", 4))
        assert await store.hits(ALL + later) == 32
        assert store.incidents() == {"disk_unwritable": 4}
        store.process().rlimit(1, limits)
        store.tier.advance(60, 0)
        await store.write(later)
        assert await store.hits(later) == 4


def test_a_crash_with_several_suspects_is_narrowed_down_before_any_file_is_emptied():
    recovery = Recovery()
    for now in (0, 1):
        recovery.died(-signal.SIGSEGV, {1, 2}, now)
    assert (recovery.careful, recovery.damaged) == (True, [])
    recovery.died(-signal.SIGSEGV, {2}, 2)
    assert (recovery.careful, recovery.damaged, recovery.left_out) == (False, [2], [])
    recovery.died(-signal.SIGSEGV, {2}, 3)
    assert recovery.left_out == [2]


def test_a_process_that_keeps_failing_is_restarted_ever_more_slowly_and_a_second_hang_leaves_a_file_out():
    recovery = Recovery()
    for now in range(30):
        recovery.opened(now)
        recovery.served()
        recovery.died(1, {0}, now)
    assert (recovery.delay_s, recovery.damaged) == (300, [])
    for now, left_out in ((100, []), (200, [3])):
        recovery.hung({3}, now)
        assert recovery.left_out == left_out
