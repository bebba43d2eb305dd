from collections import Counter

from msgspec.structs import replace

from kvtier.core.blocks import Peer, Tier
from kvtier.core.costs import Speeds
from kvtier_router.fleet.view import Prefill, WorkerView
from kvtier_router.index.index import Index
from kvtier_router.routing.policy import choose
from tests.chains import chain

SPEEDS = Speeds(prefill_token_s=1e-3, host_token_s=1e-5, disk_token_s=1e-4, request_s=8.0, step_s=0.5)
KEYS = [block.key for block in chain("document", 100)]
TOKENS = 3220
INDEX = Index()


def worker(name, blocks=0, tier=Tier.DEVICE, load=(), speeds=SPEEDS, peers=False, device_tokens=10**6):
    view = WorkerView(name, device_tokens, 8, "me-", INDEX.mirror(), f"{name}:1" if peers else "")
    view.mirror.apply(b"".join(KEYS[:blocks]), tier)
    view.update(1, [(f"other-{index}", prefill) for index, prefill in enumerate(load)], speeds)
    return view


def chosen(*workers):
    return choose(INDEX, workers, KEYS, TOKENS, 32).worker.name


def test_the_longest_match_wins_even_from_disk():
    assert chosen(worker("none"), worker("short", 60), worker("long", 100, Tier.DISK)) == "long"


def test_of_equal_matches_the_faster_tier_wins():
    assert chosen(worker("disk", 100, Tier.DISK), worker("host", 100, Tier.HOST | Tier.DISK)) == "host"


def test_a_match_ends_at_the_first_gap():
    view = worker("w", 100)
    view.mirror.apply(b"".join(KEYS[7:]), 0)
    assert choose(INDEX, [view], KEYS, TOKENS, 32).cached_tokens == 7 * 32


def test_a_short_queue_is_worth_waiting_for_and_a_long_one_is_not():
    assert chosen(worker("idle"), worker("holder", 100, load=[Prefill(0, 4000)])) == "holder"
    assert chosen(worker("idle"), worker("holder", 100, load=[Prefill(0, 20_000)] * 6)) == "idle"


def test_a_hot_worker_does_not_turn_affinity_off_for_the_others():
    assert chosen(worker("hot", load=[Prefill(0, 8000)] * 50), worker("idle"), worker("holder", 100)) == "holder"


def test_a_noisy_measurement_does_not_outweigh_a_match():
    unlucky = replace(SPEEDS, prefill_token_s=1.2e-3)
    assert chosen(worker("lucky"), worker("holder", 2, speeds=unlucky)) == "holder"


def test_a_slow_worker_gets_hits_but_no_new_prompts_until_it_is_tried_again():
    slow, fast = worker("slow", speeds=replace(SPEEDS, prefill_token_s=3e-3)), worker("fast")
    assert chosen(slow, fast) == "fast"
    assert chosen(worker("slow holder", 90, speeds=slow.speeds), fast) == "slow holder"
    fast.chosen_at = 600.0
    assert chosen(slow, fast) == "slow"


def test_a_slow_worker_takes_a_new_prompt_before_long_ones_pile_up_on_a_fast_one():
    slow = worker("slow", speeds=replace(SPEEDS, prefill_token_s=3e-3))
    assert chosen(slow, worker("fast", load=[Prefill(0, 8000)] * 2)) == "slow"


def test_a_worker_that_has_measured_nothing_is_taken_for_typical():
    assert chosen(worker("busy", load=[Prefill(0, 500)]), worker("cold", speeds=Speeds())) == "cold"
    assert chosen(worker("holder", 50), worker("cold", speeds=Speeds())) == "holder"


def test_a_cheap_prompt_passes_a_long_one_and_waits_for_short_ones():
    one_long, many_short = [Prefill(0, 3000)], [Prefill(0, 250)] * 6
    assert chosen(worker("long", 90, load=one_long), worker("short", 90, load=many_short)) == "long"


def test_a_prompt_avoids_a_worker_whose_decodes_fill_the_device_pool():
    full = worker("full", 10, load=[Prefill(4500, 4500)] * 2, device_tokens=10_000)
    assert chosen(full, worker("roomy", load=[Prefill(50, 50)] * 2, device_tokens=10_000)) == "roomy"


def test_requests_with_one_prefix_take_its_room_once():
    view = worker("w")
    for serial in range(3):
        view.begin(f"me-{serial}", Prefill(0, 3200), [*KEYS[:90], *(b.key for b in chain(serial, 10))], 0, now=1)
    assert view.backlog.held_tokens == 3200 + 2 * 320


def test_a_busy_holder_gives_its_blocks_to_an_idle_worker_if_that_beats_computing():
    def choice(peer_token_s, tier=Tier.HOST, peers=True):
        speeds = replace(SPEEDS, peer_token_s=peer_token_s)
        holder = worker("holder", 100, tier, load=[Prefill(0, 20_000)] * 8, speeds=speeds, peers=True)
        result = choose(INDEX, [holder, worker("idle", speeds=speeds, peers=peers)], KEYS, TOKENS, 32)
        return result.worker.name, result.cached_tokens, result.peer

    assert choice(1e-5) == choice(0.0) == ("idle", 3200, Peer("holder:1", 100))
    assert choice(2e-3) == choice(1e-5, Tier.DEVICE) == choice(1e-5, peers=False) == ("idle", 0, None)


def test_an_idle_holder_keeps_the_request_and_a_draining_one_gives_its_blocks():
    holder, other = worker("holder", 100, Tier.HOST, peers=True), worker("other", peers=True)
    assert chosen(other, holder) == "holder"
    assert choose(INDEX, [other], KEYS, TOKENS, 32, sources=[holder]).peer == Peer("holder:1", 100)


def test_a_worker_fetches_only_from_a_peer_with_its_own_block_format():
    long, short = worker("long", 100, Tier.HOST, peers=True), worker("short", 50, Tier.HOST, peers=True)
    old, new, newest = (worker(name, peers=True) for name in ("old", "new", "newest"))
    short.block_format, new.block_format, newest.block_format = b"new", b"new", b"newest"

    def choice(*workers):
        result = choose(INDEX, workers, KEYS, TOKENS, 32, sources=[long, short])
        return result.worker, result.cached_tokens, result.peer

    assert choice(newest) == (newest, 0, None)
    assert choice(newest, new) == (new, 1600, Peer("short:1", 50))
    assert choice(newest, new, old) == (old, 3200, Peer("long:1", 100))


def test_a_quiet_fleet_with_one_system_prompt_uses_every_cache():
    workers, names = [worker("holder", 1, device_tokens=10_000), *(worker(n, device_tokens=10_000) for n in "bcd")], []
    for serial in range(40):
        (view := send(workers, [KEYS[0], *(b.key for b in chain(serial, 99))], serial)).end(f"me-{serial}")
        view.mirror.apply(KEYS[0], Tier.DEVICE)
        names.append(view.name)
    assert len(set(names)) >= 3 and max(Counter(names).values()) <= 20


def send(workers, keys, serial):
    choice = choose(INDEX, workers, keys, TOKENS, 32)
    choice.worker.begin(f"me-{serial}", Prefill(choice.cached_tokens, TOKENS), keys, 0, now=serial + 1)
    return choice.worker


def test_a_burst_follows_the_blocks_that_are_about_to_exist():
    workers = [worker("a"), worker("b")]
    assert {send(workers, KEYS, serial).name for serial in range(6)} == {"a"}


def test_a_popular_prefix_spreads_once_its_holder_is_full():
    workers = [worker("holder", 100), worker("b"), worker("c")]
    assert min(Counter(send(workers, KEYS, serial).name for serial in range(90)).values()) >= 20


def test_new_prefixes_spread_over_idle_workers():
    workers, names = [worker("a"), worker("b")], []
    for serial in range(4):
        (view := send(workers, [block.key for block in chain(serial, 100)], serial)).end(f"me-{serial}")
        names.append(view.name)
    assert names == ["a", "b", "a", "b"]


def test_a_request_counts_once_from_when_it_is_sent_until_it_ends():
    view = worker("w")
    view.begin("me-1", Prefill(0, 900), KEYS, 0, now=1)
    assert view.load() == [Prefill(0, 900)]
    view.update(2, [("me-1", Prefill(512, 900)), ("other-1", Prefill(0, 5))], SPEEDS)
    assert view.load() == [Prefill(0, 5), Prefill(512, 900)]
    view.end("me-1")
    view.update(3, [("me-1", Prefill(512, 900))], SPEEDS)
    assert (view.load(), INDEX.match([view.mirror], KEYS)[0].blocks) == ([], 0)


def test_blocks_stay_expected_while_the_answer_is_ahead_of_the_watch_stream():
    view = worker("w")
    view.begin("me-1", Prefill(0, TOKENS), KEYS, 0, now=1)
    view.prefilled("me-1", watch_sequence=2)
    view.end("me-1")
    assert INDEX.match([view.mirror], KEYS)[0].blocks == 100
    view.update(2, [], SPEEDS)
    assert INDEX.match([view.mirror], KEYS)[0].blocks == 0


def test_a_routing_hint_settles_a_tie_and_never_outweighs_a_match():
    idle = [worker(name) for name in "abc"]
    picks = [choose(INDEX, idle, KEYS, TOKENS, 32, f"hint-{number}").worker.name for number in range(30)]
    assert set(picks) == set("abc")
    assert picks == [choose(INDEX, idle[::-1], KEYS, TOKENS, 32, f"hint-{number}").worker.name for number in range(30)]
    assert {choose(INDEX, [*idle, worker("holder", 1)], KEYS, TOKENS, 32, hint).worker.name for hint in "xyz"} == {
        "holder"
    }


def test_routing_a_burst_takes_no_more_work_for_each_request_as_the_backlog_grows(monkeypatch):
    calls, prefill_s = Counter(), Speeds.prefill_s
    monkeypatch.setattr(Speeds, "prefill_s", lambda *given: calls.update([count // 500]) or prefill_s(*given))
    view = worker("flooded")
    for count in range(1500):
        choose(INDEX, [view], [], 40, 32)
        view.begin(f"me-{count}", Prefill(0, 40), [], 0, 0.0)
    assert calls[2] < 1.1 * calls[1] and 1450 < view.backlog.requests <= 1500
    assert chosen(view, worker("less so", load=[Prefill(0, 40)] * 1300)) == "less so"
