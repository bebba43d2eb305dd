"""Encryption at rest, with the real disk process."""

import logging
import shutil
import tarfile
from pathlib import Path

import lmdb
import pytest

from kvtier.core.errors import SetupError
from kvtier.disk_process.layout import budget_for
from kvtier.format.encrypted import DiskKey
from tests.chains import chain
from tests.kvtier.store.disk.rig import BLOCK_BYTES, content, disk, files_in, save, stored_bytes, traces
from tests.waiting import until

FIXTURES = Path(__file__).parents[3] / "fixtures"
FIXTURE_BLOCKS = [block for name in ("raw", 1, 2, 4) for block in chain(name, 4)]
OLD, NEW = "a1" * 32, "b2" * 32
BLOCKS = chain("a", 8)


def unpack(fixture, folder):
    with tarfile.open(FIXTURES / fixture / "disk.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "disk"


def gives_nothing(folder, blocks):
    data = b"".join(files_in(folder).values())
    return not traces(folder, blocks) and not any(word in data for word in (b"acme", b"KVTR", b"n" * 16))


def entries(folder):
    """Each stored name's record and row."""
    with lmdb.open(str(folder / "env-0"), max_dbs=2) as env:
        blocks, index = env.open_db(b"blocks"), env.open_db(b"index")
        with env.begin() as view:
            return {name: (record, view.get(name, db=index)) for name, record in view.cursor(blocks)}


def plant(folder, planted):
    with lmdb.open(str(folder / "env-0"), max_dbs=2, map_size=8 << 20) as env:
        databases = env.open_db(b"blocks"), env.open_db(b"index")
        with env.begin(write=True) as change:
            for name, values in planted.items():
                for database, value in zip(databases, values, strict=True):
                    change.put(name, value, db=database)


def stored_name(secret, block):
    return DiskKey(secret).hide(b"n" * 16 + block.key)


async def test_the_stored_fixture_of_format_2_opens_whole(tmp_path):
    """Its chains were written raw, and packed as numbers of each width."""
    secrets = (FIXTURES / "format-2/disk-key").read_text().split()
    async with disk(unpack("format-2", tmp_path), 1 << 20, block_bytes=4096, secrets=secrets) as store:
        assert [store.tier.directory.get(block.key).block for block in FIXTURE_BLOCKS] == FIXTURE_BLOCKS
        assert await store.hits(FIXTURE_BLOCKS) == 16
        assert not any(store.tier.to_encrypt)


@pytest.mark.parametrize(("block_bytes", "compression"), [(512, "off"), (20_000, "on"), (20_480, "off")])
async def test_blocks_come_back_exactly_and_the_files_give_nothing(tmp_path, block_bytes, compression):
    await save(tmp_path, BLOCKS, block_bytes=block_bytes, compression=compression, secrets=[NEW])
    assert gives_nothing(tmp_path, BLOCKS)
    assert (tmp_path / "format.json").read_text() == '{"format": 2}\n'
    async with disk(tmp_path, block_bytes=block_bytes, secrets=[NEW]) as store:
        assert await store.hits(BLOCKS) == 8


async def test_a_purged_record_cannot_be_found_even_with_the_key(tmp_path):
    await save(tmp_path, BLOCKS, secrets=[NEW])
    pieces = [piece[-32:] for name, values in entries(tmp_path).items() for piece in (name, *values)]
    async with disk(tmp_path, secrets=[NEW]) as store:
        store.remove(BLOCKS)
        assert await store.sync() is None
        assert not any(piece in (tmp_path / "env-0/data.mdb").read_bytes() for piece in pieces)


async def test_a_missing_or_wrong_key_is_refused_and_no_file_changes_whatever_the_marker_says(tmp_path):
    await save(tmp_path, BLOCKS, secrets=[OLD])
    (tmp_path / "format.json").write_text('{"format": 1}')
    before = files_in(tmp_path)
    for secrets, reason in (([], "is encrypted; give its key with --disk-key-file"), ([NEW], "not in --disk-key-file")):
        with pytest.raises(SetupError, match=reason):
            await save(tmp_path, [], budget_bytes=16 << 20, secrets=secrets)
        assert files_in(tmp_path) == before


async def test_planted_swapped_and_plain_records_are_misses_whatever_the_marker_says(tmp_path):
    folder, planted = tmp_path / "disk", chain("planted", 2)
    await save(tmp_path / "plain", BLOCKS[:1] + planted[:1])
    await save(tmp_path / "other", planted[1:], secrets=[OLD])
    await save(folder, BLOCKS, secrets=[NEW])
    plain, own, names = entries(tmp_path / "plain"), entries(folder), [stored_name(NEW, block) for block in BLOCKS]
    plant(folder, plain | entries(tmp_path / "other"))
    plant(
        folder,
        {
            names[0]: (plain[b"n" * 16 + BLOCKS[0].key][0], own[names[0]][1]),
            names[1]: (own[names[2]][0], own[names[1]][1]),
            names[2]: (own[names[2]][0], own[names[1]][1]),
            names[3]: own[names[4]],
        },
    )
    (folder / "format.json").write_text('{"format": 1}')
    async with disk(folder, secrets=[NEW, OLD]) as store:
        assert [await store.hits(blocks) for blocks in (BLOCKS[:4], planted, BLOCKS[4:])] == [0, 0, 4]
        assert store.incidents() == {"record_damaged": 7}


async def test_a_format_1_store_is_hit_and_migrated_and_then_takes_no_plain_record(tmp_path):
    folder = unpack("format-1", tmp_path)
    shutil.copytree(folder, tmp_path / "before")
    async with disk(folder, secrets=[NEW]) as store:
        assert await store.hits(FIXTURE_BLOCKS) == 16
        await store.encrypted()
        assert gives_nothing(folder, FIXTURE_BLOCKS)
        assert await store.hits(FIXTURE_BLOCKS) == 16
        store.remove(FIXTURE_BLOCKS[:4])
    shutil.copy(tmp_path / "before/format.json", folder)
    shutil.copytree(tmp_path / "before/env-0", folder / "env-1")
    plant(folder, entries(tmp_path / "before"))
    async with disk(folder, secrets=[NEW]) as store:
        assert [await store.hits(blocks) for blocks in (FIXTURE_BLOCKS[:4], FIXTURE_BLOCKS[4:])] == [0, 12]


async def test_a_drive_that_was_away_at_the_first_start_with_a_key_keeps_its_blocks(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    await save(folders, BLOCKS)
    folders[1].rename(tmp_path / "away")
    async with disk(folders, secrets=[NEW]) as store:
        await store.encrypted()
    shutil.rmtree(folders[1])
    (tmp_path / "away").rename(folders[1])
    async with disk(folders, secrets=[NEW]) as store:
        await store.encrypted()
        assert await store.hits(BLOCKS) == 8
    assert gives_nothing(tmp_path, BLOCKS)


@pytest.mark.parametrize("sibling", ["has blocks", "is new", "is damaged later"])
async def test_an_environment_that_was_left_out_keeps_its_blocks_and_then_the_permits_end(tmp_path, sibling):
    folder, own = tmp_path / "disk", chain("own", 4)
    await save(tmp_path / "late", BLOCKS)
    await save(folder, [] if sibling == "is new" else own)
    (folder / "env-1").write_text("not a folder")
    for _ in range(2):
        async with disk(folder, secrets=[NEW]) as store:
            await until(lambda: store.tier.to_encrypt == [0, 1])
            await store.write(own)
        if sibling == "is damaged later":
            (folder / "env-0/data.mdb").write_bytes(b"")
    (folder / "env-1").unlink()
    (tmp_path / "late/env-0").rename(folder / "env-1")
    async with disk(folder, secrets=[NEW]) as store:
        await store.encrypted()
        assert await store.hits(BLOCKS) == 8
    assert gives_nothing(folder, BLOCKS)
    assert not any(DiskKey(NEW).plain_permit in data for data in files_in(folder).values())


async def test_keys_rotate_without_losing_a_block_its_retention_or_another_models(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    await save(tmp_path, other := chain("other", 4), namespace=b"o" * 16, block_bytes=30_000, secrets=[OLD])
    async with disk(tmp_path, secrets=[OLD]) as store:
        await store.write(BLOCKS)
        store.tier.retentions.keep(store.tier.directory.get(BLOCKS[0].key), 1e10)
        retained = store.tier.retentions.of(BLOCKS[0].key).ends_at
    async with disk(tmp_path, secrets=[NEW, OLD]) as store:
        assert await store.hits(BLOCKS) == 8
        await store.encrypted()
        assert "this worker no longer needs the key file's later lines" in caplog.text
        assert DiskKey(OLD).id not in (tmp_path / "env-0/data.mdb").read_bytes()
    async with disk(tmp_path, secrets=[NEW]) as store:
        assert await store.hits(BLOCKS) == 8
        assert store.tier.retentions.of(BLOCKS[0].key).ends_at >= retained
    async with disk(tmp_path, namespace=b"o" * 16, block_bytes=30_000, secrets=[NEW]) as store:
        assert await store.hits(other) == 4


async def test_a_migration_survives_kills_a_rotation_and_traffic(tmp_path):
    size, blocks = 1 << 18, [block for name in range(4) for block in chain(name, 20)]
    options = {"budget_bytes": budget_for(90, size), "block_bytes": size, "compression": "off"}
    await save(tmp_path, blocks, **options)
    async with disk(tmp_path, secrets=[OLD], **options) as store:
        await until(lambda: sum(store.tier.to_encrypt) < 80)
        store.process().kill()
    async with disk(tmp_path, secrets=[NEW, OLD], **options) as store:
        store.remove(blocks[:10])
        await store.write(later := chain("later", 10))
        while any(store.tier.to_encrypt):
            assert await store.hits(blocks[10::7]) == len(blocks[10::7])
    async with disk(tmp_path, secrets=[NEW], **options) as store:
        assert [await store.hits(some) for some in (blocks[:10], blocks[10:], later)] == [0, 70, 10]
    assert gives_nothing(tmp_path, blocks[::16])
    assert stored_bytes(tmp_path) <= options["budget_bytes"]


async def test_a_store_is_migrated_on_a_disk_where_it_cannot_grow(tmp_path):
    await save(tmp_path, blocks := chain("a", 16), compression="off")
    before_bytes = stored_bytes(tmp_path)
    async with disk(tmp_path, reserve_bytes=1 << 60, secrets=[NEW]) as store:
        await store.encrypted()
        assert await store.hits(blocks) >= 14
    assert gives_nothing(tmp_path, blocks)
    assert stored_bytes(tmp_path) < before_bytes + 4 * BLOCK_BYTES


async def test_a_damaged_plain_record_does_not_come_out_of_a_migration_authentic(tmp_path):
    await save(tmp_path, BLOCKS, compression="off")
    path = tmp_path / "env-0/data.mdb"
    path.write_bytes(path.read_bytes().replace(content(BLOCKS[7])[:64], bytes(64)))
    async with disk(tmp_path, secrets=[NEW]) as store:
        await store.encrypted()
        assert await store.hits(BLOCKS) == 7


async def test_a_damaged_list_of_keys_costs_no_block_and_still_tells_a_wrong_key(tmp_path):
    await save(tmp_path, BLOCKS, secrets=[OLD])
    with lmdb.open(str(tmp_path / "env-0"), max_dbs=2) as env, env.begin(write=True) as change:
        change.put(b"keys", change.get(b"keys").replace(DiskKey(OLD).id, bytes(8)))
    with pytest.raises(SetupError, match="not in --disk-key-file"):
        await save(tmp_path, [], secrets=[NEW])
    async with disk(tmp_path, secrets=[NEW, OLD]) as store:
        assert await store.hits(BLOCKS) == 8
