"""The connector with no worker around it, driven by vLLM's real scheduler."""

import itertools
import random
import re
import shutil
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.v1.request import RequestStatus

from kvtier.core.blocks import Tier
from kvtier.core.errors import SetupError
from kvtier_workers.vllm.rank.shard_copies import DirectCopies
from tests import tiny
from tests.adapters import save_adapter
from tests.e2e.running import all_gone, part
from tests.with_vllm.layers import Recurrent
from tests.with_vllm.lockstep.forks import all_tiers, tiers_process
from tests.with_vllm.lockstep.link import paused
from tests.with_vllm.rig import BLOCK

PROMPT = tiny.random_tokens(6 * BLOCK + 5, seed=1)
CAT, DOG = "ca" * 32, "d0" * 32
both_schedulers = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


@both_schedulers
def test_a_prefix_comes_from_the_host_after_a_reset_and_from_the_disk_after_a_restart(standalone, overlap):
    rig = standalone(async_scheduling=overlap)
    assert rig.run(PROMPT) == 0
    assert rig.run(PROMPT) == 6 * BLOCK
    rig.reset_device()
    assert rig.run(PROMPT) == 6 * BLOCK
    assert standalone(async_scheduling=overlap, slots=40).run(PROMPT) == 6 * BLOCK


def test_a_hit_ends_where_the_prompts_part_and_may_begin_on_the_device(standalone):
    rig = standalone()
    rig.run(PROMPT)
    rig.reset_device()
    assert rig.run(PROMPT[: 2 * BLOCK + 3] + tiny.random_tokens(40, seed=2)) == 2 * BLOCK
    assert rig.run(PROMPT[: 4 * BLOCK]) == 3 * BLOCK  # its last token is always computed
    assert rig.run(PROMPT + tiny.random_tokens(40, seed=3)) == 6 * BLOCK


@both_schedulers
def test_the_next_turn_finds_the_answers_blocks(standalone, overlap):
    rig = standalone(async_scheduling=overlap)
    call = rig.add(PROMPT, new_tokens=3 * BLOCK)
    rig.reset_device()
    assert rig.run(PROMPT + call.tokens + [1, 2, 3]) == 9 * BLOCK


def test_a_prompt_longer_than_the_host_pool_passes_through_it(standalone):
    standalone(tiers={"host_cache": "32tokens"}).run(PROMPT)
    assert standalone(tiers={"host_cache": "32tokens"}).run(PROMPT) == 6 * BLOCK


def test_with_both_tiers_off_vllm_runs_as_it_would_alone(standalone):
    rig = standalone(tiers={"host_cache": 0, "disk_cache": 0})
    assert [rig.run(PROMPT), rig.run(PROMPT)] == [0, 6 * BLOCK]
    rig.reset_device()
    assert rig.run(PROMPT) == 0


def test_the_tiers_work_with_vllms_own_cache_off(standalone):
    rig = standalone(enable_prefix_caching=False)
    assert [rig.run(PROMPT), rig.run(PROMPT)] == [0, 6 * BLOCK]


def test_a_request_that_wants_its_prompts_logprobs_is_computed_whole(standalone):
    rig = standalone()
    rig.run(PROMPT)
    rig.reset_device()
    assert rig.run(PROMPT, skip_reading_prefix_cache=True) == 0


def test_salts_part_requests(standalone):
    rig = standalone()
    rig.run(PROMPT, salt="acme")
    rig.reset_device()
    assert [rig.run(PROMPT, salt=salt) for salt in (None, "zenith", "acme")] == [0, 0, 6 * BLOCK]


def test_an_adapter_is_known_by_its_content_and_not_by_its_name(standalone, tiny_model, tmp_path):
    folder, twin = save_adapter(tiny_model, tmp_path / "sql"), tmp_path / "twin"
    shutil.copytree(folder, twin)
    sql = {"lora": LoRARequest("sql", 1, str(folder)), "lora_weights": "first"}
    rig = standalone(enable_lora=True)
    rig.run(PROMPT, **sql)
    rig.reset_device()
    assert [rig.run(PROMPT), rig.run(PROMPT, salt="sql"), rig.run(PROMPT, **sql)] == [0, 0, 6 * BLOCK]
    assert rig.run(PROMPT, lora=LoRARequest("twin", 2, str(twin)), lora_weights="first") == 6 * BLOCK
    save_adapter(tiny_model, folder, seed=1)
    assert standalone(enable_lora=True).run(PROMPT, **sql | {"lora_weights": "second"}) == 0


def test_an_adapter_that_changes_while_vllm_runs_leaves_no_blocks_under_its_new_content(
    standalone, tiny_model, tmp_path
):
    used, unused = (save_adapter(tiny_model, tmp_path / name, seed) for seed, name in enumerate(["used", "unused"]))
    loras = [LoRARequest("used", 1, str(used)), LoRARequest("unused", 2, str(unused))]
    rig = standalone(enable_lora=True)
    rig.run(PROMPT[:40], lora=loras[0], lora_weights="old 1")
    for number, lora in enumerate(loras, 1):  # vLLM goes on with the weights that it has loaded
        save_adapter(tiny_model, lora.lora_path, seed=number + 5)
        rig.run(PROMPT, lora=lora, lora_weights=f"old {number}")
    rig = standalone(enable_lora=True)
    assert [rig.run(PROMPT, lora=lora, lora_weights=lora.lora_name) for lora in loras] == [0, 0]


def test_an_adapter_that_is_reloaded_under_its_name_leaves_no_stale_blocks_in_the_tiers(
    standalone, tiny_model, tmp_path
):
    folder = str(save_adapter(tiny_model, tmp_path / "sql"))
    rig = standalone(enable_lora=True)
    rig.run(PROMPT, lora=LoRARequest("sql", 1, folder), lora_weights="old")
    save_adapter(tiny_model, folder, seed=1)
    assert rig.run(PROMPT, lora=LoRARequest("sql", 2, folder), lora_weights="old")  # vLLM's own cache has the old KV
    rig.reset_device()
    assert rig.run(PROMPT, lora=LoRARequest("sql", 2, folder), lora_weights="new") == 0


@pytest.mark.parametrize("swapped", ["folder", "parent", "link"])
def test_an_adapter_that_is_swapped_by_a_rename_leaves_no_blocks_under_its_successor(
    standalone, tiny_model, tmp_path, swapped
):
    inner = "" if swapped == "folder" else "sql"
    for seed, name in enumerate(["now", "next"]):
        save_adapter(tiny_model, tmp_path / (f"real-{name}" if swapped == "link" else name) / inner, seed)
        if swapped == "link":
            (tmp_path / name).symlink_to(f"real-{name}")
    lora, rig = LoRARequest("sql", 1, str(tmp_path / "now" / inner)), standalone(enable_lora=True)
    (tmp_path / "now").rename(tmp_path / "before")
    (tmp_path / "next").rename(tmp_path / "now")
    rig.run(PROMPT, lora=lora, lora_weights="old")
    assert standalone(enable_lora=True).run(PROMPT, lora=lora, lora_weights="new") == 0


def test_an_adapter_outlives_a_restart_unless_vllm_applies_it_otherwise(standalone, tiny_model, tmp_path):
    lora = LoRARequest("sql", 1, str(save_adapter(tiny_model, tmp_path / "sql")))
    standalone(enable_lora=True).run(PROMPT, lora=lora)
    assert standalone(enable_lora=True, max_loras=2).run(PROMPT, lora=lora) == 6 * BLOCK
    assert (
        standalone(enable_lora=True, lora_target_modules=["o_proj"]).run(PROMPT, lora=lora, lora_weights="fewer") == 0
    )


def test_an_image_is_known_by_its_digest_and_place(standalone):
    rig = standalone()
    with mock.patch("vllm.v1.request.Request.has_encoder_inputs", False):  # the model has no encoder to schedule
        rig.run(PROMPT, images=[(CAT, 40, 20, "cat")])
        hits = []
        for image in [(CAT, 40, 20, "cat"), (DOG, 40, 20, "dog"), (CAT, 41, 20, "cat"), None]:
            rig.reset_device()
            hits.append(rig.run(PROMPT, images=[image] if image else []))
    assert hits == [6 * BLOCK, 2 * BLOCK, 2 * BLOCK, 2 * BLOCK]


@pytest.mark.parametrize("name", ["0-image-0", f"front:{CAT}"])
def test_nothing_is_kept_from_an_image_on_whose_name_is_no_digest(standalone, name):
    rig = standalone()
    with mock.patch("vllm.v1.request.Request.has_encoder_inputs", False):
        rig.run(PROMPT, images=[(name, 40, 20, "cat")])
        rig.reset_device()
        assert rig.run(PROMPT, images=[(name, 40, 20, "dog")]) == 2 * BLOCK


def test_new_weights_under_the_old_name_miss_and_a_copy_hits(standalone, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    standalone(model).run(PROMPT)
    assert standalone(shutil.copytree(model, tmp_path / "copy")).run(PROMPT) == 6 * BLOCK
    assert standalone(tiny.save_model(model, seed=1), ranks={"weights": "new"}).run(PROMPT) == 0


@pytest.mark.parametrize(
    "other",
    [
        {"kv_cache_dtype": "fp8"},
        {"dtype": "bfloat16"},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
        {"tensor_parallel_size": 2},
        {"ranks": {"layout": "LBHNC"}},
        {"ranks": {"layout": "BHLNC"}},
        {"ranks": {"backend": "OTHER_ATTN"}},
    ],
    ids=str,
)
def test_another_precision_config_sharding_or_layout_has_blocks_of_its_own(standalone, other):
    standalone().run(PROMPT)
    assert standalone(**other).run(PROMPT) == 0
    assert standalone(**other).run(PROMPT) == 6 * BLOCK


def test_layouts_that_give_a_block_the_same_bytes_share_it(standalone):
    standalone().run(PROMPT)
    assert standalone(ranks={"layout": "BLNHC"}).run(PROMPT) == 6 * BLOCK


def test_a_request_waits_for_the_slower_of_two_shards(standalone):
    rig = standalone(tensor_parallel_size=2)
    rig.run(PROMPT)
    rig.reset_device()
    slow = rig.core.model_executor.ranks[1].connector._rank._copier
    copy = SimpleNamespace(query=lambda: False)
    with mock.patch.object(slow, "to_device", return_value=copy) as to_device:
        call = rig.add(PROMPT)
        rig.until(lambda: to_device.called)
        for _ in range(20):
            rig.step()
        assert call.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    copy.query = slow.to_device(*to_device.call_args.args).query
    rig.settle()
    assert (call.first_start, len(call.tokens)) == (6 * BLOCK, 2)


@both_schedulers
def test_a_preempted_request_resumes_from_the_tiers(standalone, overlap):
    rig = standalone(slots=16, async_scheduling=overlap)
    calls = [rig.add(tiny.random_tokens(100, seed), new_tokens=140) for seed in range(2)]
    rig.settle()
    assert calls[1].request.num_preemptions
    assert [len(call.tokens) for call in calls] == [140, 140]
    assert calls[1].computed <= 240 + 2 * BLOCK * calls[1].request.num_preemptions


def test_blocks_of_a_step_that_a_preemption_by_priority_takes_back_are_never_hit(standalone):
    rig = standalone(scheduling_policy="priority", long_prefill_token_threshold=32, slots=18)
    preemptions = 0
    for seed, (steps, blocks) in enumerate(itertools.product((1, 2), range(2, 10))):
        low = rig.add(tiny.random_tokens(14 * BLOCK + 5, 100 + seed), priority=9)
        rig.until(lambda low=low, steps=steps: low.computed >= 32 * steps)
        rig.add(tiny.random_tokens(blocks * BLOCK + 5, 200 + seed), new_tokens=1)
        rig.settle()
        preemptions += low.request.num_preemptions
    assert preemptions


@both_schedulers
def test_an_abort_at_any_step_of_a_load_frees_every_slot(standalone, overlap):
    rig = standalone(async_scheduling=overlap, tiers={"host_cache": "48tokens"})
    rig.run(PROMPT)
    states = set()
    for steps in range(12):
        rig.reset_device()
        call = rig.add(PROMPT, new_tokens=50)
        for _ in range(steps):
            rig.step()
        states.add(call.request.status)
        rig.core.abort_requests([call.request.request_id])
        rig.settle()
        assert not rig.scheduler.requests
    assert {RequestStatus.WAITING, RequestStatus.WAITING_FOR_REMOTE_KVS} <= states
    rig.reset_device()
    assert rig.run(PROMPT) == 6 * BLOCK


def test_requests_that_come_together_load_their_prefix_once(standalone):
    rig = standalone(slots=16)
    rig.run(PROMPT)
    rig.reset_device()
    calls = [rig.add([*PROMPT, number]) for number in range(4)]
    with mock.patch.object(DirectCopies, "load", autospec=True, side_effect=DirectCopies.load) as load:
        rig.settle()
    assert [call.first_start for call in calls] == [6 * BLOCK] * 4
    assert sum(len(call.args[1]) for call in load.call_args_list) == 6


def test_a_hit_is_loaded_in_its_first_step_if_the_tiers_answer_while_that_waits(standalone, monkeypatch):
    rig = standalone()
    rig.run(PROMPT)
    rig.reset_device()
    for module in ("loads", "lookups"):
        monkeypatch.setattr(f"kvtier_workers.vllm.scheduler.{module}.ANSWER_S", 60)
    link, receive = rig.scheduler.connector._link, rig.scheduler.connector._link.receive
    with mock.patch.object(link, "receive", lambda timeout_s: receive(timeout_s) if timeout_s else []):
        call = rig.add(PROMPT)
        rig.step()
    assert call.request.request_id in rig.scheduler.finished_recving_kv_req_ids


@pytest.mark.parametrize("depth", [0, 3])
def test_a_damaged_record_is_computed_again(standalone, tmp_path, depth):
    rig = standalone(tiers={"disk_compression": "off"})
    rig.run(PROMPT)
    state = rig.calls["0"].states[depth * BLOCK + 2]
    standalone.stop()
    for file in (tmp_path / "data").rglob("data.mdb"):
        file.write_bytes(file.read_bytes().replace(state, bytes(16)))
    rig = standalone()
    assert rig.run(PROMPT) == depth * BLOCK
    rig.reset_device()
    assert rig.run(PROMPT) == 6 * BLOCK


def test_a_load_that_is_slower_than_computing_is_given_up(standalone):
    standalone().run(PROMPT)
    rig = standalone(tiers={"load_policy": "auto"})
    rig.run(tiny.random_tokens(100, seed=2))
    with paused(part(tiers_process().pid, "disk_process")):
        call = rig.add(PROMPT)
        rig.until(lambda: call.done)
        assert call.first_start == 0
        assert rig.scheduler.connector._scheduler._meters.load[Tier.DISK].unit_s
    rig.settle()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_vllm_goes_on_when_the_tiers_die_or_hang_in_a_load_and_they_come_back(standalone, fault, caplog):
    standalone().run(PROMPT)
    rig = standalone()
    old, disk = tiers_process(), part(tiers_process().pid, "disk_process")
    with mock.patch("kvtier_workers.vllm.standalone.link._SILENCE_S", 1), paused(disk):
        call = rig.add(PROMPT)
        rig.until(lambda: call.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        rig.until(lambda: any(load.latest for load in rig.scheduler.connector._scheduler._transfers._loads.values()))
        old.send_signal(fault)
        rig.until(lambda: "vLLM goes on without them" in caplog.text)
    rig.until(lambda: call.done)
    assert call.first_start == 0
    rig.until(lambda: rig.scheduler.connector._link.up)
    rig.reset_device()
    assert rig.run(PROMPT) == 6 * BLOCK


def test_a_reset_of_the_connector_empties_every_tier_for_good(standalone):
    rig = standalone()
    rig.run(PROMPT)
    assert rig.scheduler.reset_prefix_cache(reset_connector=True)
    assert rig.run(PROMPT[:50]) == 0
    assert standalone().run(PROMPT) == 3 * BLOCK


@pytest.mark.spawns_tiers
def test_the_tiers_end_with_vllm(standalone):
    standalone().run(PROMPT)
    processes = [tiers_process(), *tiers_process().children()]
    standalone.stop()
    assert all_gone(processes)


@both_schedulers
@pytest.mark.parametrize("seed", range(2))
def test_random_traffic_through_small_tiers_never_sees_wrong_kv_and_holds_no_slot(standalone, overlap, seed):
    rig = standalone(slots=20, async_scheduling=overlap, tensor_parallel_size=2, tiers={"host_cache": "256tokens"})
    chance, documents = random.Random(seed), [tiny.random_tokens(150, number) for number in range(6)]
    calls, rig.late_share = [], 0.3
    for number in range(80):
        prompt = chance.choice(documents)[: chance.randrange(1, 150)] + [number] * chance.randrange(20)
        calls.append(rig.add(prompt, new_tokens=chance.randrange(1, 60), salt=chance.choice([None, "acme"])))
        for _ in range(chance.randrange(25)):
            rig.step()
        if chance.random() < 0.25:
            rig.core.abort_requests([chance.choice(calls[-4:]).request.request_id])
    rig.settle()
    assert all(call.done for call in calls)
    assert any(call.request.num_preemptions for call in calls)
    assert sum(call.first_start or 0 for call in calls) > sum(call.prompt_tokens for call in calls) / 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": {"layers": [Recurrent()]}}, "a model without attention layers"),
        ({"role": "kv_producer"}, 'kv_role must be "kv_both"'),
        ({"tiers": {"host_cach": "1GiB"}}, "unknown key 'host_cach'; did you mean host_cache?"),
        ({"tiers": {"disk_cache": "lots"}}, "disk_cache in kv_connector_extra_config: 'lots' is not a size"),
        ({"tiers": {"host_cache": "100"}}, "less than one block"),
        ({"tiers": {"host_cache": "60TiB"}}, "of memory is free"),
        ({"tiers": {"data_dir": "/proc/nowhere"}}, "cannot write to the data folder"),
        ({"load_format": "sharded_state"}, "weights from 'sharded_state'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_at_the_start(standalone, options, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        standalone(**options)
    assert not all_tiers()


def test_a_model_for_which_vllm_turns_prefix_caching_off_is_refused(standalone):
    class TurnsItOff(VerifyAndUpdateConfig):
        @staticmethod
        def verify_and_update_config(config):
            config.cache_config.enable_prefix_caching = False

    with (
        mock.patch.dict(MODELS_CONFIG_MAP, LlamaForCausalLM=TurnsItOff),
        pytest.raises(SetupError, match="caching off"),
    ):
        standalone()
