"""Data-parallel replicas, as far as they need no vLLM."""

import re
import shutil

import pytest

from kvtier.config.sizes import Size
from kvtier.core.errors import SetupError
from kvtier.core.purge_target import EVERYTHING
from kvtier.store import messages as tiers
from kvtier_workers.service.tiers.stored_layout import save_share
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm.old_stores import has_old_layout, lay_out_alike
from kvtier_workers.vllm.standalone.replicas import Replicas
from kvtier_workers.vllm.worker.arguments import resolve
from kvtier_workers.vllm.worker.replicas import replica_count, replica_devices, replica_settings


def worker(words, **settings):
    return resolve(WorkerSettings(engine="vllm", vllm_args=words, **settings))


def test_each_replica_is_a_worker_with_its_own_ports_and_folders_and_its_share_of_each_budget(tmp_path):
    sizes = {"host_cache": "4GiB", "disk_cache": 0, "device_cache": "1000tokens", "disk_writes_per_day": "2TB"}
    given = worker("--data_parallel_size=2", name="w", data_dir=tmp_path, disk_dirs=[tmp_path / "nvme"], **sizes)
    first, second = replica_settings(given, 29000)
    assert [(one.name, one.grpc_port, one.peer_port) for one in (first, second)] == [
        ("w-0", 50061, 0),
        ("w-1", 50062, 0),
    ]
    assert (first.data_dir, first.disk_dirs) == (given.data_dir, given.disk_dirs)
    assert (second.data_dir, second.disk_dirs) == (tmp_path / "replica-1", [tmp_path / "nvme" / "replica-1"])
    assert second.worker_token_path() == given.worker_token_path()
    assert (second.host_cache, second.disk_cache, second.device_cache) == (Size(2 << 30), Size(0), Size(500, True))
    assert (second.disk_writes_per_day, second.local_workers, replica_count(second)) == (Size(10**12), 2, 1)
    assert "block_size" not in second.model_fields_set


def store_a_block(folder):
    (folder / "env-0").mkdir(parents=True)
    (folder / "env-0" / "data.mdb").write_bytes(b"a block")


def test_all_replicas_have_the_layout_of_the_firsts_disk_tier(tmp_path):
    def are_old(version):
        plans = replica_settings(worker("-dp 3", data_dir=tmp_path), 29000)
        lay_out_alike(plans[0], plans[1:])
        return {has_old_layout(plan, version) for plan in plans}

    store_a_block(tmp_path / "disk")
    assert [are_old("0.36.0"), are_old("0.36.0"), are_old("0.37.0")] == [{True}, {True}, {False}]
    shutil.rmtree(tmp_path / "disk")
    assert are_old("0.36.0") == {False}


def test_a_disk_tier_that_our_own_engine_has_written_is_not_old(tmp_path):
    save_share(tmp_path, 1 << 20)
    store_a_block(tmp_path / "disk")
    assert not has_old_layout(worker("", data_dir=tmp_path), "0.36.0")


@pytest.mark.parametrize("damage", [b"", b"{}", b'{"old_layout_for": "\xff"}'])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_damaged_marker_is_mended_from_another_folder_and_never_makes_a_tier_old(tmp_path, damage, is_old):
    settings = worker("", data_dir=tmp_path, disk_dirs=(folders := [tmp_path / "a", tmp_path / "b"]))
    if not is_old:
        has_old_layout(settings, "0.36.0")
    store_a_block(folders[1])
    for damaged in ([], folders[:1], folders[1:], folders):
        for folder in damaged:
            (folder / "vllm.json").write_bytes(damage)
        assert has_old_layout(settings, "0.36.0") == (is_old and damaged != folders)


def test_replicas_take_the_visible_gpus_in_order():
    settings = worker("-dp 2 -tp 2")
    assert replica_devices(settings, None) == ["0,1", "2,3"]
    assert replica_devices(settings, "7, 5,GPU-a,1,2") == ["7,5", "GPU-a,1"]
    with pytest.raises(SetupError, match="2 replicas need 4 GPUs, but CUDA_VISIBLE_DEVICES has 3"):
        replica_devices(settings, "0,1,2")


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        ("-dp 0", {}, "--data-parallel-size is '0'; give a number from 1"),
        ("-dp", {}, "--data-parallel-size is ''"),
        ("-dp 4 -dpl 2", {}, "-dpl cannot be used in a worker"),
        ("-dp 2 --device-ids 0,1", {}, "set CUDA_VISIBLE_DEVICES"),
        ("-dp 2", {"peer_port": 50062}, "2 replicas take 2 ports in a row"),
        ("-dp 2", {"grpc_port": 65535}, "2 replicas take 2 ports in a row"),
    ],
)
def test_replicas_that_cannot_work_are_refused(words, settings, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        replica_settings(worker(words, **settings), 29000)


def test_a_replica_neither_loads_nor_saves_until_it_has_answered_a_purge():
    at_store, heard, late = [], [], []
    replicas = Replicas(lambda message, _: at_store.append(message), shared=True)
    replica, purge = replicas.join(heard.append), tiers.Purge(3, EVERYTHING)
    replicas.from_store(purge)
    replicas.join(late.append)
    for message in (tiers.Offer(0, [], [], 0.0), tiers.Fetch(1, [], 0.0)):
        replicas.from_replica(replica, message)
    assert (at_store, late) == ([tiers.Done(3, 0)], [purge])
    assert heard == [purge, tiers.Grant(0, None, [], [], last=True), tiers.Found(1, None, [], [], [], last=True)]
    for message in (tiers.Done(3, 9), tiers.Offer(2, [], [], 0.0)):
        replicas.from_replica(replica, message)
    replicas.from_store(tiers.Grant(at_store[-1].offer_id, 5, [], [], last=True))
    assert heard[-1] == tiers.Grant(2, 5, [], [], last=True) and replica.busy
    replicas.from_replica(replica, tiers.Release(5))
    assert at_store[-1] == tiers.Release(5) and not replica.busy
