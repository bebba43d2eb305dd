"""Stores in the file format of LMDB 1.0, which earlier releases wrote under LMDB_DEFAULT_LIB_VERSION=1."""

import errno
import os

import lmdb
import pytest

from kvtier.core.errors import SetupError
from kvtier.disk_process.conversion import convert
from tests.chains import chain
from tests.kvtier.store.disk.rig import disk, files_in, save, traces

KEPT, GONE = chain("kept", 6), chain("gone", 6)


@pytest.fixture
async def folder(tmp_path):
    await save(tmp_path / "known", KEPT + GONE, compression="off")
    (tmp_path / "disk").mkdir()
    with (
        lmdb.open(str(tmp_path / "known/env-0"), max_dbs=2) as known,
        lmdb.open(str(tmp_path / "disk/env-0"), max_dbs=2, lib_version=1) as newer,
    ):
        for name in (b"blocks", b"index"):
            source, target = known.open_db(name), newer.open_db(name)
            with known.begin(db=source) as view, newer.begin(db=target, write=True) as change:
                change.cursor().putmulti(view.cursor())
    return tmp_path / "disk"


@pytest.mark.parametrize("secrets", [[], ["a1" * 32]])
async def test_it_opens_whole_and_takes_purges_and_writes(folder, secrets):
    async with disk(folder, secrets=secrets) as store:
        assert await store.hits(KEPT + GONE) == 12
        store.remove(GONE)
        assert await store.sync() is None
        assert not traces(folder, GONE)
        await store.write(later := chain("later", 3))
        assert await store.hits(KEPT + later) == 9
        assert not store.incidents()


async def test_without_room_for_a_copy_it_is_refused_and_stays_as_it_was(folder):
    def fill():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files_in(folder)
    with pytest.raises(SetupError, match=f"cannot convert {folder}.*No space left"):
        convert(folder / "env-0", fill)
    assert files_in(folder) == before
