"""Pipeline stages, data-parallel replicas and MLA, in a standalone vLLM whose ranks check every byte."""

import contextlib
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

from kvtier.core.errors import SetupError
from kvtier_workers import messages as m
from kvtier_workers.vllm.rank.shard_copies import DirectCopies
from tests import tiny
from tests.e2e.running import all_gone, part
from tests.waiting import wait_for
from tests.with_vllm import worker_rig
from tests.with_vllm.layers import BLOCK, FULL, HYBRIDS
from tests.with_vllm.lockstep.forks import all_tiers, tiers_process
from tests.with_vllm.lockstep.link import paused
from tests.with_vllm.parallel.rigs import (
    Latent,
    Stages,
    damage,
    replica_config,
    running_replicas,
    settle_all,
    strain,
)
from tests.with_vllm.rig import make_config, running

PROMPT = tiny.random_tokens(6 * BLOCK + 5, seed=1)
MLA = [Latent(head_size=16)] * 3
MIXED = [Latent(head_size=16), Latent(head_size=8), FULL] * 2  # as with an indexer, and a draft with plain attention
PAGE_BYTES = BLOCK * 128
SETUPS = {
    "pipeline with groups": {"pp": 2, "layers": HYBRIDS["window"], "slots": 40},
    "mixed mla in a pipeline": {"pp": 2, "tp": 2, "layers": MIXED, "async_scheduling": True},
    "replicas with mla": {"dp": 2, "tp": 3, "layers": MLA, "async_scheduling": True, "slots": 16},
}


@pytest.fixture
def start(tiny_model, tmp_path):
    """Returns the replicas. The next call restarts them, on the same data folder."""
    with contextlib.ExitStack() as stack:

        def configure(dp=1, pp=1, tp=1, model=tiny_model, tiers=None, **arguments):
            options = {"data_dir": str(tmp_path / "data"), "host_cache": "2048tokens", "disk_cache": "64MiB"}
            options |= {"load_policy": "always", "disk_compression": "off"} | (tiers or {})
            sizes = {"data_parallel_size": dp, "pipeline_parallel_size": pp, "tensor_parallel_size": 1}
            config = make_config(model, options, distributed_executor_backend=Stages, **sizes, **arguments)
            config.parallel_config.tensor_parallel_size, config.parallel_config.world_size = tp, pp * tp
            return config

        def start(layers=(FULL,) * 3, **arguments):
            stack.close()
            return stack.enter_context(running_replicas(configure(**arguments), layers=layers))

        start.stop, start.configure = stack.close, configure
        yield start


def link(rig):
    return rig.scheduler.connector._link


def host_bytes(rig):
    return os.fstat(link(rig)._host_fd).st_size


@pytest.mark.parametrize("name", SETUPS)
def test_no_rank_sees_wrong_kv_under_preemptions_aborts_and_a_failed_load(start, tmp_path, name):
    setup = {"slots": 20, "tiers": {"host_cache": "256tokens"}} | SETUPS[name]
    rigs = start(**setup)
    calls = strain(rigs, seed=len(name))
    if "mixed" in name:  # in each stage: two common layers, and a plain one for each rank
        assert link(rigs[0])._model.block_bytes == 2 * (PAGE_BYTES * 3 // 4 + 2 * PAGE_BYTES)
    assert any(call.request.num_preemptions for call in calls)
    assert sum(call.first_start or 0 for call in calls) > sum(call.prompt_tokens for call in calls) / 8
    prompts = [tiny.random_tokens(6 * BLOCK + 5, seed) for seed in (50, 51)]
    _, spoilt = [rigs[0].add(prompt) for prompt in prompts]
    rigs[0].settle()
    start.stop()
    if has_groups := "groups" in name:  # the first layer is a window, of which only the end is stored
        damage(tmp_path, spoilt, 5)
    else:
        damage(tmp_path, spoilt, 3)
    rig = start(**setup)[-1]
    assert [rig.run(prompt) for prompt in prompts] == [6 * BLOCK, 0 if has_groups else 3 * BLOCK]


def test_mla_is_stored_once_and_serves_any_number_of_shards(start):
    (rig,) = start(tp=2, layers=MLA)
    with mock.patch.object(DirectCopies, "save", autospec=True, side_effect=DirectCopies.save) as save:
        rig.run(PROMPT)
    saved = {}
    for copies, host_slots, _ in (call.args for call in save.call_args_list):
        saved[copies] = saved.get(copies, 0) + len(host_slots)
    assert list(saved.values()) == [3, 3]
    shared_bytes = link(rig)._model.block_bytes
    (rig,) = start(tp=1, layers=MLA)
    assert (rig.run(PROMPT), link(rig)._model.block_bytes) == (6 * BLOCK, shared_bytes)


def test_a_disk_tier_with_a_copy_of_mla_for_each_rank_still_hits_until_it_is_emptied(start, tmp_path):
    with mock.patch("kvtier_workers.vllm.connector.has_old_layout", return_value=True):  # which leaves no marker
        (rig,) = start(tp=2, layers=MLA)
    old_bytes = link(rig)._model.block_bytes
    rig.run(PROMPT)
    (tmp_path / "data" / "disk-layout.json").unlink()
    assert [start(tp=2, layers=MLA)[0].run(PROMPT) for _ in range(2)] == [6 * BLOCK] * 2
    start.stop()
    shutil.rmtree(tmp_path / "data" / "disk")
    assert link(start(tp=2, layers=MLA)[0])._model.block_bytes == old_bytes // 2


def test_replicas_share_one_budget_and_each_others_prefixes_whatever_their_number(start):
    first, second = start(dp=2, tiers={"disk_cache": 0, "host_cache": "128tokens"})
    assert first.run(PROMPT) == 0
    assert second.run(PROMPT) == 6 * BLOCK
    assert os.path.sameopenfile(link(first)._host_fd, link(second)._host_fd)
    assert host_bytes(first) == 128 // BLOCK * 3 * PAGE_BYTES
    start(dp=2)[1].run(PROMPT)
    processes = [tiers_process(), *tiers_process().children()]
    assert start(dp=3)[2].run(PROMPT) == 6 * BLOCK
    assert all_gone(processes)


def test_an_auto_host_tier_is_sized_for_the_pools_of_all_replicas(start):
    rig, _ = start(dp=2, slots=100, tiers={"host_cache": "auto", "disk_cache": 0})
    assert host_bytes(rig) == 2 * 200 * 3 * PAGE_BYTES


@pytest.mark.spawns_tiers
def test_a_reset_through_one_replica_reaches_one_that_sleeps(start):
    first, second = start(dp=2)
    second.run(PROMPT)
    assert first.scheduler.reset_prefix_cache(reset_connector=True)
    assert second.run(PROMPT[:50]) == 0
    assert first.run(PROMPT) == 3 * BLOCK


def test_a_reset_does_not_wait_for_a_replica_that_cannot_step_without_it_and_is_final(start, tmp_path):
    model = tiny.save_model(tmp_path / "moe", model_type="mixtral")
    first, second = start(dp=2, model=model)
    assert second.core.vllm_config.parallel_config.data_parallel_size == 2
    call = second.add(PROMPT, new_tokens=40)
    second.step()
    half = second.scheduler.connector.scheduler_half
    wait_for(lambda: half.needs_steps() and half._transfers.copying)  # it has host slots, which only a step can fill
    assert not call.done
    with mock.patch("kvtier_workers.vllm.scheduler.half._CLEAR_S", 3600):
        assert first.scheduler.reset_prefix_cache(reset_connector=True)
    assert first.run(PROMPT) == 0
    settle_all([first, second])
    assert start(dp=2, model=model)[1].run(PROMPT) == 0


def test_tiers_that_die_are_started_again_by_any_replica_once_no_copy_uses_the_pool(start):
    start()[0].run(PROMPT)
    first, second = start(dp=2)
    old = tiers_process()
    with paused(disk := part(old.pid, "disk_process")):  # so that the load cannot end
        call = first.add(PROMPT)
        first.until(lambda: call.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        old.send_signal(signal.SIGKILL)
    assert all_gone([old, disk])
    second.until(lambda: link(second)._process not in (None, old) and not second.busy)
    new = tiers_process()
    second.until(lambda: waits_for_the_pool(new))
    assert not second.busy and not link(second).up
    first.until(lambda: call.done and link(first).up)
    second.until(lambda: not second.busy and link(second).up)
    assert second.run(PROMPT) == 6 * BLOCK
    other = tiny.random_tokens(100, seed=7)
    assert [first.run(other), second.run(other)] == [0, 6 * BLOCK]


def waits_for_the_pool(process):
    """It then has a second descriptor of it, for the lock."""
    with contextlib.suppress(OSError):
        return sum("host-pool" in str(file.readlink()) for file in Path(f"/proc/{process.pid}/fd").iterdir()) > 1


def test_a_replica_with_another_layout_is_refused(start):
    config = start.configure(dp=2)
    with running(replica_config(config, 0), kind=Stages) as first:
        with (
            pytest.raises(SetupError, match="lay out their KV differently"),
            running(replica_config(config, 1), kind=Stages, backend="OTHER_ATTN"),
        ):
            pass
        first.run(PROMPT)
        first.reset_device()
        assert first.run(PROMPT) == 6 * BLOCK
    assert not all_tiers()


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_workers_scheduler_shares_a_pipeline_among_tenants(tiny_model, tmp_path, is_async):
    stages = {"ranks": {"layers": [FULL] * 2}, "pipeline_parallel_size": 2, "distributed_executor_backend": Stages}
    with (
        mock.patch.object(worker_rig, "MaskedRanks", Stages),
        worker_rig.running_worker(tiny_model, tmp_path, is_async, **stages) as worker,
    ):
        assert worker.heard(m.CacheSpec)[0].block_size == BLOCK
        calls = []
        for number, tenant in enumerate("aaaaabcb"):
            calls.append(worker.add(tenant, PROMPT[: 40 + 8 * number], new_tokens=40))
            for _ in range(3):
                worker.rig.step()
        worker.rig.settle()
    for call in calls:
        assert call.tokens == [state[0] for state in call.states[call.prompt_tokens :]][:40]
    assert any(call.request.num_preemptions for call in calls)
