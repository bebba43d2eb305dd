"""A tier that is smaller than vLLM's pool adds to it. vLLM's real scheduler evicts, and the real tiers follow."""

import random
from unittest import mock

import pytest
from vllm.lora.request import LoRARequest

from kvtier.store import messages as tiers
from kvtier_workers.vllm.scheduler.device_cache import VllmCache
from tests import tiny
from tests.adapters import save_adapter
from tests.with_vllm.lockstep.forks import tiers_process
from tests.with_vllm.lockstep.link import paused
from tests.with_vllm.rig import BLOCK
from tests.with_vllm.test_standalone import both_schedulers

SLOTS = 120
HALF_A_POOL = f"{SLOTS // 2 * BLOCK}tokens"
HOST = {"host_cache": HALF_A_POOL, "disk_cache": 0}


def working_set(pools, blocks=6):
    return [tiny.random_tokens(blocks * BLOCK + 3, seed) for seed in range(round(pools * SLOTS / blocks))]


def hit_rate(rig, prompts, **options):
    """Of one pass in order, which is the worst case for vLLM's LRU."""
    return sum(rig.run(prompt, **options) for prompt in prompts) / sum(len(one) // BLOCK * BLOCK for one in prompts)


def spy_on_spills(rig):
    link, spills = rig.scheduler.connector._link, []

    def send(*messages):
        spills.extend(message for message in messages if isinstance(message, tiers.Offer) and message.spill)
        type(link).send(link, *messages)

    link.send = send
    return spills


@both_schedulers
@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_working_set_of_1_3_pools_is_served_from_cache_with_a_host_tier_of_half_a_pool(standalone, overlap, eviction):
    rig, prompts = (
        standalone(slots=SLOTS, tiers=HOST | {"eviction": eviction}, async_scheduling=overlap),
        working_set(1.3),
    )
    assert [hit_rate(rig, prompts) for _ in range(3)] == [0, 1, 1]
    assert hit_rate(rig, random.Random(0).choices(prompts, k=40)) == 1


def test_a_load_gives_its_host_slots_to_the_spill_that_makes_up_for_it(standalone):
    rig, prompts = standalone(slots=SLOTS, tiers=HOST), working_set(1.3, blocks=13)  # the host has no room for both
    assert [hit_rate(rig, prompts) for _ in range(2)] == [0, 1]


def test_the_host_adds_to_the_pool_while_requests_overlap(standalone):
    rig, prompts, calls = standalone(slots=SLOTS, tiers=HOST, async_scheduling=True), working_set(1.3), []
    for prompt in prompts * 3:
        rig.until(lambda: sum(not call.done for call in calls) < 3)
        calls.append(rig.add(prompt, new_tokens=8))
    rig.settle()
    assert sum(call.first_start for call in calls[-len(prompts) :]) > 0.7 * len(prompts) * 6 * BLOCK


def test_without_the_tiers_that_working_set_gets_no_hits(standalone):
    rig, prompts = standalone(slots=SLOTS, tiers={"host_cache": 0, "disk_cache": 0}), working_set(1.3)
    assert [hit_rate(rig, prompts) for _ in range(2)] == [0, 0]


def test_a_small_disk_adds_to_a_small_host_and_a_restart_finds_it_full(standalone):
    options = {"slots": SLOTS, "tiers": {"host_cache": HALF_A_POOL, "disk_cache": HALF_A_POOL}}
    rig, prompts = standalone(**options), working_set(1.65)
    hit_rate(rig, prompts)
    assert hit_rate(rig, prompts) > 0.9
    rig = standalone(**options | {"slots": 3 * SLOTS})
    with mock.patch(
        "kvtier_workers.bridge.store_client.StoreClient.save"
    ):  # else the misses would displace what is being counted
        assert hit_rate(rig, prompts) > 0.8 * 0.5 / 1.65


def test_of_a_chain_that_is_longer_than_the_runway_the_head_is_kept(standalone):
    rig = standalone(slots=SLOTS, tiers=HOST, max_model_len=512, max_num_batched_tokens=512)
    prompts = working_set(1.3, blocks=26)
    hit_rate(rig, prompts)
    assert hit_rate(rig, prompts) > 0.9 * 20 / 26  # the runway is a third of the host at most


def test_spills_leave_the_order_of_vllms_evictions_as_it_is(standalone):
    def cached_after_traffic(rig):
        for prompt in random.Random(1).choices(working_set(1.5), k=60):
            rig.run(prompt)
        return [block.block_hash for block in rig.pool.free_block_queue.get_all_free_blocks()]

    alone = cached_after_traffic(standalone(slots=SLOTS, tiers={"host_cache": 0, "disk_cache": 0}))
    spills = spy_on_spills(rig := standalone(slots=SLOTS, tiers=HOST))
    assert cached_after_traffic(rig) == alone and spills


def test_requests_evict_and_finish_while_a_spill_hangs(standalone):
    rig = standalone(slots=SLOTS, tiers=HOST)
    hit_rate(rig, working_set(1.1))
    spills = spy_on_spills(rig)
    with paused(tiers_process()):
        calls = [rig.add(tiny.random_tokens(100, 1000 + seed), skip_reading_prefix_cache=True) for seed in range(8)]
        rig.until(lambda: all(call.done for call in calls))
        assert spills and not any(call.request.num_preemptions for call in calls)
    rig.settle()


def test_spills_leave_the_slots_that_a_running_request_will_need(standalone):
    rig = standalone(slots=30, tiers=HOST, max_model_len=30 * BLOCK)
    hit_rate(rig, working_set(0.5))
    with paused(tiers_process()):
        call = rig.add(tiny.random_tokens(28 * BLOCK, 1000), skip_reading_prefix_cache=True)
        rig.until(lambda: call.done)
        assert rig.scheduler.connector._link.up
    rig.settle()
    assert call.computed == call.prompt_tokens + 1


def test_a_decode_step_that_takes_no_slot_does_not_read_the_free_queue(standalone):
    rig = standalone(slots=SLOTS, tiers=HOST)
    hit_rate(rig, working_set(1.1))
    with mock.patch.object(VllmCache, "next_victims", autospec=True, side_effect=VllmCache.next_victims) as reads:
        rig.run([1, 2, 3], new_tokens=10 * BLOCK)
    assert 0 < reads.call_count <= 2 * 12


def test_a_host_that_can_copy_the_whole_pool_gets_no_spills(standalone):
    spills = spy_on_spills(rig := standalone(slots=20, tiers={"host_cache": f"{80 * BLOCK}tokens", "disk_cache": 0}))
    assert [hit_rate(rig, working_set(0.3)) for _ in range(2)] == [0, 1] and not spills


def test_tiers_that_are_started_again_learn_what_the_device_holds(standalone):
    rig, prompts = standalone(slots=SLOTS, tiers=HOST), working_set(1.3)
    hit_rate(rig, prompts[:19])
    link, old = rig.scheduler.connector._link, tiers_process()
    old.kill()
    rig.until(lambda: link.up and link._process.pid != old.pid)
    hit_rate(rig, prompts[:19])
    hit_rate(rig, prompts[19:])
    assert hit_rate(rig, prompts) == 1


def test_an_adapters_blocks_are_written_through_and_never_spilled(standalone, tiny_model, tmp_path):
    lora = LoRARequest("sql", 1, str(save_adapter(tiny_model, tmp_path / "sql")))
    spills = spy_on_spills(rig := standalone(slots=SLOTS, tiers=HOST, enable_lora=True))
    prompts = working_set(1.1)
    hit_rate(rig, prompts, lora=lora)
    rig.reset_device()
    assert rig.run(prompts[-1], lora=lora) == 6 * BLOCK and not spills
