"""What adaptive eviction learns, and what must hold whatever it has learnt."""

import gc
import itertools
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.cache.directory import Directory
from kvtier.cache.entry import Entry
from kvtier.cache.eviction import adaptive
from kvtier.cache.retention import Retentions
from kvtier.core.blocks import Tier
from kvtier.disk_process import messages as m
from kvtier.format.index_row import Stored
from kvtier.store.disk.inventory import Inventory
from kvtier.store.disk.space import DiskSpace
from tests.kvtier.cache.eviction.reuse import Cache, extended, memoryless, returning, sessions

SHORT_RETURN, LONG_RETURN = returning(3, 12, gap=100), returning(12, 3, gap=100)


def keys(chain):
    return [block.key for block in chain]


def trained(slot_count=400):
    cache = Cache(slot_count)
    cache.hit_rate(sessions(600, SHORT_RETURN))
    return cache


@pytest.mark.parametrize(("draw", "slot_count"), [(SHORT_RETURN, 400), (LONG_RETURN, 800)])
def test_it_keeps_whichever_kind_returns_and_lets_scans_pass(draw, slot_count):
    chains = list(sessions(1200, draw))
    best = Cache(20_000, "lru").hit_rate(chains)
    assert Cache(slot_count, "lru").hit_rate(chains) < 0.2 * best
    assert Cache(slot_count).hit_rate(chains) > 0.7 * best


def test_it_keeps_a_part_of_a_loop_that_does_not_fit():
    rng = random.Random(0)
    chains = [extended(rng, [], 8) for _ in range(100)] * 12
    assert Cache(600, "lru").hit_rate(chains) == 0
    assert Cache(600).hit_rate(chains) > 0.2


@pytest.mark.parametrize(("slot_count", "gap"), [(100, 10), (300, 10), (300, 60), (1000, 60)])
def test_it_does_as_well_as_lru_where_only_recency_counts(slot_count, gap):
    chains = list(sessions(600, memoryless(gap)))
    assert Cache(slot_count).hit_rate(chains) > Cache(slot_count, "lru").hit_rate(chains) - 0.01


def test_it_recovers_when_the_traffic_turns_into_its_opposite():
    after = list(sessions(1000, returning(12, 3, gap=40), seed=1))
    rates = []
    for cache in trained(600), Cache(600, "lru"):
        cache.hit_rate(after[:700])
        rates.append(cache.hit_rate(after[700:]))
    assert rates[0] > rates[1] > 0.2


def test_blocks_that_were_favoured_do_not_keep_newcomers_out():
    rng, cache = random.Random(1), Cache(400)
    cache.hit_rate(sessions(1500, returning(3, 12, gap=400)))
    newcomers = [extended(rng, [], 6) for _ in range(30)]
    cache.hit_rate(newcomers * 12)
    assert cache.hit_rate(newcomers) == 1


def test_a_scan_is_admitted_even_among_better_blocks_so_that_it_can_be_retained():
    cache = trained(200)
    retentions = Retentions(cache.directory)
    scan = extended(random.Random(1), [], 120)
    cache.serve(scan)
    for entry in cache.directory.match(keys(scan)):
        retentions.keep(entry, 60)
    cache.hit_rate(sessions(100, SHORT_RETURN, seed=2))
    assert cache.serve(scan) == len(scan)


def test_the_speed_of_time_changes_nothing():
    chains = list(sessions(500, SHORT_RETURN))
    slow, fast = (list(map(Cache(400, tick_s=tick_s).serve, chains)) for tick_s in (1, 0.01))
    assert slow == fast
    assert sum(slow) > 100


def test_it_learns_as_well_with_smaller_blocks():
    large, small = (Cache(400 * n).hit_rate(sessions(600, returning(3 * n, 12 * n, 100))) for n in (1, 8))
    assert small > large - 0.01 > 0.05


def test_a_request_that_resumes_teaches_nothing():
    chains, caches = list(sessions(500, SHORT_RETURN)), [Cache(400), Cache(400)]
    for chain in chains:
        assert caches[0].serve(chain) == caches[1].serve(chain)
        caches[1].directory.use("acme", keys(chain), caches[1].now, again=True)


def test_another_tenants_opposite_flood_spoils_neither_a_share_nor_what_is_learnt():
    chains, flood = list(sessions(600, SHORT_RETURN)), sessions(10_000, LONG_RETURN, seed=1, tenant="other")
    shared, hits = Cache(800), 0
    for chain in chains:
        hits += shared.serve(chain)
        shared.hit_rate(itertools.islice(flood, 3))
    assert hits > 0.9 * sum(map(Cache(400).serve, chains)) > 0
    assert shared.directory.order.usage("acme") == pytest.approx(400, abs=15)


def test_tenants_above_their_shares_divide_the_spare_room_whatever_they_have_learnt():
    cache = Cache(900)
    cache.serve(extended(random.Random(2), [], 1, "small"))
    scans = sessions(2000, lambda _: [(0, 5)], seed=1, tenant="other")
    for pair in zip(sessions(800, SHORT_RETURN), scans, strict=False):
        cache.hit_rate(pair)
    assert cache.directory.order.usage("other") == pytest.approx(450, abs=90)


@settings(max_examples=20)
@given(slot_count=st.integers(20, 400), seed=st.integers())
def test_no_block_is_evicted_before_its_children(slot_count, seed):
    rng, cache = random.Random(f"branches {seed}"), Cache(slot_count)
    seen = [[]]
    for chain in sessions(200, returning(3, 12, gap=slot_count / 5), seed):
        cache.serve(chain)
        seen.append(chain)
        if rng.random() < 0.3:  # a branch, then its generated blocks, and its end
            stem = rng.choice(seen[-30:])
            cache.serve(prompt := extended(rng, stem[: rng.randint(0, len(stem))], rng.randint(1, 4)))
            seen.append(answer := extended(rng, prompt, 1))
            slot = cache.pool.take("acme")
            if prompt[-1].key in cache.directory:
                cache.pool.publish(answer[-1], slot, cache.now)
            else:
                cache.pool.give_back([slot])
            cache.directory.touch(keys(rng.choice(seen[-5:])), cache.now + 0.5)
        assert all(entry.block.parent in cache.directory for entry in cache.directory if entry.block.parent)


def opened_disk(capacity_bytes, restored=()):
    space = DiskSpace(b"n", 1000, (sent := []).append, lambda _: None, eviction="adaptive")
    found = Inventory(b"n")
    found.add(0, [Stored(block, b"n", 500) for block in restored])
    list(space.open(m.Opened([capacity_bytes]), found))
    return space, sent


def serve_from_disk(space, chain, now, generated=0):
    """Records take half of what is reserved for them, and their writes end in reverse."""
    space.directory.use("acme", keys(chain[: len(chain) - generated]), now)
    hits = len(space.directory.match(keys(chain)))
    for block in reversed(list(itertools.takewhile(lambda b: space.reserve(b, now, None) == 0, chain[hits:]))):
        space.unreserve(block, 0)
        space.add(Entry(block, 0, now, 500))
    return hits


def test_the_disk_learns_too_and_evicts_restored_blocks_first():
    restored = extended(random.Random(1), [], 50)
    space, sent = opened_disk(200_000, restored)
    chains = list(sessions(1000, SHORT_RETURN))
    hits = sum(serve_from_disk(space, chain, now) for now, chain in enumerate(chains))
    assert hits > 0.7 * sum(map(Cache(20_000, "lru").serve, chains))
    assert [delete.key for delete in sent[:50]] == keys(restored)[::-1]


def test_generated_blocks_that_reach_the_disk_before_their_parents_still_go_first():
    space, _ = opened_disk(200_000)
    rng = random.Random(1)
    for now, chain in enumerate(sessions(500, SHORT_RETURN)):
        serve_from_disk(space, extended(rng, chain, 2), now, generated=2)
        assert all(entry.block.parent in space.directory for entry in space.directory if entry.block.parent)


@pytest.mark.parametrize("tenants", [1, 1000])
def test_memory_stops_growing_though_nothing_that_is_named_ever_arrives(monkeypatch, tenants):
    monkeypatch.setattr(adaptive, "_MIN_HISTORY_BYTES", 0)
    monkeypatch.setattr(adaptive, "_MAX_LEARNERS", 8)
    rng, directory = random.Random(0), Directory(Tier.HOST, 100, lambda _: None, eviction="adaptive")
    files = ("*/kvtier/cache/*", random.__file__)  # threads of earlier tests allocate too
    sizes, ours = [], [tracemalloc.Filter(True, pattern) for pattern in files]
    tracemalloc.start()
    for now in range(900):
        directory.use(str(now % tenants), [rng.randbytes(32) for _ in range(20)], now)
        if now in (299, 899):
            gc.collect()
            traces = tracemalloc.take_snapshot().filter_traces(ours).traces
            sizes.append(sum(trace.size for trace in traces))
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 30_000  # the 600 runs alone would take eight times that
