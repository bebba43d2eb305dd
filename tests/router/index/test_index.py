import itertools
import mmap
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.core.keys import split_keys
from kvtier.core.watch_digest import DIGEST_MODULUS, digest_blocks
from kvtier_router.index.index import Index, Match
from kvtier_router.index.pages import PAGE_BYTES
from kvtier_router.index.table import TableFull
from tests.mirrors import digest_of, holds

NOTHING = Match(0, 0, 0, 0, 0)


@pytest.fixture(params=[1, 1000], ids=["together", "one by one"])
def _either_search(request, monkeypatch):
    monkeypatch.setattr("kvtier_router.index.search._MANY_TABLES", request.param)


def random_keys(rng, count):
    return split_keys(rng.randbytes(32 * count))


def walk(held, expected, keys):
    """The reference: one key after another."""
    announced = [held.get(key, 0) for key in keys]
    tiers = itertools.takewhile(bool, (t | (key in expected) for key, t in zip(keys, announced, strict=True)))
    fastest = [t & -t for t in tiers]
    settled, stored = (len(list(itertools.takewhile(lambda t, bits=bits: t & bits, announced))) for bits in (1, 6))
    return Match(fastest.count(1), fastest.count(2), fastest.count(4), settled, stored)


def branching_chains(rng):
    chains = [random_keys(rng, rng.randrange(70))]
    for _ in range(8):
        stem = rng.choice(chains)
        chains.append(stem[: rng.randint(0, len(stem))] + random_keys(rng, rng.choice([0, 1, 5, 40])))
    return chains


def filled(index, held):
    mirror = index.mirror()
    for key, tiers in held.items():
        mirror.apply(key, tiers)
    return mirror


def prefixes_in_tiers(rng, chains):
    held = {}
    for tier in rng.choices([1, 2, 4], k=rng.randrange(8)):
        chain = rng.choice(chains)
        for key in chain[: rng.randint(0, len(chain) + 9)]:
            held[key] = held.get(key, 0) | tier
    return held


@pytest.mark.usefixtures("_either_search")
def test_matches_equal_a_walk_where_each_tier_holds_a_prefix():
    for seed in range(60):
        rng, index = random.Random(seed), Index()
        chains = branching_chains(rng)
        helds = [prefixes_in_tiers(rng, chains) for _ in range(6)]
        mirrors, flights = [filled(index, held) for held in helds], []
        for _ in range(40):
            keys, worker = rng.choice(chains), rng.randrange(6)
            if rng.random() < 0.6:
                start = walk(helds[worker], (), keys).settled
                flights.append((worker, keys[start:], mirrors[worker].expect(keys, start)))
            elif flights:
                flights.pop(rng.randrange(len(flights)))[2].release()
            keys, asked = rng.choice(chains), rng.sample(range(6), rng.randrange(7))
            coming = [{key for w, some, _ in flights if w == worker for key in some} for worker in range(6)]
            assert index.match([mirrors[w] for w in asked], keys) == [walk(helds[w], coming[w], keys) for w in asked]


@pytest.mark.usefixtures("_either_search")
def test_the_length_is_exact_whatever_the_tiers_and_wherever_expected_blocks_start():
    for seed in range(150):
        rng, index = random.Random(seed), Index()
        chains = branching_chains(rng)
        helds = [{key: rng.randint(1, 7) for key in prefixes_in_tiers(rng, chains)} for _ in range(4)]
        mirrors, coming = [filled(index, held) for held in helds], [set() for _ in helds]
        for worker in rng.choices(range(4), k=8):
            start = rng.randint(0, len(keys := rng.choice(chains)))
            mirrors[worker].expect(keys, start)
            coming[worker].update(keys[start:])
        for keys in chains:
            for match, held, expected in zip(index.match(mirrors, keys), helds, coming, strict=True):
                assert match.blocks == walk(held, expected, keys).blocks
                assert min(match.device, match.host, match.disk) >= 0
                assert match.settled <= match.device
                assert match.stored <= walk(held, (), keys).blocks


@given(st.lists(st.tuples(st.lists(st.integers(0, 39)), st.integers(0, 7))))
def test_a_mirror_equals_a_dict_even_if_its_keys_crowd_one_bucket(events):
    keys = [b"\x07" + key[1:7] + b"\0" + key[8:] for key in random_keys(random.Random(0), 40)]
    mirror, held = Index().mirror(), {}
    for numbers, tiers in events:
        mirror.apply(b"".join(keys[number] for number in numbers), tiers)
        held |= {keys[number]: tiers for number in numbers}
        assert len(mirror) == sum(map(bool, held.values()))
        assert all(mirror.tiers_of(key) == held.get(key, 0) for key in keys)


@pytest.mark.usefixtures("_either_search")
def test_memory_follows_the_entries_up_through_churn_and_down():
    rng, index = random.Random(0), Index()
    mirror, batches = index.mirror(), []
    for added, removed in [(1, 0)] * 30 + [(1, 1)] * 90 + [(0, 1)] * 27:
        for _ in range(added):
            batches.append(rng.randbytes(32_000))
            mirror.apply(batches[-1], 6)
        for _ in range(removed):
            mirror.apply(batches.pop(rng.randrange(len(batches))), 0)
        assert index.used_bytes <= 100 * len(mirror)
    keys = split_keys(b"".join(batches))
    assert holds(mirror, dict.fromkeys(keys, 6))
    assert index.match([mirror], keys + random_keys(rng, 125)) == [Match(0, 3000, 0, 0, 3000)]
    assert digest_of(mirror) == digest_blocks(b"".join(keys), 6) % DIGEST_MODULUS


class Unmovable(mmap.mmap):
    def resize(self, size_bytes):
        raise SystemError("mmap: resizing not available--no mremap()")


@pytest.mark.parametrize("kind", [mmap.mmap, Unmovable])
def test_the_index_outgrows_its_first_mapping(monkeypatch, kind):
    monkeypatch.setattr("kvtier_router.index.pages._FIRST_BYTES", 4 * PAGE_BYTES)
    monkeypatch.setattr(mmap, "mmap", kind)
    index, keys = Index(), random_keys(random.Random(0), 2000)
    mirrors = [index.mirror() for _ in range(20)]
    for mirror in mirrors:
        mirror.apply(b"".join(keys), 1)
    matches = index.match(mirrors, keys)
    assert matches[0] == Match(2000, 0, 0, 2000, 0)
    assert all(match is matches[0] for match in matches)


@pytest.mark.usefixtures("_either_search")
def test_a_closed_mirror_gives_up_its_memory_and_stays_harmless():
    index, keys = Index(), random_keys(random.Random(0), 3000)
    old, new = index.mirror(), index.mirror()
    old.apply(b"".join(keys), 4)
    expected, used_bytes = old.expect(keys, 0), index.used_bytes
    old.close()
    old.close()
    new.apply(b"".join(keys), 2)
    old.apply(b"".join(keys), 0)
    old.apply(keys[0], 1)
    expected.release()
    expected.release()
    assert index.match([old, new], keys) == [NOTHING, Match(0, 3000, 0, 0, 3000)]
    assert (len(old), index.used_bytes) == (0, used_bytes)


def test_what_a_closed_mirror_expected_is_dropped_though_no_update_will_release_it():
    index, keys = Index(), random_keys(random.Random(0), 9)
    lost, other = index.mirror(), index.mirror()
    for mirror, length in ((lost, 9), (other, 5), (lost, 3)):
        mirror.expect(keys[:length], 0)
    lost.close()
    lost.expect(keys, 0)
    assert index.match([lost, other], keys) == [NOTHING, Match(5, 0, 0, 0, 0)]


def test_a_mirror_that_can_grow_no_further_misses_some_blocks_and_keeps_its_count_and_digest(monkeypatch):
    monkeypatch.setattr("kvtier_router.index.table._MAX_PAGES", 2)
    mirror, keys = Index().mirror(), random_keys(random.Random(0), 3000)
    mirror.apply(b"".join(keys), 4)
    assert 2700 < sum(mirror.tiers_of(key) == 4 for key in keys) < len(mirror) == 3000
    mirror.apply(b"".join(keys[:1000]), 0)
    mirror.apply(b"".join(keys[1000:]), 6)
    assert (len(mirror), digest_of(mirror)) == (2000, digest_blocks(b"".join(keys[1000:]), 6) % DIGEST_MODULUS)
    mirror.apply(b"".join(keys), 0)
    assert (len(mirror), digest_of(mirror)) == (0, 0)


def test_keys_that_are_not_random_are_refused_before_they_take_much_memory(monkeypatch):
    monkeypatch.setattr("kvtier_router.index.table._MAX_ASIDE", 10)
    index = Index()
    with pytest.raises(TableFull, match="no place"):
        index.mirror().apply(b"".join(b"same" + bytes([number]) * 28 for number in range(19)), 1)
    assert index.used_bytes < 20 * PAGE_BYTES
