from concurrent.futures import ThreadPoolExecutor

from kvtier_router.token_cache import MAX_IDLE_S, Owner, TokenCache

BUDGET_BYTES = 100_000
ACME = Owner(b"a", "acme")
QUIET = Owner(b"q", "quiet")
NOBODY = Owner(b"", "acme")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def entries(name, count):
    return [(f"{name} {index}", index.to_bytes(40)) for index in range(count)]


def held(cache, owner, items):
    return cache.get(owner, [text for text, _ in items]) == [packed for _, packed in items]


def test_an_owner_never_finds_the_entries_of_another():
    cache = TokenCache(BUDGET_BYTES)
    cache.put(ACME, [("text", b"1234")])
    assert cache.get(ACME, ["text"]) == [b"1234"]
    assert [cache.get(owner, ["text"]) for owner in (QUIET, Owner(b"other salt", "acme"), NOBODY)] == [[None]] * 3


def test_the_empty_owner_stores_nothing():
    cache = TokenCache(BUDGET_BYTES)
    cache.put(NOBODY, [("text", b"1234")])
    assert (cache.get(NOBODY, ["text"]), cache.size_bytes) == ([None], 0)


def test_a_flood_of_scopes_stays_within_the_budget_and_leaves_a_quiet_tenant_alone():
    cache = TokenCache(BUDGET_BYTES)
    quiet = entries("quiet", 100)
    cache.put(QUIET, quiet)
    for wave in range(50):
        cache.put(Owner(bytes([wave]), "flood"), entries(wave, 50))
        assert cache.size_bytes <= BUDGET_BYTES
    assert held(cache, QUIET, quiet)
    assert held(cache, Owner(bytes([49]), "flood"), entries(49, 50))
    assert not held(cache, Owner(bytes([0]), "flood"), entries(0, 1))


def test_one_huge_entry_pushes_nothing_out():
    cache = TokenCache(BUDGET_BYTES)
    cache.put(ACME, [*entries("small", 10), ("x" * BUDGET_BYTES, b"")])
    assert held(cache, ACME, entries("small", 10))


def test_use_renews_an_entry_and_idleness_ends_it():
    clock = Clock()
    cache = TokenCache(BUDGET_BYTES, clock)
    cache.put(ACME, [("used", b"1"), ("idle", b"2")])
    clock.now = MAX_IDLE_S / 2
    cache.get(ACME, ["used"])
    clock.now = MAX_IDLE_S
    assert cache.get(ACME, ["used", "idle"]) == [b"1", None]


def test_threads_keep_the_count_of_bytes_and_a_sweep_frees_them_all():
    clock = Clock()
    cache = TokenCache(BUDGET_BYTES, clock)

    def work(number):
        owner = Owner(b"a", str(number % 3))
        cache.put(owner, entries(number % 7, 100))
        return cache.get(owner, [f"{number % 7} 5"])[0]

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(work, range(100))) <= {None, (5).to_bytes(40)}
    assert cache.size_bytes > 0
    clock.now = MAX_IDLE_S
    cache.sweep()
    assert cache.size_bytes == 0
