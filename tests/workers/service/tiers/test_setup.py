"""From a worker's settings to its running tiers, with the real disk process."""

import contextlib
import os
import shutil

import pytest

from kvtier.core.errors import SetupError
from kvtier.runtime.host_memory import create_host_file
from kvtier_workers.messages import CacheSpec
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.service.tiers.setup import TierSetup
from kvtier_workers.settings import WorkerSettings
from tests.chains import chain
from tests.kvtier.store.disk.rig import BLOCK_BYTES, save
from tests.waiting import until

MODEL = CacheSpec(b"", b"n" * 16, "", BLOCK_BYTES, 2, 8, 8192)


@contextlib.asynccontextmanager
async def running(data_dir, **given):
    settings = WorkerSettings.model_validate({"data_dir": data_dir, "host_cache": "1MiB", "disk_cache": "8MiB"} | given)
    fd = create_host_file()
    try:
        setup = TierSetup("test", settings, MODEL, Budgets.allocate(settings, MODEL, fd), fd, fd)
        async with setup.running(lambda _: None, lambda: None) as (tiers, *_):
            yield tiers
    finally:
        os.close(fd)


@pytest.mark.parametrize("change", ["off", "moved"])
async def test_a_purge_is_not_confirmed_while_an_earlier_runs_files_lie_unused(tmp_path, change):
    await save(tmp_path / "disk", chain("a", 3))
    given = {"disk_cache": "0"} if change == "off" else {"disk_dirs": [tmp_path / "other"]}
    async with running(tmp_path, **given) as tiers:
        problem = await tiers.run(tiers.store.tiers.disk.sync())
        assert problem.startswith(f"{tmp_path}/disk holds the disk tier of an earlier run; delete")
        shutil.rmtree(tmp_path / "disk")
        assert await tiers.run(tiers.store.tiers.disk.sync()) is None


async def test_a_tier_reports_when_it_is_encrypted_and_is_then_refused_without_its_key(tmp_path):
    (tmp_path / "key").write_text("k" * 32 + "\n")
    await save(tmp_path / "disk", chain("a", 3))
    async with running(tmp_path, disk_key_file=tmp_path / "key") as tiers:
        await until(lambda: not (disk := tiers.stats().tiers[-1]).blocks_to_encrypt and disk.used_blocks == 3)
        assert tiers.stats().tiers[-1].HasField("blocks_to_encrypt")
    with pytest.raises(SetupError, match="give its key with --disk-key-file"):
        async with running(tmp_path):
            pass
