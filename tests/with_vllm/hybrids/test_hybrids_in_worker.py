"""What a worker's rules do to the windows and snapshots in vLLM's own cache. The test plays the worker."""

import itertools
import time
from unittest import mock

import pytest
from vllm.v1.core.kv_cache_utils import get_group_id

from kvtier.core.blocks import Policy
from kvtier.core.groups import is_leaf, leaves_to_resume
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import EVERYTHING, PurgeTarget
from kvtier.store import messages as tiers
from kvtier_workers import messages as m
from kvtier_workers.vllm import messages as vm
from tests import tiny
from tests.with_vllm.layers import BLOCK, ranks_of
from tests.with_vllm.test_fairness import check_answers, flood, steps_until
from tests.with_vllm.worker_rig import CLOCK, running_worker

SLOTS = 100
_NUMBERS = itertools.count(1000)


@pytest.fixture(scope="module", params=["recurrent", "all kinds"])
def started(request, tiny_model, tmp_path_factory):
    is_recurrent, folder = request.param == "recurrent", tmp_path_factory.mktemp("data")
    options = {"prefix_match_unit": 4} if is_recurrent else {}
    with running_worker(tiny_model, folder, is_recurrent, SLOTS, ranks_of(request.param), **options) as worker:
        yield worker


@pytest.fixture
def worker(started):
    purge(started, EVERYTHING)
    CLOCK.now += 3600  # the last test's turns are over
    return started


def prompt(blocks=6):
    return tiny.random_tokens(blocks * BLOCK + 11, next(_NUMBERS))


def run(worker, tokens, tenant="acme", new_tokens=2, **cache):
    call = worker.add(tenant, tokens, new_tokens, cache=cache)
    worker.rig.settle()
    return call


def purge(worker, target):
    worker.send(tiers.Purge(number := next(_NUMBERS), target))
    worker.send(tiers.EndPurge(number))
    worker.rig.until(lambda: number in [done.command_id for done in worker.heard(tiers.Done)])


def announced(worker):
    blocks = {}
    for change in (change for message in worker.heard(m.Changes) for change in message.changes):
        blocks[change.block.key] = None if change.removed else change.block
    return [block for block in blocks.values() if block]


def cached_pages(worker):
    return sum(block.block_hash is not None for block in worker.rig.pool.blocks)


def full_pages(worker):
    """A partial block is not announced."""
    sizes, pool = worker.rig.scheduler.kv_cache_manager.coordinator.single_type_managers, worker.rig.pool
    cached = [block for block in pool.blocks if block.block_hash]
    return sum(one.block_hash_num_tokens % sizes[get_group_id(one.block_hash)].block_size == 0 for one in cached)


def test_every_page_that_vllm_caches_is_announced_with_what_it_takes_to_resume(worker):
    run(worker, prompt(), new_tokens=3 * BLOCK)
    (spec,), blocks = worker.heard(m.CacheSpec), announced(worker)
    keys = [block.key for block in sorted(blocks, key=lambda block: block.depth) if not is_leaf(block.key)]
    wanted = {*leaves_to_resume(spec.groups, keys, 6), *leaves_to_resume(spec.groups, keys, 9)}
    assert (len(keys), len(blocks)) == (9, full_pages(worker))
    assert {block.key for block in blocks if is_leaf(block.key)} == wanted


def test_state_is_kept_at_every_breakpoint(worker):
    tokens = prompt(10)
    run(worker, tokens, retention=((2, 60.0), (3, 60.0), (7, 60.0)))
    calls = [run(worker, tokens[: end * BLOCK] + prompt(1), mode=CacheMode.READ_ONLY) for end in (2, 3, 5, 7)]
    assert [call.first_start // BLOCK for call in calls] == [2, 3, 3, 7]
    reports = {one.ticket: one.report for one in worker.heard(vm.Reported)}
    assert [sum(reports[call.ticket].cached.values()) for call in calls] == [call.first_start for call in calls]
    assert [reports[call.ticket].unusable for call in calls] == [0, 0, 2 * BLOCK, 0]


def test_state_is_kept_where_a_prompt_parts_from_kv_that_only_another_worker_has(worker):
    tokens = prompt(9)
    run(worker, tokens, shared_blocks=4)
    assert run(worker, tokens[: 4 * BLOCK] + prompt(1)).first_start == 4 * BLOCK


@pytest.mark.parametrize("mode", [CacheMode.READ_ONLY, CacheMode.OFF])
def test_a_request_that_may_not_write_leaves_no_page_in_any_group(worker, mode):
    tokens = prompt()
    call = worker.add("acme", tokens, 3 * BLOCK, cache={"mode": mode})
    while not call.done:
        worker.rig.step()
        assert not cached_pages(worker) or call.done
    worker.rig.settle()
    assert not cached_pages(worker)


@pytest.mark.parametrize("steps", [1, 2, 3, 30, 200])
def test_a_purge_at_any_step_leaves_no_page_of_its_tenant(worker, steps):
    kept = run(worker, other := prompt(), "other")
    pages, tokens = cached_pages(worker), prompt()
    call = worker.add("acme", tokens, 3 * BLOCK)
    for _ in range(steps):
        worker.rig.step()
    purge(worker, PurgeTarget(tenants=frozenset(["acme"])))
    check_answers(worker, [call, kept])
    assert cached_pages(worker) == pages and full_pages(worker) == len(announced(worker))
    assert [run(worker, tokens).first_start, run(worker, other, "other").first_start // BLOCK] == [0, 6]


def test_a_purge_of_a_prefix_takes_the_leaves_from_there_on(worker):
    run(worker, tokens := prompt(), retention=((2, 60.0),))
    (key,) = [block.key for block in announced(worker) if block.depth == 3 and not is_leaf(block.key)]
    purge(worker, PurgeTarget(keys=frozenset([key]), key_tenants=frozenset(["acme"])))
    assert max(block.depth for block in announced(worker)) <= 3 and full_pages(worker) == len(announced(worker))
    assert run(worker, tokens).first_start == 2 * BLOCK


def test_leaves_expire_with_their_spine(worker):
    run(worker, prompt(), "brief", new_tokens=2 * BLOCK, policy=Policy(max_age_s=600))
    assert any(is_leaf(block.key) for block in announced(worker))
    with mock.patch("time.time", return_value=time.time() + 601):
        worker.rig.until(lambda: not cached_pages(worker))
    assert not announced(worker)


@pytest.mark.parametrize("shape", [(12, 4, 40), (4, 350, 20)], ids=["every place", "the whole pool"])
def test_a_quiet_tenant_gets_its_token_in_a_few_steps_when_another_holds(worker, shape):
    noisy = flood(worker, "noisy", *shape)
    steps_until(worker, lambda: noisy[0].tokens)
    (quiet,) = flood(worker, "quiet", 1, 40, 2)
    assert steps_until(worker, lambda: quiet.tokens) <= 8
    assert not noisy[-1].done
    check_answers(worker, [*noisy, quiet])


def test_the_fair_scheduler_counts_the_slots_that_a_request_holds_in_all_groups(worker):
    call, scheduler = worker.add("acme", prompt(12), 2 * BLOCK), worker.rig.scheduler
    steps_until(worker, lambda: len(call.tokens) > 4)
    held = {slot for table in scheduler.kv_cache_manager.get_block_ids(call.request.request_id) for slot in table}
    assert scheduler._holdings().most_slots("other") == len(held - {0})
    worker.rig.settle()
