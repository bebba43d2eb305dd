import random

import pytest
from msgspec.structs import replace

from kvtier.cache.hit_plan import plan_hit
from kvtier.core.blocks import Peer, Tier
from kvtier.core.groups import FULL, STATE, Group, leaf_key, pages_to_resume
from kvtier_router.fleet.view import Prefill, WorkerView
from kvtier_router.index.index import Index
from kvtier_router.routing.policy import choose
from tests.chains import chain
from tests.router.routing.test_policy import KEYS, SPEEDS, TOKENS

HYBRID = (STATE, STATE, STATE)
WINDOWS = (Group("window", 8),) * 2
BUSY = [Prefill(0, 20_000)] * 8


@pytest.fixture
def index():
    return Index()


@pytest.fixture
def worker(index):
    def make(name, blocks=0, points=(), tier=Tier.HOST, groups=HYBRID, load=(), peers=False, device_tokens=10**6):
        view = WorkerView(name, device_tokens, 8, "me-", index.mirror(), f"{name}:1" if peers else "", groups)
        pages = [page for point in points for page in pages_to_resume(groups, point)]
        view.mirror.apply(b"".join(KEYS[:blocks] + [leaf_key(KEYS[depth], group) for group, depth in pages]), tier)
        speeds = replace(SPEEDS, peer_token_s=1e-4)
        view.update(1, [(f"other-{number}", prefill) for number, prefill in enumerate(load)], speeds)
        return view

    return make


def choice(index, *workers, keys=KEYS, sources=()):
    return choose(index, workers, keys, TOKENS, 32, sources=sources)


def branch(shared, name):
    return [*KEYS[:shared], *(block.key for block in chain(name, 100 - shared))]


def send(index, workers, keys, serial, breakpoints=()):
    chosen = choice(index, *workers, keys=keys)
    points = chosen.resume_points(TOKENS, 32, breakpoints)
    chosen.worker.begin(f"me-{serial}", Prefill(chosen.cached_tokens, TOKENS), keys, chosen.settled_blocks, 1, points)
    return chosen.worker.name, chosen.cached_tokens // 32


@pytest.mark.parametrize("seed", range(40))
def test_the_index_finds_the_points_that_plan_hit_finds(index, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("kvtier_router.index.resuming._PROBES_AT_ONCE", rng.choice([1, 1 << 16]))
    kinds = [STATE, Group("window", 0), Group("window", 3), Group("window", 9), Group("window", 2**32 - 1)]
    models = [(), *(tuple(rng.choices(kinds, k=rng.randint(1, 3))) for _ in range(2))]
    mirrors, expected = [index.mirror() for _ in range(20)], []
    for mirror in mirrors:
        mirror.set_groups(groups := rng.choice(models))
        stored, spine = sorted(rng.choices([0, 1, 5, 20, 70, 100], k=2))
        points = [rng.randint(0, spine) for _ in range(rng.choice([0, 1, 3, 30]))]
        pages = [page for point in points for page in pages_to_resume(groups, point) if rng.random() < 0.97]
        leaves = {page: rng.choices([Tier.DEVICE, Tier.HOST, Tier.DISK], [1, 10, 10])[0] for page in pages}
        mirror.apply(b"".join(KEYS[:spine]), Tier.DEVICE)
        mirror.apply(b"".join(KEYS[:stored]), Tier.DEVICE | Tier.HOST)
        for (group, depth), tier in leaves.items():
            mirror.apply(leaf_key(KEYS[depth], group), tier)
        own, served = (
            plan_hit(101, 1, [(Tier.HOST, end)], skip, groups, lambda *page, held=leaves: held.get(page))
            for end, skip in [(spine, ()), (stored, [Tier.DEVICE])]
        )
        expected.append((own, served.tokens))
    for match, (own, served) in zip(index.match(mirrors, KEYS), expected, strict=True):
        assert (match.resumable, match.resume.stored if match.resume else match.stored) == (own.tokens, served)
        assert all(match.resume.pages[group - 1][depth - own.tokens] == tier for group, depth, tier in own.leaves)


@pytest.mark.parametrize("groups", [HYBRID, WINDOWS, (FULL, STATE)])
def test_a_snapshot_beats_more_kv_without_one(index, worker, groups):
    chosen = choice(index, worker("kv", 100, [10], groups=groups), worker("snapshot", 60, [60], groups=groups))
    assert (chosen.worker.name, chosen.cached_tokens) == ("snapshot", 60 * 32)


@pytest.mark.parametrize(("groups", "pages"), [(HYBRID, 63), (WINDOWS, 76), ((FULL, STATE), 121)])
def test_a_load_is_priced_by_the_pages_that_move(index, worker, groups, pages):
    (option,) = choice(index, worker("w", 100, [20, 60], Tier.DISK, groups)).options
    assert option[-1].load_s == pytest.approx(pages * 32 * SPEEDS.disk_token_s)


def test_kv_on_the_device_loads_only_its_snapshot(index, worker):
    view = worker("w", 100, [60], Tier.DISK)
    view.mirror.apply(b"".join(KEYS), Tier.DEVICE | Tier.DISK)
    assert choice(index, view).options[0][-1].load_s == pytest.approx(3 * 32 * SPEEDS.disk_token_s)


def test_a_prefixs_second_use_goes_to_its_kv_unless_the_queue_is_long(index, worker):
    assert choice(index, worker("idle"), worker("kv", 90, load=[Prefill(0, 1000)])).worker.name == "kv"
    chosen = choice(index, worker("idle"), worker("kv", 90, load=BUSY))
    assert (chosen.worker.name, chosen.resume_points(TOKENS, 32)) == ("idle", [0, 90, 100])


def test_a_request_in_flight_is_resumable_only_where_it_will_keep_its_state(index, worker):
    workers = [worker("a")]
    assert send(index, workers, KEYS, 0, breakpoints=[30]) == ("a", 0)
    assert [send(index, workers, branch(70, serial), serial) for serial in (1, 2)] == [("a", 30), ("a", 70)]
    assert (choice(index, *workers).cached_tokens, send(index, workers, branch(29, 3), 3)) == (3200, ("a", 0))
    for serial in range(4):
        workers[0].end(f"me-{serial}")
    workers[0].mirror.apply(b"".join(KEYS), Tier.DEVICE)
    assert choice(index, *workers).cached_tokens == 0 and not index._points._holders


def test_the_third_use_follows_the_second_before_its_snapshot_is_announced(index, worker):
    workers = [worker("idle"), worker("kv", 100, [100], Tier.DEVICE)]
    assert [send(index, workers, branch(90, serial), serial) for serial in (1, 2)] == [("kv", 0), ("kv", 90)]


def test_a_peer_is_named_for_the_point_that_it_can_serve(index, worker):
    sources = [worker("kv", 100, [10], peers=True), worker("snapshot", 90, [60], peers=True)]
    chosen = choice(index, worker("w", peers=True), sources=sources)
    assert (chosen.peer, chosen.cached_tokens) == (Peer("snapshot:1", 60), 60 * 32)
    assert choice(index, worker("w", peers=True), sources=[worker("kv", 100, peers=True)]).peer is None
    assert choice(index, worker("w", 70, [70], peers=True), sources=sources).peer is None


def test_a_worker_with_the_kv_fetches_only_the_snapshot(index, worker):
    chosen = choice(index, worker("w", 100, [10], peers=True), sources=[worker("peer", 60, [60], peers=True)])
    assert chosen.peer == Peer("peer:1", 60)
    assert chosen.options[0][-1].load_s == pytest.approx(32 * (60 * SPEEDS.host_token_s + 3 * 1e-4))


def test_states_and_windows_count_toward_a_full_pool(index, worker):
    def cost_s(groups):
        view = worker("w", groups=groups, load=[Prefill(1000, 1000)] * 4, device_tokens=8000)
        return choice(index, view).cost_s

    assert cost_s(()) < cost_s(HYBRID) < cost_s(WINDOWS) < cost_s(WINDOWS * 3)
