"""Cache modes, fair shares, retention, maximum age and memory-only, on the real engine and store."""

import pytest

from kvtier.core.blocks import Policy
from kvtier.core.modes import CacheMode
from kvtier.core.steps import STEP_BLOCKS
from tests.workers.rig import Rig

PROMPT = [1, 2] * 8 + [0]  # four blocks and a token
MISS = (0, 0, 0)
FIVE_MINUTES = ((4, 300.0),)


def flood(rig, requests=30, **options):
    for _ in range(requests):
        rig.ask([2] * 16, salt=len(rig.requests), **options)


def wait(rig, seconds):
    rig.now += seconds
    rig.settle()


def blocks_of(rig, tenant="t"):
    tiers = (rig.engine.pool.directory, rig.host.directory, rig.disk.directory)
    return [sum(entry.tenant == tenant for entry in directory) for directory in tiers]


def test_read_only_hits_and_adds_nothing_and_off_does_neither():
    rig = Rig(device=12, disk=40)
    for mode in (CacheMode.READ_ONLY, CacheMode.OFF):
        assert rig.ask(PROMPT, max_tokens=9, mode=mode) == MISS
    assert blocks_of(rig) == [0, 0, 0]
    rig.ask(PROMPT)
    assert rig.ask(PROMPT, max_tokens=9, mode=CacheMode.READ_ONLY) == (16, 0, 0)
    assert rig.ask(PROMPT, mode=CacheMode.OFF) == MISS
    assert blocks_of(rig) == [4, 4, 4]


def test_a_flood_leaves_a_quiet_tenants_share_in_every_tier():
    rig = Rig(device=12, host=16, disk=40)
    flood(rig, 15, tenant="quiet")
    assert blocks_of(rig, "quiet") == [12, 16, 40]  # free room is anyone's
    flood(rig, tenant="loud")
    assert blocks_of(rig, "quiet") == [6, 8, 20]


def test_a_flood_that_outruns_the_disk_does_not_take_the_quiet_tenants_host_slots():
    rig = Rig(device=12, host=16, disk=400)
    rig.ask(PROMPT, tenant="quiet")
    rig.disk_hangs = True
    for salt in range(20):
        rig.submit([2] * 16, salt=salt, tenant="loud")
        wait(rig, 3)
    assert blocks_of(rig, "quiet")[1] == 4


def test_a_tenant_that_left_a_day_ago_loses_its_share():
    rig = Rig(disk=40)
    rig.ask(PROMPT, tenant="gone")
    wait(rig, 90_000)
    flood(rig)
    assert blocks_of(rig, "gone") == [0, 0, 0]


@pytest.mark.parametrize(
    ("disk", "policy", "hit"),
    [(40, Policy(), (0, 0, 16)), (0, Policy(), (0, 16, 0)), (40, Policy(memory_only=True), (0, 16, 0))],
)
def test_a_retained_prefix_outlasts_floods_is_renewed_by_hits_and_then_lapses(disk, policy, hit):
    rig = Rig(disk=disk)
    rig.ask(PROMPT, retention=FIVE_MINUTES, policy=policy)
    for _ in range(3):
        wait(rig, 200)
        flood(rig, policy=policy)
        assert rig.ask(PROMPT, policy=policy) == hit
    wait(rig, 301)
    flood(rig, policy=policy)
    assert rig.ask(PROMPT, policy=policy) == MISS


def test_each_breakpoint_has_its_own_time_even_on_blocks_cached_before():
    rig = Rig(disk=40)
    rig.ask(PROMPT)
    rig.ask(PROMPT, retention=((1, 3600.0), (3, 300.0)))
    flood(rig)
    assert len(rig.disk.directory.match(rig.retained)) == 3
    wait(rig, 400)
    flood(rig)
    assert rig.ask(PROMPT) == (0, 0, 4)


def test_retention_stops_at_the_quota_and_keeps_the_head():
    rig, policy = Rig(), Policy(retention_quota_blocks=2)
    rig.ask(PROMPT, retention=FIVE_MINUTES, policy=policy)
    flood(rig, policy=policy)
    assert rig.ask(PROMPT, policy=policy) == (0, 8, 0)


def test_retaining_everything_neither_fills_a_tier_nor_breaks_earlier_promises():
    rig = Rig(disk=40)
    rig.ask(PROMPT, retention=FIVE_MINUTES)
    flood(rig, retention=FIVE_MINUTES)
    assert len(rig.retained) == 30
    assert rig.ask(PROMPT) == (0, 0, 16)


def test_a_renewed_retention_survives_a_restart_of_the_disk_tier():
    rig = Rig(disk=40)
    rig.ask(PROMPT, retention=FIVE_MINUTES)
    wait(rig, 290)
    rig.ask(PROMPT)
    wait(rig, 290)
    rig.crash_disk()
    flood(rig)
    assert rig.ask(PROMPT) == (0, 0, 16)


def test_neither_hits_nor_moves_nor_retention_keep_a_block_past_the_maximum_age():
    rig, policy = Rig(disk=400), Policy(max_age_s=100)
    rig.ask(PROMPT, policy=policy, retention=FIVE_MINUTES)
    wait(rig, 90)
    flood(rig, 8, policy=policy)
    assert rig.ask(PROMPT, policy=policy) == (0, 0, 16)
    wait(rig, 11)
    assert rig.ask(PROMPT, policy=policy) == MISS
    rig.crash_disk()
    wait(rig, 101)
    assert (blocks_of(rig), rig.stored) == ([0, 0, 0], {})


def test_a_block_that_a_running_request_holds_is_not_served_past_its_age():
    rig, policy = Rig(device=40), Policy(max_age_s=100)
    rig.submit(PROMPT, max_tokens=60, policy=policy)
    while not rig.answers:
        rig.turn()
    rig.now += 101
    assert rig.ask(PROMPT, policy=policy) == MISS
    rig.assert_nothing_lost()


def test_the_device_ages_its_blocks_by_the_services_clock_when_the_systems_steps_back():
    rig = Rig()
    rig.ask(PROMPT, policy=Policy(max_age_s=100))
    rig.engine.plan(rig.now + 101, -3600.0)
    assert blocks_of(rig)[0] == 0


def test_a_new_maximum_age_applies_to_blocks_cached_before():
    rig = Rig(disk=40)
    rig.ask(PROMPT)
    wait(rig, 50)
    assert rig.ask(PROMPT, policy=Policy(max_age_s=10)) == MISS


@pytest.mark.parametrize("tiers", [{"device": 40, "host": 12}, {"device": 8, "host": 40, "disk": 40}])
def test_raising_the_maximum_age_at_once_revives_no_block_that_moves_down(monkeypatch, tiers):
    monkeypatch.setattr("kvtier.cache.expiry.STEP_BLOCKS", 1)
    rig = Rig(**tiers)
    rig.disk_hangs = True
    for salt in range(9):
        rig.ask(PROMPT, salt=salt)
        rig.now += 3  # so that writes queue up
    rig.now += 50
    rig.submit([0], policy=Policy(max_age_s=10))
    for salt in range(9, 13):
        rig.submit(PROMPT, salt=salt)
    rig.disk_hangs = False
    for _ in range(200):
        rig.turn()
    assert [entry.block.depth for entry in rig.entries() if entry.block.created_at < 50] == []
    assert sum(rig.ask(PROMPT, salt=12)) == 16


def test_memory_only_writes_nothing_to_disk_and_removes_what_is_there():
    rig = Rig(disk=40)
    rig.ask(PROMPT)
    rig.ask([0] * 9, policy=Policy(memory_only=True))
    assert (blocks_of(rig), rig.stored) == ([6, 6, 0], {})


@pytest.mark.parametrize(("policy", "left"), [(Policy(max_age_s=10), [0, 0, 0]), (Policy(memory_only=True), [4, 4, 0])])
def test_pushed_rules_reach_an_idle_tenant_in_every_tier_and_no_other(policy, left):
    rig = Rig(device=12, disk=40)
    for tenant in ("t", "other"):
        rig.ask(PROMPT, tenant=tenant)
    wait(rig, 50)
    rig.store.apply_rules({"t": policy} | {str(number): policy for number in range(100)})
    rig.settle()
    assert (blocks_of(rig), blocks_of(rig, "other"), len(rig.stored)) == (left, [4, 4, 4], 4 + left[2])


def test_pushed_rules_reach_records_that_are_listed_later():
    rig = Rig(disk=40)
    rig.ask(PROMPT)
    rig.disk.lost()
    rig.store.apply_rules({"t": Policy(memory_only=True)})
    rig.open_disk()
    rig.settle()
    assert not rig.stored


def test_a_request_with_laxer_rules_does_not_undo_pushed_ones_but_a_later_push_does():
    rig = Rig(device=12, disk=40)
    rig.store.apply_rules({"t": Policy(max_age_s=10, memory_only=True)})
    rig.ask(PROMPT, policy=Policy(max_age_s=1000))
    assert blocks_of(rig) == [4, 4, 0]
    wait(rig, 11)
    assert blocks_of(rig) == [0, 0, 0]
    rig.store.apply_rules({})
    rig.ask(PROMPT)
    wait(rig, 2000)
    assert blocks_of(rig) == [4, 4, 4]


def test_a_push_with_laxer_rules_does_not_undo_those_of_a_request():
    rig = Rig(device=12, disk=40)
    rig.submit(PROMPT, max_tokens=20, policy=Policy(memory_only=True))
    rig.turn()
    rig.store.apply_rules({"t": Policy(max_age_s=1000)})
    rig.settle()
    assert blocks_of(rig) == [9, 9, 0]


def test_the_device_gives_up_many_expired_blocks_at_a_pace_and_hits_none_of_them_meanwhile():
    rig = Rig(device=1300, host=0, batch_tokens=256)
    prompts = [[number % 3, number // 3 % 3, number // 9 % 3, number // 27, *[1] * 157] for number in range(30)]
    for prompt in prompts:
        rig.ask(prompt, policy=Policy(max_age_s=50))
    rig.now += 100
    for _ in range(10):
        rig.step_engine()
    assert len(rig.engine.pool.directory) == 1200 - STEP_BLOCKS
    assert rig.ask(prompts[-1]) == MISS
    for _ in range(2):
        wait(rig, 0.1)
    assert len(rig.engine.pool.directory) == 40
