"""Models with windows, recurrent layers and sparse attention, under vLLM's real scheduler. Every byte is checked."""

import contextlib
import random
from unittest import mock

import pytest
import transformers
from vllm.v1.core.kv_cache_utils import get_group_id
from vllm.v1.request import RequestStatus

from kvtier.core.errors import SetupError
from kvtier_workers.vllm.rank.shard_copies import GroupCopies
from kvtier_workers.vllm.worker import token_pool
from tests import tiny
from tests.with_vllm.layers import BLOCK, FULL, HYBRIDS, Recurrent, ranks_of
from tests.with_vllm.rig import Ranks, make_config
from tests.with_vllm.test_standalone import PROMPT, both_schedulers

ROOM = {"host_cache": "64MiB"}


def kinds(*names):
    return pytest.mark.parametrize("kind", names or HYBRIDS)


@pytest.fixture
def hybrid(standalone, kind):
    def start(tiers=None, slots=200, **arguments):
        return standalone(tiers=ROOM | (tiers or {}), ranks=ranks_of(kind), slots=slots, **arguments)

    start.stop = standalone.stop
    return start


@kinds()
def test_the_ends_of_a_prompt_and_its_answer_are_hit_on_the_device_in_the_host_and_after_a_restart(hybrid):
    rig = hybrid(async_scheduling=True)
    call = rig.add(PROMPT, new_tokens=3 * BLOCK + 9)
    rig.settle()
    next_turn = PROMPT + call.tokens + [1]
    assert [rig.run(PROMPT), rig.run(next_turn)] == [6 * BLOCK, 9 * BLOCK]
    for prompt, blocks in ((PROMPT, 6), (next_turn, 9)):
        rig.reset_device()
        assert rig.run(prompt) == blocks * BLOCK
    rig = hybrid()
    assert [rig.run(PROMPT), rig.run(next_turn)] == [6 * BLOCK, 9 * BLOCK]


@contextlib.contextmanager
def loaded_pages():
    pages = []
    with mock.patch.object(GroupCopies, "load", autospec=True, side_effect=GroupCopies.load) as load:
        yield pages
    pages += [page for call in load.call_args_list for page in call.args[2]]


def evict(rig, *, spine):
    """As vLLM does under pressure, but only the spine's pages, or only the others."""
    group = rig.scheduler.connector._layout.parts[0].group.number
    cached = [block for block in rig.pool.blocks if block.block_hash]
    rig.pool.evict_blocks({one.block_id for one in cached if (get_group_id(one.block_hash) == group) == spine})


@kinds("window", "recurrent", "block sizes")
def test_the_third_use_of_a_prefix_hits_wherever_it_ends_and_whichever_tier_has_its_kv(hybrid):
    rig = hybrid()
    for number, length in enumerate(range(4 * BLOCK, 5 * BLOCK + 1)):
        for on_device in (True, False):
            prefix, hits = tiny.random_tokens(length, seed=100 + 2 * number + on_device), []
            for use in range(3):
                hits.append(rig.run([*prefix, use, *tiny.random_tokens(2 * BLOCK + 7, seed=use)], new_tokens=1))
                if not on_device:
                    rig.reset_device()
            assert (hits[0], hits[2]) == (0, length // BLOCK * BLOCK)


@pytest.mark.parametrize(("kind", "pages"), [("window", 12 + 2 * 2), ("recurrent", 12 + 3), ("only windows", 2)])
def test_a_load_takes_only_the_last_window_or_snapshot_and_does_so_once_for_all_who_wait(hybrid, pages):
    rig, prompt = hybrid(), tiny.random_tokens(12 * BLOCK + 3, seed=1)
    rig.run(prompt)
    rig.reset_device()
    calls = [rig.add([*prompt, number]) for number in range(3)]
    with loaded_pages() as loaded:
        rig.settle()
    assert ([call.first_start for call in calls], len(loaded)) == ([12 * BLOCK] * 3, pages)


@pytest.mark.parametrize(("kind", "leaves"), [("window", 4), ("recurrent", 3), ("block sizes", 7)])
def test_a_hit_takes_from_the_device_what_is_there_and_loads_only_the_rest(hybrid, leaves):
    rig = hybrid()
    rig.run(PROMPT)
    for spine, pages in ((False, leaves), (True, 6)):
        evict(rig, spine=spine)
        with loaded_pages() as loaded:
            assert rig.run(PROMPT) == 6 * BLOCK
        assert len(loaded) == pages


@pytest.mark.parametrize(("kind", "pages"), [("window", 6 + 4), ("recurrent", 6 + 3)])
def test_an_exclusive_host_adds_to_what_the_device_holds(hybrid, pages):
    rig = hybrid(slots=120, tiers={"host_cache": f"{90 * BLOCK * 128}", "disk_cache": 0})
    prompts = [tiny.random_tokens(6 * BLOCK + 3, seed) for seed in range(150 // pages)]
    hits = [[rig.run(prompt) for prompt in prompts] for _ in range(2)]
    assert hits == [[0] * len(prompts), [6 * BLOCK] * len(prompts)]


@both_schedulers
@kinds("recurrent", "window")
def test_a_preempted_request_resumes_after_its_last_full_block(hybrid, overlap):
    rig = hybrid(slots=48, async_scheduling=overlap)
    calls = [rig.add(tiny.random_tokens(60, seed), new_tokens=180) for seed in range(3)]
    rig.settle()
    assert any(call.request.num_preemptions for call in calls)
    for call in calls:
        assert len(call.tokens) == 180
        assert call.computed <= 240 + 2 * BLOCK * call.request.num_preemptions


@kinds("recurrent", "all kinds")
def test_an_abort_at_any_step_of_a_preempted_requests_load_leaves_no_slot_held_and_no_wrong_state(hybrid):
    rig, states = hybrid(tiers={"host_cache": "48tokens"}), set()
    for steps in range(10):
        prompt = tiny.random_tokens(20, seed=steps)
        call = rig.add(prompt, new_tokens=100)
        rig.until(lambda call=call: len(call.tokens) > 50 and not rig.scheduler.connector._scheduler._transfers.busy)
        assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)
        for _ in range(steps):
            rig.step()
        states.add(call.request.status)
        rig.core.abort_requests([call.request.request_id])
        rig.settle()
        rig.run(prompt + call.tokens)
    assert RequestStatus.WAITING_FOR_REMOTE_KVS in states


@pytest.mark.parametrize(
    ("kind", "layer", "token"), [("recurrent", 3, 20), ("recurrent", 1, 6 * BLOCK), ("only windows", 0, 90)]
)
def test_after_a_failed_load_the_prompt_is_computed_and_stored_again(hybrid, tmp_path, layer, token):
    rig = hybrid(tiers={"disk_compression": "off"})
    rig.run(PROMPT)
    written = bytes((byte + 7 * layer) % 256 for byte in rig.calls["0"].states[token])
    hybrid.stop()
    for file in (tmp_path / "data").rglob("data.mdb"):
        file.write_bytes(file.read_bytes().replace(written, bytes(16)))
    rig = hybrid(async_scheduling=True)
    assert rig.run(PROMPT) == 0
    rig.reset_device()
    assert rig.run(PROMPT) == 6 * BLOCK


@pytest.mark.parametrize("checkpoints", [False, True], ids=["chunks", "checkpoints"])
def test_a_partial_last_block_is_hit_where_vllm_matches_inside_blocks(standalone, checkpoints):
    def start():
        layers = [Recurrent(checkpoints=checkpoints)] * 2 + [FULL]
        return standalone(ranks={"layers": layers}, slots=200, tiers=ROOM, prefix_match_unit=4, async_scheduling=True)

    rig, prompts = start(), [PROMPT + [7] * 9, tiny.random_tokens(11, seed=5)]
    for prompt in prompts:
        assert [rig.run(prompt), rig.run([*prompt, 1])] == [0, len(prompt) // 4 * 4]
    rig = start()
    for prompt in prompts:
        assert rig.run(prompt + [9] * 40) == len(prompt) // 4 * 4
    assert rig.run([*PROMPT, 8] * 2) == 6 * BLOCK


def test_a_save_leaves_nothing_of_the_block_that_had_its_host_slot(standalone):
    rig = standalone(ranks=ranks_of("recurrent"), slots=60, tiers={"host_cache": "64tokens"})
    copies = rig.core.model_executor.ranks[0].connector._rank._copier._down.copies
    copies._host.fill_(0xA5)
    rig.run(PROMPT)
    written = [slot for slot in copies._host if (slot[:16] != 0xA5).any()]
    assert any(not slot[-16:].any() for slot in written)
    assert all((slot[-16:] != 0xA5).any() for slot in written)


@kinds("window")
def test_with_vllms_hybrid_manager_off_a_window_is_stored_as_full_attention(hybrid, standalone):
    standalone().run(PROMPT)
    assert hybrid(disable_hybrid_kv_cache_manager=True).run(PROMPT[: 3 * BLOCK + 1]) == 3 * BLOCK


@kinds("window")
def test_a_disk_tier_from_before_groups_still_hits_with_default_settings(hybrid, tmp_path, caplog):
    model = tiny.save_model(tmp_path / "model", "gemma3_text")
    hybrid(model=model, disable_hybrid_kv_cache_manager=True).run(PROMPT)
    hybrid.stop()
    for marker in (tmp_path / "data/disk/vllm.json", tmp_path / "data/disk-layout.json"):
        marker.unlink()
    for _ in range(2):
        assert hybrid(model=model).run(PROMPT[: 3 * BLOCK + 1]) == 3 * BLOCK
    assert "keeping windows as full attention" in caplog.text
    for hit in (0, 6 * BLOCK):
        rig = hybrid(model=model, tiers={"data_dir": str(tmp_path / "new")})
        assert rig.run(PROMPT) == hit and len(rig.scheduler.kv_cache_config.kv_cache_groups) == 3


@kinds("window")
def test_windows_are_kept_with_vllms_own_cache_off(hybrid):
    rig = hybrid(enable_prefix_caching=False)
    assert [rig.run(PROMPT), rig.run(PROMPT)] == [0, 6 * BLOCK]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("window", {}),
        ("recurrent", {"prefix_match_unit": 4, "async_scheduling": True}),
        ("recurrent", {"prefix_cache_retention_interval": None, "scheduling_policy": "priority"}),
        ("sparse", {"async_scheduling": True}),
        ("block sizes", {"async_scheduling": True, "tensor_parallel_size": 2}),
        ("all kinds", {"async_scheduling": True}),
        ("chunks", {}),
        ("only windows", {"async_scheduling": True}),
    ],
)
def test_random_traffic_through_small_tiers_never_sees_a_wrong_byte_and_holds_no_slot(hybrid, kind, options):
    slots = {"block sizes": 85, "all kinds": 70, "only windows": 14}.get(kind, 40)
    rig = hybrid(slots=slots, tiers={"host_cache": "512tokens"}, **options)
    chance, documents = random.Random(kind), [tiny.random_tokens(130, number) for number in range(3)]
    calls, prompts, rig.late_share = [], [], 0.3
    for number in range(60):
        prompt = chance.choice(documents)[: chance.choice([50, 85, 130])] + [number] * chance.randrange(20)
        if calls and chance.random() < 0.3 and len(prompts[-1]) < 120:
            prompt = prompts[-1] + calls[-1].tokens + [number]
        prompts.append(prompt)
        priority = chance.randrange(3) if "scheduling_policy" in options else 0
        calls.append(rig.add(prompt, new_tokens=chance.randrange(1, 50), priority=priority))
        for _ in range(chance.randrange(20)):
            rig.step()
        if chance.random() < 0.25:
            rig.core.abort_requests([chance.choice(calls[-4:]).request.request_id])
        if number % 20 == 19:
            rig.scheduler.connector.reset_cache()
    rig.settle()
    assert all(call.done for call in calls)
    assert sum(call.first_start or 0 for call in calls) > sum(call.prompt_tokens for call in calls) / 4


@pytest.mark.parametrize(("kind", "slots"), [("recurrent", 4 * 20), ("block sizes", 20 + 80 + 40)])
def test_a_workers_pool_in_tokens_has_room_for_them_in_every_group(standalone, kind, slots):
    sized = type("Sized", (token_pool.SizedInTokens, Ranks), {})
    with mock.patch.object(token_pool, "_pool_tokens", return_value=20 * BLOCK):
        assert standalone(ranks=ranks_of(kind) | {"kind": sized}).pool.get_num_free_blocks() == slots


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("mamba2", {}, "a model without attention layers: serve it with vLLM alone"),
        ("qwen3_next", {"enable_prefix_caching": False}, "give --enable-prefix-caching"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_any_weights_are_read(tmp_path, model_type, options, message):
    architecture = {"mamba2": "Mamba2ForCausalLM", "qwen3_next": "Qwen3NextForCausalLM"}[model_type]
    transformers.AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=message):
        make_config(tmp_path, {"data_dir": str(tmp_path)}, **options)
