"""The connector's CUDA path, under vLLM's real scheduler and its runner's calls, with a fake driver."""

import random
import threading
from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

from kvtier.core.errors import SetupError
from kvtier_workers.engine import pinning
from kvtier_workers.vllm.rank import half as rank_half
from kvtier_workers.vllm.rank.shard import Shard
from kvtier_workers.vllm.rank.shard_copier import _QueuedCopy
from kvtier_workers.vllm.scheduler.step_meter import StepMeter
from tests import tiny
from tests.with_vllm.layers import PLAIN
from tests.with_vllm.rig import BLOCK, CAN_POLL, GpuRanks
from tests.workers.vllm.fake_driver import Driver, on_cuda

PROMPT = tiny.random_tokens(6 * BLOCK + 5, seed=1)
PAGE_BYTES = BLOCK * 2 * 2 * 8 * 4
both_schedulers = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
polling = pytest.mark.skipif(not CAN_POLL, reason="this vLLM does not poll for transfers")


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(rank_half, "Shard", lambda *arguments: on_cuda(Shard(*arguments)))
    return Driver(monkeypatch)


@pytest.fixture
def start(driver, standalone):
    return lambda **options: standalone(ranks={"kind": GpuRanks} if CAN_POLL else {"apart": True}, **options)


def is_loading(call):
    return call.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


@both_schedulers
def test_a_hit_is_one_batch_for_all_its_blocks_and_layers_and_the_models_thread_launches_none(start, driver, overlap):
    rig = start(async_scheduling=overlap)
    rig.run(PROMPT)
    rig.reset_device()
    assert threading.current_thread() not in {thread for thread, *_ in driver.batches}
    driver.batches.clear()
    assert rig.run(PROMPT) == 6 * BLOCK
    ((thread, _, sizes),) = driver.batches
    assert sizes == [PAGE_BYTES] * 6 * len(PLAIN) and thread != threading.current_thread()


def test_blocks_that_were_staged_from_one_allocation_hit_in_batches_with_a_storage_for_each_layer(
    start, driver, standalone
):
    driver.has_batches = False
    standalone().run(PROMPT)
    driver.has_batches = True
    assert start().run(PROMPT) == 6 * BLOCK


def test_steps_go_on_while_the_launch_of_a_load_is_blocked(start, driver):
    rig = start()
    rig.run(PROMPT)
    rig.reset_device()
    driver.room.clear()
    try:
        hit, other = rig.add(PROMPT), rig.add([1, 2, 3], new_tokens=10)
        rig.until(lambda: other.done)
        assert is_loading(hit)
    finally:
        driver.room.set()
    rig.settle()
    assert hit.first_start == 6 * BLOCK


@polling
def test_a_load_that_ends_during_a_step_is_known_at_the_end_of_that_step(start, driver):
    def finish_copies():
        driver.launched()
        driver.run(force=True)

    rig = start()
    rig.run(PROMPT)
    rig.reset_device()
    rig.add([1, 2, 3], new_tokens=200)
    driver.paused, rig.core.model_executor.while_running = True, finish_copies
    hit = rig.add(PROMPT)
    rig.until(lambda: is_loading(hit))
    assert hit.request.request_id in rig.scheduler.finished_recving_kv_req_ids


def test_a_load_does_not_wait_for_one_that_began_after_it_in_the_same_step(start, driver):
    rig, prompts = start(), [PROMPT, tiny.random_tokens(100, seed=2)]
    for prompt in prompts:
        rig.run(prompt)
    rig.reset_device()
    copier = rig.core.model_executor.ranks[0].connector._rank._copier
    load, go_on = copier._up.copies.load, threading.Event()
    launches = iter([load, lambda *slots: go_on.wait() and load(*slots)])
    with mock.patch.object(copier._up.copies, "load", lambda *slots: next(launches)(*slots)):
        try:
            first, second = map(rig.add, prompts)
            rig.until(lambda: first.done)
            assert is_loading(second)
        finally:
            go_on.set()
        rig.settle()
    assert [first.first_start, second.first_start] == [6 * BLOCK] * 2


@both_schedulers
def test_a_step_is_timed_by_its_own_output_whenever_the_ranks_report(start, overlap):
    def spy(meter, now):
        open_steps.append((len(meter._running), progress := end(meter, now), len(meter._running))[::2])
        return progress

    rig, open_steps, end = start(async_scheduling=overlap), [], StepMeter.end
    with mock.patch.object(StepMeter, "end", spy):
        rig.run(tiny.random_tokens(250, seed=1), new_tokens=1)
    assert [before - after for before, after in open_steps if before] == [1] * 4


def test_every_rank_has_pinned_the_host_pool_in_pieces_before_the_first_step(start, driver, standalone, monkeypatch):
    block_bytes = 2 * len(PLAIN) * PAGE_BYTES
    monkeypatch.setattr(pinning, "_PIECE_BYTES", 50 * block_bytes)
    rig = start(tensor_parallel_size=2)
    pieces = [28 * block_bytes] * 2 + [50 * block_bytes] * 4
    assert sorted(driver.pinned.values()) == pieces and not rig.busy
    rig.run(PROMPT)
    rig.reset_device()
    assert (rig.run(PROMPT), sorted(driver.pinned.values())) == (6 * BLOCK, pieces)
    standalone.stop()
    assert not driver.pinned


def test_a_pool_that_cannot_be_pinned_stops_the_start_unless_its_size_is_auto(start, driver, caplog):
    driver.pin_status = 2
    with pytest.raises(SetupError, match=r"cannot pin the host pool of .* \(CUDA error 2\)"):
        start()
    rig = start(tiers={"host_cache": "auto", "disk_cache": "auto"})
    rig.run(PROMPT)
    rig.reset_device()
    assert rig.run(PROMPT) == 6 * BLOCK and "it is not pinned" in caplog.text


@polling
@both_schedulers
@pytest.mark.parametrize("shards", [1, 2])
def test_random_traffic_with_late_copies_never_sees_wrong_kv_and_holds_no_slot(
    driver, standalone, monkeypatch, overlap, shards
):
    def sometimes_pause():
        driver.launched()
        driver.paused = chance.random() < 0.6

    monkeypatch.setattr(_QueuedCopy, "query", lambda copy: copy.launched.result().query())  # only a pause makes it late
    chance, calls = random.Random(shards), []
    ranks = {"kind": GpuRanks, "while_running": staticmethod(sometimes_pause)}
    rig = standalone(
        slots=20, async_scheduling=overlap, tensor_parallel_size=shards, tiers={"host_cache": "256tokens"}, ranks=ranks
    )
    rig.late_share = 0.3
    documents = [tiny.random_tokens(150, number) for number in range(6)]
    for number in range(50):
        prompt = chance.choice(documents)[: chance.randrange(1, 150)] + [number] * chance.randrange(20)
        calls.append(rig.add(prompt, new_tokens=chance.randrange(1, 40)))
        for _ in range(chance.randrange(25)):
            rig.step()
        if chance.random() < 0.25:
            rig.core.abort_requests([chance.choice(calls[-4:]).request.request_id])
    rig.settle()
    assert all(call.done for call in calls)
    assert sum(call.first_start or 0 for call in calls) > sum(call.prompt_tokens for call in calls) / 3
