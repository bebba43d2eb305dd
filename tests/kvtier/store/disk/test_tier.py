"""The disk tier with its real process and real LMDB."""

import random
import tarfile
from pathlib import Path

import pytest

from kvtier.cache.directory import Lease
from kvtier.core.errors import SetupError
from kvtier.disk_process.environment import Environment
from kvtier.disk_process.layout import DiskLayout, budget_for
from kvtier.format.index_row import Stored
from kvtier_tools.probes import folders as tiers_folders
from tests.chains import chain
from tests.kvtier.store.disk.rig import BLOCK_BYTES, content, disk, save, stored_bytes
from tests.waiting import until


async def test_the_stored_fixture_of_format_1_opens_whole(tmp_path):
    """Its chains were written raw, and packed as numbers of each width."""
    with tarfile.open(Path(__file__).parents[3] / "fixtures/format-1/disk.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    async with disk(tmp_path / "disk") as store:
        for block in [block for name in ("raw", 1, 2, 4) for block in chain(name, 4)]:
            assert store.tier.directory.get(block.key).block == block
            assert await store.read(block) == content(block)


@pytest.mark.parametrize("block_bytes", [512, 20_000, 20_480])
@pytest.mark.parametrize("compression", ["on", "off", "auto"])
async def test_blocks_come_back_exactly_from_the_page_cache_and_from_the_drive(tmp_path, block_bytes, compression):
    await save(tmp_path, blocks := chain("a", 12), block_bytes=block_bytes, compression=compression)
    for _ in range(2):
        async with disk(tmp_path, block_bytes=block_bytes) as store:
            assert await store.hits(blocks) == 12
        tiers_folders.drop_page_cache([tmp_path])


async def test_large_blocks_leave_no_second_copy_in_the_page_cache(tmp_path):
    size = 1 << 19
    async with disk(tmp_path, budget_for(20, size), block_bytes=size, compression="off") as store:
        await store.write(blocks := chain("a", 8))
        (path,) = tmp_path.rglob("data.mdb")
        with path.open("rb") as file:
            cached_bytes = tiers_folders._cached_bytes(file.fileno(), path.stat().st_size)
        assert await store.hits(blocks) == 8
    if tiers_folders.drop_page_cache([tmp_path]) > 0.5:
        pytest.skip("this file system keeps its files in memory")
    assert cached_bytes < 4 * size


async def test_compression_adds_capacity(tmp_path):
    held = {}
    for compression in ("on", "off"):
        async with disk(tmp_path / compression, budget_for(40, BLOCK_BYTES), compression=compression) as store:
            for name in range(20):
                await store.write(chain(name, 4))
            held[compression] = len(store.tier.directory)
    assert held["off"] == 40 and held["on"] > 44


async def test_a_chain_is_striped_over_the_folders_and_survives_their_reordering(tmp_path):
    folders, blocks = [tmp_path / name for name in "abc"], chain("a", 30)
    async with disk(folders, 64 << 20) as store:
        await store.write(blocks)
        places = [store.tier.directory.get(block.key).slot for block in blocks]
    assert [place % 3 for place in places] == [0, 1, 2] * 10 and len(set(places)) == 3
    async with disk([*folders[::-1], tmp_path / "d"], 64 << 20) as store:
        assert await store.hits(blocks) == 30


async def test_a_folder_serves_one_worker_at_a_time(tmp_path):
    async with disk(tmp_path):
        with pytest.raises(SetupError, match="in use by another worker"):
            await save(tmp_path, [])


async def test_a_store_too_large_for_one_step_is_listed_and_withdrawn_whole(tmp_path):
    blocks = [block for name in range(400) for block in chain(name, 100)]
    environment = Environment(tmp_path / "env-0", 1 << 30)
    environment.open()
    environment.put(lambda: [(Stored(block, b"n" * 16, 100), b"x") for block in blocks])
    environment.close()
    async with disk(tmp_path, 1 << 30) as store:
        assert store.advertised() == {block.key for block in blocks}
        store.process().kill()
        await until(lambda: not store.advertised())
        await until(lambda: store.tier.is_open)
        assert len(store.advertised()) == len(blocks)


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
    assert stored_bytes(tmp_path) <= budget_bytes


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
        assert store.incidents() == {"foreign_blocks": 8}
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
        await until(lambda: store.tier.space.environments.writable)
        await store.write(later := chain("b", 4))
        assert await store.hits(later) == 4
        assert store.incidents() == {"budget_lowered": 1}


def test_a_sound_file_never_passes_for_truncated_after_bulk_deletes(tmp_path):
    rng = random.Random(0)
    for trial in range(40):
        blocks = chain(trial, rng.randint(200, 1500))
        environment = Environment(tmp_path / str(trial), 64 << 20)
        environment.open()
        environment.put(lambda blocks=blocks: [(Stored(block, b"n", 1), bytes(300)) for block in blocks])
        kept = len(blocks)
        for _ in range(3):
            gone = rng.randrange(kept)
            environment.delete([b"n" + block.key for block in blocks[kept - gone : kept]])
            kept -= gone
            environment.close()
            environment.open()
            assert len(list(environment.scan(print))) == kept
        environment.close()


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
