"""What is settled while vLLM builds its config. No executor exists then, so no weights have been read."""

import re
from unittest import mock

import pytest
from vllm.config import DeviceConfig
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from kvtier.core.errors import SetupError
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm.worker import launch, token_pool
from kvtier_workers.vllm.worker.arguments import resolve
from kvtier_workers.vllm.worker.replicas import replica_settings
from tests import tiny
from tests.with_vllm.layers import BLOCK
from tests.with_vllm.rig import Ranks, make_config, running


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"load_format": "sharded_state"}, "weights from 'sharded_state'"),
        ({}, {"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"}, "under the scheduler"),
        ({}, {"runner": "pooling"}, "no causal, decoder-only language model"),
        ({}, {"role": "kv_consumer"}, 'kv_role must be "kv_both"'),
        ({"host_cach": "1GiB"}, {}, "did you mean host_cache?"),
        ({"disk_key_file": "/nowhere"}, {}, "cannot read the disk key file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_standalone_vllm_is_refused_as_its_config_is_built(tiny_model, options, arguments, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        make_config(tiny_model, options, **arguments)


@pytest.fixture
def configured(tiny_model, tmp_path):
    def configured(words="", model=tiny_model, replica=None, **settings):
        settings = WorkerSettings(engine="vllm", data_dir=tmp_path, vllm_args=f"--enforce-eager {words}", **settings)
        settings = resolve(settings)
        if replica is not None:
            settings = replica_settings(settings, 29000)[replica]
        settings = WorkerSettings.model_validate_json(settings.model_dump_json(exclude_unset=True))
        return launch.Launch(settings, model, "socket", "pool").config

    cpu = DeviceConfig(device="cpu")
    with (
        mock.patch("vllm.engine.arg_utils.DeviceConfig", return_value=cpu),
        mock.patch("vllm.config.device.DeviceConfig.__post_init__", lambda config: vars(config).update(vars(cpu))),
    ):
        yield configured


def given_size(config):
    return config.cache_config.block_size if config.cache_config.user_specified_block_size else None


def store_a_block(folder):
    (folder / "disk" / "env-0").mkdir(parents=True)
    (folder / "disk" / "env-0" / "data.mdb").write_bytes(b"a block")


def test_a_worker_leaves_the_block_size_to_vllm_unless_it_is_given(configured, tmp_path):
    assert given_size(configured()) is None
    store_a_block(tmp_path)
    assert given_size(configured()) is None
    assert [given_size(configured(block_size=32)), given_size(configured("--block-size 64"))] == [32, 64]


def test_a_disk_tier_of_the_last_release_keeps_its_block_size_for_as_long_as_vllm_can_read_it(configured, tmp_path):
    store_a_block(tmp_path)
    assert [given_size(configured()), given_size(configured(block_size=64))] == [32, 64]
    with mock.patch.object(launch, "installed_version", return_value="99.0"):
        assert given_size(configured()) is None
    assert given_size(configured()) == 32
    assert given_size(configured("-pp 2 --distributed-executor-backend mp")) is None  # it was refused then


def test_a_replica_is_a_vllm_of_its_own_unless_its_experts_are_spread(configured, tmp_path):
    moe = tiny.save_model(tmp_path / "moe", model_type="mixtral")
    dense, spread = (configured("-dp 2", replica=1, **more).parallel_config for more in ({}, {"model": moe}))
    assert (dense.data_parallel_size, dense.data_parallel_rank) == (1, 0)
    assert (spread.data_parallel_size, spread.data_parallel_size_local, spread.data_parallel_rank) == (2, 1, 1)
    assert (spread.data_parallel_master_ip, spread.data_parallel_rpc_port) == ("127.0.0.1", 29000)


def test_a_pool_in_tokens_has_blocks_of_the_size_that_the_ranks_chose(configured, tiny_model, tmp_path):
    config = configured("--distributed-executor-backend uni", device_cache="300tokens")
    assert issubclass(token_pool.sized_executor(config, 300), UniProcExecutor)

    class Choosing(token_pool.SizedInTokens, Ranks):
        def collective_rpc(self, method, *arguments, **more):
            return [BLOCK] if callable(method) else super().collective_rpc(method, *arguments, **more)

    config = make_config(tiny_model, {"data_dir": str(tmp_path), "disk_cache": 0})
    with mock.patch.object(token_pool, "_pool_tokens", return_value=300), running(config, kind=Choosing) as rig:
        assert rig.pool.num_gpu_blocks - 1 == 19
