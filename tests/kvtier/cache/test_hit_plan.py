import pytest

from kvtier.cache.hit_plan import HitPlan, plan_hit
from kvtier.core.blocks import Tier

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
