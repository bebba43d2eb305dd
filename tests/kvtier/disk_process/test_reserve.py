from tests.chains import chain
from tests.kvtier.store.disk.rig import disk, save, stored_bytes

BUDGET_BYTES = 5 << 19
MORE_THAN_ANY_DISK = 1 << 60


async def test_at_the_reserve_the_files_stop_growing_and_new_blocks_replace_old_ones(tmp_path):
    await save(tmp_path, old := chain(0, 40), budget_bytes=BUDGET_BYTES, compression="off")
    before_bytes = stored_bytes(tmp_path)
    async with disk(tmp_path, BUDGET_BYTES, compression="off", reserve_bytes=MORE_THAN_ANY_DISK) as store:
        assert await store.hits(old) == 40
        new = [block for seed in range(1, 101) for block in chain(seed, 1)]
        for block in new:
            await store.write([block])
        assert await store.hits(new[-30:]) >= 25
        assert set(store.incidents()) == {"disk_full"}
    assert stored_bytes(tmp_path) < 1.1 * before_bytes  # deletes may take a few pages
