"""Where a model with windows or recurrent state resumes, what it loads, and how many pages it holds."""

import random

import pytest

from kvtier.core.blocks import Peer, RemovalCause, Tier
from kvtier.core.groups import STATE, group_of, leaf_key, window
from kvtier.core.modes import CacheMode
from kvtier.store.messages import Fetch
from kvtier_workers.engine.groups.paging import Paging
from tests.workers.rig import BLOCK, Rig, expected_answer, keys_of

WINDOW = window(2 * BLOCK + 1, BLOCK)
WINDOWS, STATES, ONLY_WINDOWS = Paging((WINDOW,) * 3), Paging((STATE,) * 3), Paging(spine=WINDOW)
mixed = pytest.mark.parametrize("paging", [WINDOWS, STATES], ids=["windows", "states"])
every_kind = pytest.mark.parametrize(
    "paging", [WINDOWS, STATES, ONLY_WINDOWS], ids=["windows", "states", "only windows"]
)


def text(blocks, seed=0):
    return random.Random(seed).choices(range(3, 90), k=blocks * BLOCK)


def prompt(*parts):
    """One token past its last block."""
    return [*(token for part in parts for token in part), 1]


class WatchedRig(Rig):
    def __init__(self, paging, device=200, host=400, disk=0, **shape):
        super().__init__(device, host, disk, paging=paging, **shape)
        self.fetched, self.most_held = [], 0

    def step_service(self):
        self.fetched += [key for message in self.to_service if isinstance(message, Fetch) for key in message.keys]
        super().step_service()

    def run_batch(self, batch):
        self.most_held = max(self.most_held, *(work.sequence.table.size for work in batch))
        super().run_batch(batch)

    def hit_blocks(self, tokens, max_tokens=1, **options):
        self.ask(tokens, max_tokens, **options)
        return sum(self.last_report.cached.values()) // BLOCK

    @property
    def last_report(self):
        return self.reports[str(len(self.requests) - 1)]

    def empty_device(self):
        while self.engine.pool.directory.idle_count:
            self.engine.pool.evict()
        self.settle()
        self.fetched.clear()

    def points(self):
        """The depths after which group 1 has a page."""
        return sorted({entry.block.depth for entry in self.entries() if group_of(entry.block.key) == 1})


@pytest.mark.parametrize(("paging", "blocks"), [(WINDOWS, 88), (STATES, 91), (ONLY_WINDOWS, 200)])
def test_a_pool_holds_a_prompt_several_times_as_long_as_with_a_page_in_every_group(paging, blocks):
    assert paging.longest_tokens(100, BLOCK, 200 * BLOCK) == blocks * BLOCK
    rig = WatchedRig(paging, device=100, context=200 * BLOCK, batch_tokens=64)
    rig.ask(text(blocks)[:-9], 10)
    rig.assert_nothing_lost()


@every_kind
def test_a_running_request_holds_only_its_last_pages_of_a_group(paging):
    rig = WatchedRig(paging, batch_tokens=BLOCK)
    rig.ask(text(20), 20 * BLOCK)
    assert rig.most_held <= paging.pages(40) <= 40 + 3 * 4


@pytest.mark.parametrize(("paging", "points"), [(WINDOWS, [3, 4, 9, 10, 14, 15]), (STATES, [4, 10, 15])])
def test_pages_are_kept_only_at_breakpoints_and_at_the_ends_of_the_prompt_and_the_answer(paging, points):
    rig, first = WatchedRig(paging, batch_tokens=27), prompt(text(10))
    rig.ask(first, 5 * BLOCK + 1, retention=((4, 60.0),))
    assert rig.points() == points
    assert rig.hit_blocks(prompt(text(4), text(3, seed=1))) == 4
    assert rig.hit_blocks(prompt(text(10), text(3, seed=1))) == 10
    assert rig.hit_blocks(prompt(first, expected_answer(first, 5 * BLOCK + 1))) == 15


@mixed
@pytest.mark.parametrize("extra_tokens", range(BLOCK))
def test_the_third_use_of_a_shared_prefix_hits_wherever_it_ends(paging, extra_tokens):
    rig, shared = WatchedRig(paging, batch_tokens=23), text(9)[: 8 * BLOCK + extra_tokens]
    assert [rig.hit_blocks(prompt(shared, text(6, seed))) for seed in (1, 2)] == [0, 0]
    assert rig.last_report.unusable == 8 * BLOCK
    assert rig.hit_blocks(prompt(shared, text(6, seed=3))) == 8


@every_kind
def test_a_burst_computes_its_shared_prefix_once(paging):
    rig = WatchedRig(paging)
    ids = [rig.submit(prompt(text(12), text(5, seed))) for seed in range(1, 5)]
    rig.settle()
    assert [sum(rig.reports[each].cached.values()) // BLOCK for each in ids] == [0, 12, 12, 12]


@pytest.mark.parametrize(("paging", "pages"), [(WINDOWS, 20 + 3 * 2), (STATES, 20 + 3), (ONLY_WINDOWS, 2)])
@pytest.mark.parametrize("tier", [Tier.HOST, Tier.DISK, Tier.PEER])
def test_a_hit_loads_the_spine_and_only_the_last_pages_of_each_group(paging, pages, tier):
    rig, options = WatchedRig(paging, disk=400, staging=tier == Tier.DISK), {}
    first = rig.wire.peers["peer"] = WatchedRig(paging) if tier == Tier.PEER else rig
    first.ask(prompt(text(20)), retention=((7, 60.0),))
    rig.empty_device()
    if tier == Tier.PEER:
        options["peer"] = Peer("peer", 20)
    assert rig.hit_blocks(prompt(text(20), text(2, seed=1)), 3, **options) == 20
    assert (rig.last_report.cached[tier], len(rig.fetched)) == (20 * BLOCK, pages)


@mixed
def test_a_load_that_lacks_its_last_page_falls_back_to_the_devices_point(paging):
    rig, tokens = WatchedRig(paging, disk=400), prompt(text(20))
    rig.ask(tokens)
    rig.empty_device()
    rig.ask(prompt(text(6)))
    last_page = rig.host.directory.get(leaf_key(keys_of(tokens)[19], 3))
    rig.host.directory.remove(last_page, RemovalCause.EVICTED)
    rig.disk_failure_rate = 1.0
    assert rig.hit_blocks(tokens, 3) == 6
    assert rig.last_report.miss_reason == "load_failed"
    assert rig.hit_blocks(tokens, 3) == 20
    rig.assert_nothing_lost()


@every_kind
def test_a_peer_that_fails_gives_way_to_the_workers_own_tiers(paging):
    rig = WatchedRig(paging)
    rig.ask(prompt(text(10)))
    rig.empty_device()
    assert rig.hit_blocks(prompt(text(10), text(10, seed=1)), 3, peer=Peer("dead", 20)) == 10


@mixed
def test_a_preempted_request_resumes_where_it_stopped(paging):
    rig = WatchedRig(paging, device=paging.pages(30) + 12, batch_tokens=32)
    prompts = [prompt(text(3, seed)) for seed in range(2)]
    ids = [rig.submit(tokens, 25 * BLOCK) for tokens in prompts]
    rig.settle()
    assert [rig.answers[each] for each in ids] == [expected_answer(tokens, 25 * BLOCK) for tokens in prompts]
    assert (preemptions := rig.engine.scheduler.preemptions)
    computed = sum(end - start for batch in rig.batches for _, start, end in batch)
    assert computed <= 2 * 28 * BLOCK + preemptions * BLOCK


@every_kind
def test_a_request_that_does_not_write_leaves_no_page(paging):
    rig = WatchedRig(paging)
    rig.ask(prompt(text(10)), 9, mode=CacheMode.READ_ONLY)
    assert not rig.entries()
    rig.assert_nothing_lost()


@every_kind
@pytest.mark.parametrize("head_on", ["device", "host"])
def test_a_prefix_that_is_retained_by_a_hit_stays_in_the_routers_index(paging, head_on):
    rig, tokens = WatchedRig(paging, device=60, host=60), prompt(text(8))
    rig.ask(tokens)
    if head_on == "host":
        rig.empty_device()
    for entry in list(rig.host.directory) if head_on == "device" else ():
        rig.host.directory.remove(entry, RemovalCause.EVICTED)
    assert rig.hit_blocks(tokens, retention=((8, 3600.0),)) == 8
    for seed in range(1, 13):
        rig.ask(prompt(text(12, seed)))
    assert all(map(rig.index.tiers_of, keys_of(tokens)))
    assert rig.hit_blocks(tokens) == 8
