import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvtier.core.blocks import Change, RemovalCause, Tier
from kvtier.store.catalog import Catalog
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.explain import prompt_digests, records
from kvtier_router.explain.prompt_digests import DigestSet, PromptDigests
from kvtier_router.explain.records import RecentRequests, RoutingRecord
from kvtier_router.fleet.watch_input import BadStream, apply_events
from kvtier_router.index import parents as index_parents
from kvtier_router.index import removals as history
from kvtier_router.index.index import Index
from kvtier_router.index.removals import RemovalHistory
from kvtier_workers.service.block_events import block_events
from tests.chains import chain
from tests.mirrors import digest_of

BLOCKS = chain("a", 4)
TREE = [*BLOCKS, *(replace(block, parent=BLOCKS[1].key, depth=2) for block in chain("b", 2))]


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def watching():
    index, clock = Index(), Clock()
    index.history = RemovalHistory(clock)
    return index, clock


def feed(mirror, adverts):
    list(apply_events(mirror, block_events(adverts)))
    return mirror


@given(
    st.lists(st.tuples(st.sampled_from(TREE), st.sampled_from([Tier.DEVICE, Tier.DISK]), st.booleans())),
    st.sampled_from([8, 24, 8192]),
)
def test_a_mirror_knows_which_blocks_have_children_from_updates_and_from_a_snapshot(changes, batch_bytes):
    catalog, mirror = Catalog(), Index().mirror()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index_parents, "BATCH_BYTES", batch_bytes)
        for block, tier, removed in changes:
            if removed:
                catalog.apply(Change(block, tier, RemovalCause.EVICTED))
            else:
                catalog.add_all([block], tier) if tier == Tier.DISK else catalog.apply(Change(block, tier))
            for fed in (feed(mirror, catalog.take_adverts()), feed(Index().mirror(), catalog.snapshot())):
                parents = {block.parent for block in TREE if fed.tiers_of(block.key)} - {None}
                assert {block.key for block in TREE if block.key in fed.parents} == parents
                assert digest_of(fed) == catalog.digest


def test_a_long_chain_keeps_its_parents_and_its_orphans_share_their_ancestors_cause():
    (index, _), catalog, blocks = watching(), Catalog(), chain("a", 20_000)
    catalog.add_all(blocks, Tier.DISK)
    mirror = feed(index.mirror(), catalog.take_adverts())
    assert [block.key in mirror.parents for block in blocks] == [True] * 19_999 + [False]
    assert index.match([mirror], [block.key for block in blocks])[0].disk == 20_000
    catalog.apply(Change(blocks[1], Tier.DISK, RemovalCause.PURGED))
    (other,) = chain("b", 1)
    while not catalog.is_settled:  # other blocks come and go meanwhile
        catalog.apply(Change(other, Tier.DISK))
        catalog.apply(Change(other, Tier.DISK, RemovalCause.EVICTED))
        catalog.settle()
    feed(mirror, catalog.take_adverts())
    assert {index.history.lookup(block.key).latest.cause for block in blocks[1:]} == {RemovalCause.PURGED}
    assert index.history.lookup(blocks[0].key).latest is None


def test_a_partial_parent_is_a_bad_stream():
    with pytest.raises(BadStream, match="7 bytes of parents"):
        list(apply_events(Index().mirror(), [pb.BlockEvent(parents=bytes(7))]))


@pytest.mark.parametrize("seed", range(3))
def test_the_history_gives_the_latest_removal_or_admits_that_it_may_have_forgotten(monkeypatch, seed):
    monkeypatch.setattr(history, "BUCKETS", 64)
    rng, clock, truth = random.Random(seed), Clock(), {}
    kept, keys = RemovalHistory(clock), [rng.randbytes(32) for _ in range(3000)]
    for _ in range(100):
        clock.now += 1
        some, cause = (
            rng.sample(keys, rng.choice([1, 5, 200])),
            rng.choice([RemovalCause.EVICTED, RemovalCause.EXPIRED]),
        )
        kept.removed([(b"".join(some), cause)], 0)
        truth |= dict.fromkeys(some, (cause, clock.now, False))
    pasts = {key: kept.lookup(key) for key in keys}
    assert 500 < sum(past.latest is not None for past in pasts.values()) < len(truth)
    for key, past in pasts.items():
        assert past.latest == truth.get(key) or (not past.latest and truth[key][1] < past.complete_since)


def test_the_tables_of_lost_workers_are_kept_within_bounds_and_then_given_back(monkeypatch):
    monkeypatch.setattr(history, "_MAX_LOST", 2)
    (index, clock), empty_bytes = watching(), Index().used_bytes
    for block in BLOCKS[:3]:
        clock.now += 1
        (mirror := index.mirror()).apply(block.key, Tier.HOST)
        mirror.close()
    pasts = [index.history.lookup(block.key) for block in BLOCKS[:3]]
    assert [(bool(past.latest), past.complete_since) for past in pasts] == [(False, 1001), (True, 1001), (True, 1001)]
    clock.now += 86_401
    assert index.history.lookup(BLOCKS[2].key).latest is None and index.used_bytes == empty_bytes


def test_a_flood_of_digests_takes_only_its_own_room(monkeypatch):
    monkeypatch.setattr(prompt_digests, "MAX_DIGESTS", 1000)
    kept = PromptDigests()
    kept.add("quiet", range(100), 1e9, 0)
    for start in range(0, 50_000, 50):
        kept.add("loud", range(start, start + 50), 1e9, 0)
        assert len(kept) == len(kept.of("quiet")) + len(kept.of("loud")) <= 1000
    assert len(kept.of("quiet")) == 100 and 49_999 in kept.of("loud")


@pytest.mark.parametrize("max_age_s", [601, 3600, 1e9])
def test_a_digest_lasts_long_but_never_past_its_owners_maximum_age(max_age_s):
    kept, added, ages, limit_s = PromptDigests(), set(), [], min(max_age_s, prompt_digests.KEEP_S)
    for now in range(0, 20_000, 10):
        kept.add("a", [now], max_age_s, now)
        added.add(now)
        if not now % prompt_digests.SWEEP_S:
            kept.sweep(now)
            gone = {digest for digest in added if digest not in kept.of("a")}
            added, ages = added - gone, ages + [now - digest for digest in gone]
    assert limit_s / 2 - prompt_digests.SWEEP_S <= min(ages) and max(ages) <= limit_s


@pytest.mark.parametrize("seed", range(3))
def test_a_digest_set_answers_as_a_set_does(seed):
    rng, kept, truth = random.Random(seed), DigestSet(), set()
    pool = [-(2**63), 2**63 - 1, 0, -1, *(rng.getrandbits(64) - 2**63 for _ in range(6000))]
    for _ in range(200):
        kept.update(some := rng.choices(pool, k=rng.choice([0, 1, 7, 70])))
        truth.update(some)
        assert len(kept) == len(truth)
        absent = [digest for digest in pool if digest not in truth]
        for count in (0, 3, 500):
            assert not kept.has_any(others := rng.sample(absent, count))
            assert all(kept.has_any([*others, digest]) for digest in [*some[:1], *rng.sample(list(truth), bool(truth))])
    assert {digest for digest in pool if digest in kept} == truth


@pytest.fixture
def traced_bytes():
    """Without what threads of earlier tests allocate meanwhile."""
    own = [tracemalloc.Filter(True, name) for name in (__file__, "*/kvtier_router/*", "*/numpy/*")]
    tracemalloc.start()
    yield lambda: sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(own).traces)
    tracemalloc.stop()


def test_a_digest_takes_under_16_bytes(traced_bytes):
    kept = PromptDigests()
    for start in range(0, 40_000, 5):
        kept.add(str(start % 4), [hash((number,)) for number in range(start, start + 5)], 1e9, 0)
    assert len(kept) == 40_000 and traced_bytes() < 16 * len(kept)


def test_the_records_take_no_more_memory_under_turnover_than_when_first_full(monkeypatch, traced_bytes):
    monkeypatch.setattr(records, "MAX_RECORDS", 10_000)
    kept, sizes = RecentRequests(), []
    for number in range(30_000):
        kept.add(f"{number:08}", RoutingRecord("model", 0.0))
        if number % 500 == 0 and number >= 10_000:
            sizes.append(traced_bytes())
    assert max(sizes) < 1.03 * sizes[0]
    found = [bool(kept.find(f"{number:08}")) for number in (0, 19_999, 20_000, 25_000, 29_999)]
    assert found == [False, False, True, True, True]
