from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.core.keys import block_keys, pack_tokens
from kvtier.fairness import tenant_cache
from kvtier.fairness.tenant_cache import MAX_IDLE_S, CachePartition, Epochs, TenantCache, partition_for
from kvtier_router.text.key_cache import KeyCache

BUDGET_BYTES = 100_000
ACME = CachePartition(b"a", "acme")
QUIET = CachePartition(b"q", "quiet")
NOBODY = CachePartition(b"", "acme")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def entries(name, count):
    return [(f"{name} {index}", index.to_bytes(40)) for index in range(count)]


def held(cache, owner, items):
    return cache.get(owner, [text for text, _ in items]) == [packed for _, packed in items]


def test_an_owner_never_finds_the_entries_of_another():
    cache = TenantCache(BUDGET_BYTES)
    cache.put(ACME, [("text", b"1234")])
    assert cache.get(ACME, ["text"]) == [b"1234"]
    assert [cache.get(owner, ["text"]) for owner in (QUIET, CachePartition(b"other salt", "acme"), NOBODY)] == [
        [None]
    ] * 3


def test_the_empty_owner_stores_nothing():
    cache = TenantCache(BUDGET_BYTES)
    cache.put(NOBODY, [("text", b"1234")])
    assert (cache.get(NOBODY, ["text"]), cache.size_bytes) == ([None], 0)


def test_a_flood_of_scopes_stays_within_the_budget_and_leaves_a_quiet_tenant_alone():
    cache = TenantCache(BUDGET_BYTES)
    quiet = entries("quiet", 100)
    cache.put(QUIET, quiet)
    for wave in range(50):
        cache.put(CachePartition(bytes([wave]), "flood"), entries(wave, 50))
        assert cache.size_bytes <= BUDGET_BYTES
    assert held(cache, QUIET, quiet)
    assert held(cache, CachePartition(bytes([49]), "flood"), entries(49, 50))
    assert not held(cache, CachePartition(bytes([0]), "flood"), entries(0, 1))


def test_one_huge_entry_pushes_nothing_out():
    cache = TenantCache(BUDGET_BYTES)
    cache.put(ACME, [*entries("small", 10), ("x" * BUDGET_BYTES, b"")])
    assert held(cache, ACME, entries("small", 10))


def test_use_renews_an_entry_and_idleness_ends_it():
    clock = Clock()
    cache = TenantCache(BUDGET_BYTES, clock)
    cache.put(ACME, [("used", b"1"), ("idle", b"2")])
    clock.now = MAX_IDLE_S / 2
    cache.get(ACME, ["used"])
    clock.now = MAX_IDLE_S
    assert cache.get(ACME, ["used", "idle"]) == [b"1", None]


def test_threads_keep_the_count_of_bytes_and_a_sweep_frees_them_all():
    clock = Clock()
    cache = TenantCache(BUDGET_BYTES, clock)

    def work(number):
        owner = CachePartition(b"a", str(number % 3))
        cache.put(owner, entries(number % 7, 100))
        return cache.get(owner, [f"{number % 7} 5"])[0]

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(work, range(100))) <= {None, (5).to_bytes(40)}
    assert cache.size_bytes > 0
    clock.now = MAX_IDLE_S
    cache.sweep()
    assert cache.size_bytes == 0


def test_a_maximum_age_changes_the_scope_in_time_or_rules_caching_out():
    def scopes(max_age_s):
        return [partition_for(max_age_s, b"a", "acme", now).scope for now in (0, 999, 1000)]

    first, same, later = scopes(MAX_IDLE_S + 1000)
    assert first == same != later
    assert (set(scopes(MAX_IDLE_S)), len(set(scopes(float("inf"))))) == ({b""}, 1)


@given(st.lists(st.tuples(st.sampled_from([b"a", b"b"]), st.lists(st.integers(0, 1), max_size=6)), max_size=8))
def test_cached_keys_equal_fresh_ones(prompts):
    cache = KeyCache()
    for root, parts in prompts:
        packed = pack_tokens([token for part in parts for token in [part] * 40])
        assert cache.block_keys(ACME, root, packed, 2) == block_keys(root, packed, 2)


def test_clearing_drops_one_tenants_entries_or_all():
    cache = TenantCache(1 << 20)
    owners = [CachePartition(b"scope", "a"), CachePartition(b"other scope", "a"), CachePartition(b"scope", "b")]
    for owner in owners:
        cache.put(owner, [("text", b"value")])
    cache.clear("a")
    assert [cache.get(owner, ["text"]) for owner in owners] == [[None], [None], [b"value"]]
    cache.clear(None)
    assert (cache.get(owners[2], ["text"]), cache.size_bytes) == ([None], 0)


@pytest.mark.parametrize(("purged", "kept"), [("a", [None, b"value"]), (None, [None, None])])
def test_nothing_is_added_from_an_epoch_that_has_ended(purged, kept):
    cache, epochs = TenantCache(1 << 20), Epochs()
    early = [CachePartition(b"scope", tenant, epochs.of(tenant)) for tenant in "ab"]
    epochs.end(purged)
    for partition in early:
        cache.put(partition, [("text", b"value")])
    assert [cache.get(partition, ["text"])[0] for partition in early] == kept
    cache.put(late := CachePartition(b"scope", "a", epochs.of("a")), [("text", b"value")])
    assert cache.get(late, ["text"]) == [b"value"]


def test_a_long_sweep_lets_requests_use_the_cache_meanwhile(monkeypatch):
    cache, found = TenantCache(100 * BUDGET_BYTES, clock := Clock()), []
    cache.put(ACME, entries("old", 2500))
    clock.now = MAX_IDLE_S
    cache.put(ACME, fresh := entries("fresh", 3))
    size_bytes = cache.size_bytes
    monkeypatch.setattr(tenant_cache, "sleep", lambda _: found.append(held(cache, ACME, fresh)))
    cache.sweep()
    assert found == [True, True] and cache.size_bytes < size_bytes / 100 and held(cache, ACME, fresh)


def test_cached_keys_cover_the_tokens_that_a_draft_reads_past_the_end_of_a_run():
    cache, root, start = KeyCache(), b"r" * 32, list(range(32 * 4))
    for end in ([], [1], [1, 2], [1, 3], [2, 2], [1, 2, *start]):
        packed = pack_tokens(start + end)
        assert cache.block_keys(ACME, root, packed, 4, 2) == block_keys(root, packed, 4, lookahead=2)
