import random

import pytest

from kvtier.cache.hit_plan import HitPlan, Leaf, plan_hit
from kvtier.cache.resume_points import resume_points
from kvtier.core.blocks import Tier
from kvtier.core.groups import FULL, STATE, pages_to_resume, window

DEVICE, HOST, DISK, PEER = Tier


def test_a_hit_runs_through_the_tiers_and_counts_the_blocks_of_each():
    hit = plan_hit(1000, 16, [(DEVICE, 2), (HOST, 0), (DISK, 3), (HOST, 1), (DISK, 1), (PEER, 4)])
    assert hit == HitPlan(11 * 16, {DEVICE: 2, DISK: 4, HOST: 1, PEER: 4}, skipped=False)
    assert hit.tokens_by_tier(16) == {DEVICE: 32, HOST: 16, DISK: 64, PEER: 64}


def test_blocks_after_a_gap_are_no_hit_and_are_not_looked_at():
    present = iter([(DEVICE, 2), (None, 1), (HOST, 5)])
    assert plan_hit(1000, 16, present) == HitPlan(32, {DEVICE: 2}, skipped=False)
    assert list(present) == [(HOST, 5)]


@pytest.mark.parametrize(("prompt_tokens", "hit_tokens"), [(1, 0), (16, 0), (17, 16), (64, 48), (65, 64)])
def test_the_last_token_is_always_computed(prompt_tokens, hit_tokens):
    assert plan_hit(prompt_tokens, 16, [(DEVICE, 3), (HOST, 9)]).tokens == hit_tokens


def test_a_skipped_tier_ends_the_hit_and_is_named_only_if_it_cost_a_block():
    present = [(HOST, 2), (DISK, 2), (HOST, 1)]
    assert plan_hit(1000, 16, present, skip=[DISK]) == HitPlan(32, {HOST: 2}, skipped=True)
    assert plan_hit(33, 16, present, skip=[DISK]) == HitPlan(32, {HOST: 2}, skipped=False)


def plan_with(groups, leaves, present, skip=()):
    return plan_hit(1000, 16, present, skip, groups, lambda group, depth: leaves.get((group, depth)))


def test_a_hit_ends_at_the_deepest_snapshot_and_says_how_much_kv_lies_beyond():
    hit = plan_with((STATE,), {(1, 2): DEVICE, (1, 5): DISK, (1, 20): HOST}, [(DEVICE, 9)])
    assert hit == HitPlan(6 * 16, {DEVICE: 5, DISK: 1}, False, (Leaf(1, 5, DISK),), unusable_blocks=3)


def test_a_snapshot_in_a_skipped_tier_gives_way_to_an_earlier_one():
    hit = plan_with((STATE,), {(1, 2): DEVICE, (1, 5): DISK}, [(DEVICE, 9)], skip=[DISK])
    assert (hit.tokens, hit.skipped) == (3 * 16, True)


def test_the_hit_is_the_deepest_point_that_every_group_accepts():
    rng = random.Random(0)
    for _ in range(2000):
        groups = tuple(rng.choices([FULL, STATE, window(17, 16), window(40, 16)], k=rng.randint(1, 3)))
        pages = [(number, depth) for number in range(1, len(groups) + 1) for depth in range(12)]
        leaves, spine = {page: HOST for page in pages if rng.random() < 0.8}, rng.randint(0, 12)
        end = max(end for end in range(spine + 1) if leaves.keys() >= set(pages_to_resume(groups, end)))
        hit = plan_with(groups, leaves, [(HOST, spine)])
        assert (hit.tokens, hit.unusable_blocks) == (end * 16, spine - end)
        assert [leaf[:2] for leaf in hit.leaves] == pages_to_resume(groups, end)


def test_state_is_kept_at_the_prompts_end_at_breakpoints_and_where_it_parts_from_another():
    hit = plan_with((STATE,), {(1, 1): HOST}, [(HOST, 7)])
    assert resume_points(20 * 16 + 3, 16, hit, breakpoints=[1, 12, 99]) == [7, 12, 20]
    assert resume_points(20 * 16, 16, hit) == [7, 19, 20]  # the same prompt again has to compute its last token
