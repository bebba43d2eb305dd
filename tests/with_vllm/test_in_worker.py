"""The connector under a worker, driven by vLLM's real scheduler. The test plays the worker's part of the link."""

import itertools
import os
import socket
import threading
import time
from unittest import mock

import pytest
from msgspec.structs import replace

from kvtier.core.blocks import Block, Owner, Policy, RemovalCause, Tier
from kvtier.core.errors import SetupError
from kvtier.core.keys import Scope, block_keys, pack_tokens
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import PurgeTarget
from kvtier.runtime.link import Link
from kvtier.store import messages as tiers
from kvtier_workers import messages as m
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm import versions
from tests import tiny
from tests.with_vllm.rig import BLOCK, Rank, make_config, running

PROMPT = tiny.random_tokens(6 * BLOCK + 5, seed=1)
ACME, ZENITH = Owner("acme", "1"), Owner("zenith", "1")
_TICKETS = map(str, itertools.count())


def root(owner):
    return Scope(b"model", BLOCK, owner.tenant.encode(), "").root()


def keys(prompt, owner=ACME):
    return block_keys(root(owner), pack_tokens(prompt), BLOCK)


class Worker:
    """It has no tiers, so every hit is from vLLM's own cache. `listed` follows the announced changes."""

    def __init__(self, rig, link):
        self.rig, self.link, self.heard, self.listed, self.causes = rig, link, [], set(), {}
        link.send(m.Attach(0))

    def ticket(self, owner=ACME, **fields):
        ticket = next(_TICKETS)
        params = m.CacheParams(root(owner), owner, time.monotonic(), time.time())
        self.link.send(vm.Ticket(ticket, replace(params, **fields)))
        return {"salt": root(owner).hex(), "extra_args": {"kv_transfer_params": {vm.TICKET: ticket}}}

    def run(self, prompt, owner=ACME, **fields):
        cached = self.rig.run(prompt, **self.ticket(owner, **fields))
        self.hear()
        return cached

    def order(self, *messages):
        self.link.send(*messages)
        self.rig.step()
        self.hear()

    def hear(self):
        for message in self.link.receive(0):
            self.heard.append(message)
            for change in message.changes if isinstance(message, m.Changes) else ():
                (self.listed.remove if change.removed else self.listed.add)(change.block.key)
                self.causes[change.block.key] = change.removed

    def last(self, kind):
        self.hear()
        return [message for message in self.heard if isinstance(message, kind)][-1]

    @property
    def cached_blocks(self):
        return len({block.block_hash for block in self.rig.pool.blocks} - {None})


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def worker(request, tiny_model, tmp_path):
    path = f"\0kvtier-test-{os.getpid()}-{next(_TICKETS)}"
    link = {
        "settings": {"data_dir": str(tmp_path), "block_size": BLOCK, "load_policy": "always"},
        "socket": path,
        "host_pool": str(tmp_path / "host"),
    }
    config = make_config(tiny_model, {vm.WORKER_KEY: link}, slots=20, async_scheduling=request.param)
    with socket.create_server(path, family=socket.AF_UNIX) as listener, running(config) as rig:
        yield Worker(rig, Link(listener.accept()[0].detach(), vm.FromScheduler))


def test_the_announced_blocks_are_those_of_vllms_cache_through_evictions_and_a_reset(worker):
    worker.run(PROMPT)
    assert worker.listed == set(keys(PROMPT))
    for seed in range(2, 8):
        worker.run(PROMPT[: seed * 9] + tiny.random_tokens(70, seed))
        assert len(worker.listed) == worker.cached_blocks
    assert RemovalCause.EVICTED in worker.causes.values()
    listed = sum(key in worker.listed for key in keys(PROMPT))
    assert worker.run(PROMPT) == listed * BLOCK < 6 * BLOCK
    worker.rig.reset_device()
    worker.order(m.Ping())
    assert not worker.listed and worker.heard[-1] == m.Ping()


def test_a_report_and_progress_name_the_ticket(worker):
    worker.run(PROMPT[:40])
    worker.run(PROMPT)
    last = [message for message in worker.heard if isinstance(message, vm.Reported)][-1]
    progress = [message for message in worker.heard if isinstance(message, m.Progress) and message.computed]
    assert (last.report.cached[Tier.DEVICE], last.report.written) == (2 * BLOCK, 4 * BLOCK)
    assert [one.computed[last.ticket] for one in progress[1:]] == [6 * BLOCK, len(PROMPT)]
    assert progress[-1].speeds.prefill_token_s > 0


def test_a_request_that_may_not_write_leaves_nothing_in_vllms_cache(worker):
    worker.run(PROMPT[:40])
    assert worker.rig.run(PROMPT, new_tokens=40, **worker.ticket(mode=CacheMode.READ_ONLY)) == 2 * BLOCK
    assert worker.run(PROMPT, mode=CacheMode.OFF) == 0
    assert worker.rig.run(PROMPT, salt=root(ACME).hex()) == 0  # it has no ticket
    assert len(worker.listed) == worker.cached_blocks == 2
    assert worker.run(PROMPT) == 2 * BLOCK


def test_a_purge_takes_its_target_from_vllms_cache_and_no_more(worker):
    worker.run(PROMPT)
    worker.run(PROMPT, ZENITH)
    worker.order(tiers.Purge(1, PurgeTarget(keys=frozenset([keys(PROMPT)[2]]), key_tenants=frozenset(["acme"]))))
    worker.order(tiers.EndPurge(1))
    assert tiers.Done(1, 4) in worker.heard and worker.causes[keys(PROMPT)[5]] == RemovalCause.PURGED
    assert [worker.run(PROMPT), worker.run(PROMPT, ZENITH)] == [2 * BLOCK, 6 * BLOCK]


@pytest.mark.parametrize("steps", [None, 0, 1, 4])
def test_a_request_that_a_purge_meets_anywhere_on_its_way_goes_on_and_leaves_nothing(worker, steps):
    ticket = worker.ticket()
    call = None if steps is None else worker.rig.add(PROMPT, new_tokens=40, **ticket)
    for _ in range(steps or 0):
        worker.rig.step()
    worker.order(tiers.Purge(1, PurgeTarget(tenants=frozenset(["acme"]))), tiers.EndPurge(1))
    call = call or worker.rig.add(PROMPT, new_tokens=40, **ticket)
    worker.rig.settle()
    worker.hear()
    assert (len(call.tokens), worker.listed, worker.cached_blocks) == (40, set(), 0)


def test_a_load_that_a_purge_meets_at_its_end_gives_its_blocks_to_no_other_request(worker, tmp_path):
    rig, chain = worker.rig, keys(PROMPT)
    (tmp_path / "host").write_bytes(bytes(8 * worker.last(m.CacheSpec).block_bytes))
    worker.order(m.Attach(8))
    rig.add(PROMPT, **worker.ticket())
    worker.order(m.Held(worker.last(m.Lookup).lookup_id, bytes([Tier.HOST] * 6)))
    blocks = [Block(key, chain[depth - 1] if depth else None, depth, ACME) for depth, key in enumerate(chain)]
    worker.link.send(tiers.Found(worker.last(tiers.Fetch).fetch_id, 1, blocks, [*range(6)], [Tier.HOST] * 6, True))
    rig.until(lambda: rig.scheduler.finished_recving_kv_req_ids)
    worker.link.send(tiers.Purge(1, PurgeTarget(tenants=frozenset(["acme"]))), tiers.EndPurge(1))
    later = rig.add(PROMPT, **worker.ticket())
    with mock.patch.object(Rank, "compute"):  # the host pool has no real KV
        worker.order(m.Held(worker.last(m.Lookup).lookup_id, bytes(6)))
        rig.until(lambda: later.done)
    assert later.first_start == 0


def test_a_host_pool_that_the_ranks_cannot_use_is_reported_before_any_step(worker, tmp_path):
    (tmp_path / "host").write_bytes(b"too short")
    worker.link.send(m.Attach(8))
    worker.rig.add(PROMPT, **worker.ticket())
    assert "cannot cache for rank 0" in worker.last(m.Failed).reason


def test_a_request_that_overtakes_its_ticket_waits_for_it(worker):
    with mock.patch.object(worker.link, "send") as held_up:
        options = worker.ticket()
    threading.Timer(0.2, worker.link.send, held_up.call_args.args).start()
    worker.rig.run(PROMPT, **options)
    assert worker.last(vm.Reported).report.written == 6 * BLOCK


def test_a_retired_generation_gets_no_cache(worker):
    worker.order(tiers.Retire(frozenset([ACME])))
    assert [worker.run(PROMPT), worker.run(PROMPT), worker.cached_blocks] == [0, 0, 0]


def test_a_block_leaves_vllms_cache_at_its_maximum_age_without_traffic(worker):
    worker.run(PROMPT, policy=Policy(max_age_s=100))
    worker.run(PROMPT, ZENITH)
    with mock.patch("time.time", return_value=time.time() + 101):
        worker.order(m.Ping())
    assert worker.causes[keys(PROMPT)[0]] == RemovalCause.EXPIRED
    assert [worker.run(PROMPT), worker.run(PROMPT, ZENITH)] == [0, 6 * BLOCK]


def test_a_new_maximum_age_applies_to_the_request_that_brings_it(worker):
    worker.run(PROMPT, arrived_wall_at=time.time() - 100)
    assert worker.run(PROMPT, policy=Policy(max_age_s=50)) == 0


def test_pushed_rules_empty_vllms_cache_in_steps_and_nothing_is_hit_meanwhile(worker, monkeypatch):
    other = tiny.random_tokens(6 * BLOCK + 5, seed=2)
    for prompt in (PROMPT, other):
        worker.run(prompt, arrived_wall_at=time.time() - 100)
    monkeypatch.setattr("kvtier.cache.expiry.STEP_BLOCKS", 0)  # the sweep gets nowhere
    worker.order(tiers.Rules({"acme": Policy(max_age_s=50)}), tiers.Flush(1, keys(other), 0.0))
    assert tiers.Done(1, 0) in worker.heard and set(keys(PROMPT)) <= worker.listed
    call = worker.rig.add(PROMPT, **worker.ticket())
    worker.rig.until(lambda: call.done)
    assert call.first_start == 0
    monkeypatch.setattr("kvtier.cache.expiry.STEP_BLOCKS", 1)
    worker.rig.settle()
    worker.hear()
    assert worker.listed == set(keys(PROMPT))


def test_a_block_does_not_stay_longer_for_a_clock_that_steps_back(worker):
    worker.run(PROMPT, policy=Policy(max_age_s=100))
    later, earlier = time.monotonic() + 101, time.time() - 3600
    with mock.patch("time.monotonic", return_value=later), mock.patch("time.time", return_value=earlier):
        worker.order(m.Ping())
    assert not worker.listed


def test_only_an_ordinary_request_lifts_the_mark_of_blocks_that_must_stay_in_memory(worker, tmp_path):
    def marks_after(prompt, **fields):
        call = worker.rig.add(prompt, **worker.ticket(**fields))
        if not worker.listed:
            worker.order(m.Held(worker.last(m.Lookup).lookup_id, bytes(6)))
        worker.rig.until(lambda: call.done)
        worker.order(tiers.Flush(1, keys(PROMPT), 0.0))
        return [block.memory_only for block in worker.last(tiers.Offer).blocks]

    (tmp_path / "host").write_bytes(bytes(8 * worker.last(m.CacheSpec).block_bytes))
    worker.order(m.Attach(8))
    assert marks_after(PROMPT, memory_only=True) == [True] * 6
    assert marks_after(PROMPT, mode=CacheMode.READ_ONLY) == [True] * 6
    assert marks_after(PROMPT[: 2 * BLOCK + 1]) == [False] * 2 + [True] * 4


def test_an_untested_vllm_gets_a_warning_and_an_incompatible_one_an_error(caplog):
    versions.check_version("0.36.2")
    assert not caplog.text
    versions.check_version("0.99.0rc1")
    assert "vLLM '0.99.0rc1' is untested" in caplog.text
    with pytest.raises(SetupError, match=r"vLLM '0\.11\.0' is too old; kvtier is tested with vLLM 0\.32"):
        versions.check_version("0.11.0")
    other = mock.patch("vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1", object)
    with other, pytest.raises(SetupError, match=r"incompatible .*bind_connector_metadata"):
        versions.check_version("0.99.0")
    with mock.patch("vllm.config.VllmConfig", object), pytest.raises(SetupError, match="_resolve_mm_embedding_inputs"):
        versions.check_version("0.99.0")


def test_the_store_learns_the_policy_of_a_prompt_that_is_shorter_than_a_block(worker, tmp_path):
    """The blocks of its answer hold the prompt too."""
    (tmp_path / "host").write_bytes(bytes(8 * worker.last(m.CacheSpec).block_bytes))
    worker.order(m.Attach(8))
    call = worker.rig.add(PROMPT[: BLOCK - 1], new_tokens=4, **worker.ticket(policy=Policy(memory_only=True)))
    worker.rig.until(lambda: call.done)
    offer = worker.last(tiers.Offer)
    before = worker.heard[: worker.heard.index(offer)]
    assert [message.policy for message in before if isinstance(message, tiers.Touch)] == [Policy(memory_only=True)]
