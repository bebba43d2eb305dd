"""Hits that end inside a block. The rig checks all KV that a step reads, and that no tail leaves with other KV."""

import pytest

from kvtier.core.blocks import Peer, Policy, Tier
from kvtier.core.groups import is_partial, partial_key, partial_tokens, window
from kvtier.core.keys import Key, pack_tokens
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import NO_PARENT, PurgeTarget
from kvtier.store.messages import Fetch, Partials
from kvtier_workers.engine.groups.paging import Paging
from kvtier_workers.engine.tails import stored
from kvtier_workers.engine.tails.siblings import Siblings
from tests.workers.ahead_rig import AheadRig
from tests.workers.rig import BLOCK, Rig, expected_answer, keys_of

TEXT = [10 + index for index in range(40)]
LENGTHS = range(2, 3 * BLOCK + 1)


def started(kind=Rig, **shape):
    rig = kind(**{"device": 16, "host": 32} | shape)
    rig.settle()
    return rig


def restarted(rig, **shape):
    """Another worker with the same disk."""
    again = Rig(**{"device": 16, "host": 32} | shape, disk=rig.disk_blocks)
    again.stored = dict(rig.stored)
    again.crash_disk()
    again.settle()
    return again


def clear_device(rig):
    while rig.engine.pool.directory:
        rig.engine.pool.evict()
    rig.settle()


def tails_in(directory):
    return sorted(partial_tokens(entry.block.key) for entry in directory if is_partial(entry.block.key))


def purge_of(prompt, depth=0):
    chain = [NO_PARENT, *keys_of(prompt)]
    return PurgeTarget(
        keys=frozenset([chain[depth + 1]]), key_tenants=frozenset("t"), parents=frozenset([chain[depth]])
    )


@pytest.mark.parametrize("answer", [1, 2, 7])
@pytest.mark.parametrize("length", LENGTHS)
def test_the_same_prompt_again_computes_only_its_last_token_from_every_tier(length, answer):
    rig, prompt = started(disk=60), TEXT[:length]
    assert rig.ask(prompt, answer) == (0, 0, 0)
    assert rig.ask(prompt, answer) == (length - 1, 0, 0)
    assert [report.written for report in rig.reports.values()] == [length - (length % BLOCK == 1), 0]
    clear_device(rig)
    assert rig.ask(prompt, answer) == (0, length - 1, 0)
    assert restarted(rig).ask(prompt, answer) == (0, 0, length - 1)
    rig.assert_nothing_lost()


@pytest.mark.parametrize("keeps_answer", [True, False])
@pytest.mark.parametrize("length", LENGTHS)
def test_the_next_turn_resumes_where_the_last_prompt_or_answer_ended(length, keeps_answer):
    rig, prompt = started(disk=60), TEXT[:length]
    rig.ask(prompt, 6)
    turn = [*prompt, *expected_answer(prompt, 6)[: 6 * keeps_answer], *TEXT[20:30]]
    known = length + 5 * keeps_answer  # an answer's last token has no KV
    assert restarted(rig).ask(turn) == (0, 0, known - (known == length and length % BLOCK == 1))
    assert rig.ask(turn) == (known, 0, 0)


@pytest.mark.parametrize("shared", range(1, 3 * BLOCK))
def test_on_the_device_a_prompt_resumes_at_the_token_where_it_parts_from_another(shared):
    rig = started()
    rig.ask(TEXT[:14])
    assert rig.ask([*TEXT[:shared], 7, 8]) == (shared, 0, 0)
    assert rig.ask(TEXT[:14]) == (13, 0, 0)


@pytest.mark.parametrize("more", [0, 1, 9])
def test_a_peer_gives_its_tail_with_its_blocks(more):
    giver, rig = started(), started()
    rig.wire.peers["peer"] = giver
    giver.ask(TEXT[:11])
    request_id = rig.submit(TEXT[: 11 + more], peer=Peer("peer", 2, partial_tokens=3))
    rig.settle()
    assert rig.answers[request_id] == expected_answer(TEXT[: 11 + more], 1)
    assert rig.reports[request_id].cached[Tier.PEER] == min(11, 10 + more)


def test_an_answer_that_ends_while_a_step_is_launched_leaves_its_tail_to_a_request_that_follows_at_once():
    rig = started(AheadRig, host=0, early_ends=0)
    rig.end_early(rig.submit(TEXT[:6], 9), 1)
    assert rig.launch_step() and rig.launch_step()
    rig.complete_step()
    assert rig.ask([*TEXT[:6], 1, 2]) == (6, 0, 0)
    rig.assert_nothing_lost()


def test_a_miss_within_a_block_asks_the_store_for_nothing(monkeypatch):
    rig, fetches = started(), []
    rig.ask([*TEXT[:8], 1, 2])
    handle = rig.store.handle
    monkeypatch.setattr(rig.store, "handle", lambda sent, now: (fetches.append(sent), handle(sent, now)))
    assert rig.ask([*TEXT[:8], 3, 4]) == (8, 0, 0)
    assert rig.ask([5, 6]) == (0, 0, 0)
    assert not any(isinstance(message, Fetch) for message in fetches)


def test_a_search_among_thousands_of_tails_takes_a_hash_for_each_length(monkeypatch):
    tails, siblings, parent, hashed = stored.StoredTails(), Siblings(), Key(bytes(32)), []
    for number in range(3000):
        packed = pack_tokens([number, 1, 2][: 1 + number % 3])
        tails.apply(Partials([(parent, key := partial_key(parent, packed), 1)]))
        siblings.add(parent, "t", packed, key)
    monkeypatch.setattr(stored, "partial_key", lambda *given: hashed.append(given) or partial_key(*given))
    key = partial_key(parent, pack_tokens([1501, 1]))
    assert tails.longest(parent, parent, pack_tokens([1501, 1, 2, 3])) == key
    assert len(hashed) == 2
    assert siblings.nearest(parent, "t", pack_tokens([1501, 9])) == [(1, key)]


@pytest.mark.parametrize("options", [{"salt": 1}, {"tenant": "other"}, {"mode": CacheMode.OFF}])
def test_no_tail_is_hit_across_salts_or_tenants_or_with_the_cache_off(options):
    rig = started()
    rig.ask(TEXT[:3], 3)
    assert rig.ask(TEXT[:3], **options) == (0, 0, 0)


def test_members_of_a_group_share_whole_tails_but_cannot_guess_one_token_by_token():
    rig = started()
    rig.ask(TEXT[:7], tenant_id="one")
    assert rig.ask([*TEXT[:6], 5], tenant_id="other") == (4, 0, 0)
    assert rig.ask([*TEXT[:7], 5], tenant_id="third") == (4, 3, 0)


def test_a_read_only_request_hits_a_tail_and_leaves_none():
    rig = started()
    rig.ask(TEXT[:2])
    assert rig.ask(TEXT[:3], 3, mode=CacheMode.READ_ONLY) == (2, 0, 0)
    assert tails_in(rig.entries()) == [2, 2]


def test_a_memory_only_tail_stays_off_the_disk_also_when_another_request_takes_its_first_tokens():
    rig = started(disk=60)
    rig.ask(TEXT[:3], memory_only=True)
    assert not rig.stored
    assert rig.ask([TEXT[0], 5]) == (1, 0, 0)
    ((_, page),) = rig.stored.values()
    assert page[2:] == [0, 0]


@pytest.mark.parametrize("length", [3, BLOCK])
def test_neither_a_hit_nor_a_load_makes_a_last_block_younger(length):
    rig, policy = started(), Policy(max_age_s=10)
    rig.ask(TEXT[:length], policy=policy)
    rig.now += 6
    clear_device(rig)
    assert rig.ask(TEXT[:length], policy=policy) == (0, length - 1, 0)
    assert rig.ask(TEXT[:length], policy=policy) == (length - 1, 0, 0)
    rig.now += 6
    rig.settle()
    assert not rig.entries()


@pytest.mark.parametrize("is_on_device", [True, False])
@pytest.mark.parametrize("answer", [1, 2, 12])
def test_a_purge_takes_a_prompts_tail_and_its_answer_and_no_other_full_block(answer, is_on_device):
    rig, other = started(disk=60), [TEXT[0], *TEXT[20:27]]
    rig.ask(TEXT[:6], answer)
    rig.ask(other)
    if not is_on_device:
        clear_device(rig)
    assert rig.do(rig.purger.purge(purge_of(TEXT[:6]))).blocks[Tier.DISK]
    assert {entry.block.key for entry in rig.entries()} == {key for _, key in rig.stored} == set(keys_of(other))
    assert rig.ask(TEXT[:6]) == (0, 0, 0)


def test_a_purge_of_a_block_takes_the_tails_of_earlier_turns_in_it_without_counting_them():
    rig = started(disk=60)
    rig.ask(TEXT[:7])
    assert not rig.do(rig.purger.purge(purge_of(TEXT[:12], depth=1))).blocks.total()
    assert rig.ask(TEXT[:12]) == (4, 0, 0)


@pytest.mark.parametrize("kind", [Rig, AheadRig])
@pytest.mark.parametrize("turns", range(1, 6))
def test_a_prompt_with_a_tail_that_runs_during_its_purge_leaves_nothing(kind, turns):
    rig = started(kind, disk=60)
    rig.submit(TEXT[:6], 12)
    for _ in range(turns):
        rig.turn()
    rig.do(rig.purger.purge(purge_of(TEXT[:4])))
    assert not (rig.entries() or rig.stored)
    rig.assert_nothing_lost()


def test_a_superseded_tail_leaves_the_device_before_any_older_block():
    rig = started(device=6, host=0)
    rig.ask(TEXT[20:28])
    rig.ask(TEXT[:2])
    rig.ask(TEXT[:8])
    rig.ask([7] * 8)
    assert not tails_in(rig.engine.pool.directory)
    assert len(rig.engine.pool.directory.match(keys_of(TEXT[20:28]))) == 2


def test_a_flood_of_short_prompts_evicts_no_full_block_and_soon_stops_writing():
    rig = started(host=200, disk=1000)
    rig.ask(TEXT[:24])
    for number in range(100):
        rig.ask([100 + number, 1])
    assert rig.ask(TEXT[:24]) == (23, 0, 0)
    assert len(tails_in(rig.disk.directory)) == len(tails_in(rig.host.directory)) == stored.TAILS_ON_CREDIT
    assert rig.ask([199, 1]) == (1, 0, 0)
    rig.ask([7] * (BLOCK * stored.BLOCKS_PER_TAIL + 2))
    assert len(tails_in(rig.disk.directory)) == stored.TAILS_ON_CREDIT + 1


def test_short_tails_make_room_for_full_blocks_in_every_tier():
    rig, prompts = started(device=8, host=8, disk=0), [[number] * (3 * BLOCK + 2) for number in range(1, 5)]
    for prompt in prompts:
        rig.ask(prompt)
    assert {key for prompt in prompts for key in keys_of(prompt)} <= {entry.block.key for entry in rig.entries()}


def test_a_long_tail_needs_no_credit_and_each_tenant_has_its_own():
    budget = stored.TailBudget()
    assert sum(budget.spend("a", 1) for _ in range(100)) == stored.TAILS_ON_CREDIT
    assert budget.spend("a", stored.LONG_TOKENS)
    assert budget.spend("b", 1)


WINDOWS = [Paging((window(6, BLOCK),) * 2), Paging(spine=window(6, BLOCK))]


@pytest.mark.parametrize("paging", WINDOWS, ids=["mixed", "only windows"])
@pytest.mark.parametrize("length", [3, 8, 14, 16])
def test_with_windows_a_tail_has_a_page_for_each_group_and_is_hit_from_every_tier(length, paging):
    shape = {"device": 48, "host": 96, "paging": paging}
    rig, prompt = started(disk=200, **shape), TEXT[:length]
    rig.ask(prompt, 7)
    turn = [*prompt, *expected_answer(prompt, 7), *TEXT[20:30]]
    assert restarted(rig, **shape).ask(turn) == (0, 0, length + 6)
    assert restarted(rig, **shape).ask(prompt) == (0, 0, length - 1)
    assert rig.ask(prompt) == (length - 1, 0, 0)
    assert rig.ask(turn) == (length + 6, 0, 0)
    rig.assert_nothing_lost()


def test_a_purge_of_a_block_spares_the_window_before_it():
    rig = started(device=48, host=96, paging=WINDOWS[0])
    rig.ask(TEXT[:10])
    rig.do(rig.purger.purge(purge_of(TEXT[:12], depth=2)))
    assert rig.ask(TEXT[:10]) == (8, 0, 0)


def test_a_preempted_request_loads_more_than_its_peer_had():
    giver, rig = started(), started()
    rig.wire.peers["peer"] = giver
    giver.ask(TEXT[:6])
    request_id = rig.submit(TEXT[:21], 9, peer=Peer("peer", 1, partial_tokens=2))
    while len(rig.answers[request_id]) < 6:
        rig.turn()
    rig.engine.scheduler._preempt(rig.engine.scheduler.running[0], rig.now)
    while rig.engine.transfers.busy:
        rig.to_service.extend(rig.engine.take_messages())
        rig.step_service()
        while rig.to_engine:
            rig.engine.handle(rig.to_engine.popleft(), rig.now)
        rig.step_copier()
        rig.engine.transfers.poll()
    rig.batches.clear()
    clear_device(rig)
    assert rig.batches[0][0][1] == 24
    assert rig.answers[request_id] == expected_answer(TEXT[:21], 9)
