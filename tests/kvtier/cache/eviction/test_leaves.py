"""Eviction for a model with groups of layers: state and KV go together."""

import random

import pytest
from msgspec.structs import replace

from kvtier.cache.directory import Lease
from kvtier.cache.hit_plan import plan_hit
from kvtier.cache.pool import Pool
from kvtier.cache.resume_points import resume_points
from kvtier.cache.runway import Runway
from kvtier.core.blocks import Tier
from kvtier.core.groups import FULL, STATE, Group, is_leaf, leaf_key, split_chain
from tests.chains import leaves_at
from tests.kvtier.cache.eviction.reuse import extended, returning, sessions

HYBRID = (STATE, STATE, STATE)
WINDOWS = (Group("window", 3), Group("window", 3))
both_policies = pytest.mark.parametrize("eviction", ["lru", "adaptive"])
all_kinds = pytest.mark.parametrize("groups", [HYBRID, WINDOWS, (FULL, STATE)], ids=["state", "windows", "dense"])


def keys_of(blocks):
    return [block.key for block in blocks]


class Cache:
    """A pool, as an engine uses it. A prompt has its chain's blocks and one token more."""

    def __init__(self, slot_count, eviction, groups=HYBRID):
        self.pool = Pool(Tier.DEVICE, slot_count, lambda _: None, eviction)
        self.directory, self.groups, self.now, self.rng = self.pool.directory, groups, 0.0, random.Random(0)

    def plan(self, chain):
        def find_leaf(group, depth):
            return Tier.DEVICE if leaf_key(chain[depth].key, group) in self.directory else None

        spine = [(Tier.DEVICE, len(self.directory.match(keys_of(chain))))]
        return plan_hit(len(chain) + 1, 1, spine, (), self.groups, find_leaf)

    def serve(self, chain, answer_blocks=0):
        """The blocks that were hit. The answer leaves no snapshot, and the request ends a while after it began."""
        self.now += 1
        hit, keys = self.plan(chain), keys_of(chain)
        used = keys_of(leaves_at(chain, hit.tokens, self.groups))
        self.directory.use("acme", keys + used, self.now)
        lease = Lease(self.directory, [*self.directory.match(keys), *map(self.directory.get, used)])
        points = [point for point in resume_points(len(chain) + 1, 1, hit) if point <= len(chain)]
        leaves = [leaf for point in points for leaf in leaves_at(chain, point, self.groups)]
        whole = extended(self.rng, chain, answer_blocks)
        for block in whole + leaves:
            entry = self.directory.get(block.key)
            lease.add(entry or self.pool.publish(replace(block, created_at=self.now), self.pool.take("acme"), self.now))
        self.directory.touch(keys_of(whole), self.now + 0.5)
        lease.release()
        return hit.tokens

    def evict(self, count):
        for _ in range(count):
            self.pool.evict()

    def points(self, chain):
        return [end for end in range(1, len(chain) + 1) if self.plan(chain[:end]).tokens == end]


@both_policies
@all_kinds
def test_kv_past_the_last_snapshot_goes_first_and_the_rest_right_after_the_snapshot(eviction, groups):
    cache = Cache(100, eviction, groups)
    old, new = extended(cache.rng, [], 8), extended(cache.rng, [], 8)
    cache.serve(old, answer_blocks=4)
    held = len(cache.directory)
    cache.serve(new)
    cache.evict(3)
    assert cache.plan(old).tokens == 8
    cache.evict(held - 3)
    assert old[0].key not in cache.directory and cache.plan(new).tokens == 8


@both_policies
def test_a_conversations_superseded_snapshots_go_before_anything_older(eviction):
    cache = Cache(100, eviction)
    cache.serve(other := extended(cache.rng, [], 5))
    talk = extended(cache.rng, [], 16)
    assert [cache.serve(talk[:end]) for end in (4, 8, 12, 16)] == [0, 4, 8, 12]
    cache.evict(2 * len(HYBRID))
    assert cache.points(talk) == [12, 16] and cache.points(other) == [5]


@both_policies
def test_the_overlapping_windows_of_short_turns_are_superseded_but_not_a_point_that_two_resume_at(eviction):
    cache = Cache(100, eviction, WINDOWS)
    cache.serve(other := extended(cache.rng, [], 5))
    talk = extended(cache.rng, [], 12)
    for end in (4, 4, 4, *range(5, 13)):
        cache.serve(talk[:end])
    cache.evict(4 * len(WINDOWS))
    assert cache.points(talk) == [4, 11, 12] and cache.points(other) == [5]


@both_policies
def test_a_superseded_snapshot_that_is_used_again_stays(eviction):
    cache = Cache(100, eviction)
    cache.serve(extended(cache.rng, [], 5))
    talk = extended(cache.rng, [], 12)
    for end in (4, 8, 12):
        cache.serve(talk[:end])
    assert cache.serve(extended(cache.rng, talk[:4], 2)) == 4
    cache.evict(len(HYBRID))
    assert cache.points(talk) == [4, 8, 12]


@both_policies
def test_a_point_that_is_not_here_supersedes_nothing(eviction):
    cache = Cache(100, eviction)
    cache.serve(extended(cache.rng, [], 5))
    cache.serve((talk := extended(cache.rng, [], 12))[:4])
    cache.directory.use("acme", keys_of(talk + leaves_at(talk, 12, HYBRID)), cache.now + 1)
    cache.evict(len(HYBRID))
    assert cache.points(talk) == [4]


@both_policies
@pytest.mark.parametrize("groups", [HYBRID, WINDOWS], ids=["state", "windows"])
def test_a_shared_prefix_stays_resumable_while_conversations_pass_through_a_full_tier(eviction, groups):
    cache = Cache(150, eviction, groups)
    system, first_hits = extended(cache.rng, [], 10), []
    for _ in range(20):
        talk = extended(cache.rng, system, 24)
        hits = [cache.serve(talk[:end]) for end in range(14, 35, 4)]
        first_hits.append(hits[0])
        assert hits[1:] == list(range(14, 31, 4))
    assert first_hits == [0, 0] + [10] * 18


def test_adaptive_eviction_plans_for_the_room_that_leaves_take():
    """Half of a returning prompt's pages are leaves. A plan for twice the room would keep too many, too briefly."""
    chains = list(sessions(900, returning(length=3, scan_length=8, gap=60)))
    hybrid, plain = Cache(240, "adaptive"), Cache(120, "adaptive", groups=())
    assert sum(map(hybrid.serve, chains)) > 0.93 * sum(map(plain.serve, chains)) > 0


@both_policies
@all_kinds
def test_the_runway_spills_a_chain_and_its_leaves_together(eviction, groups):
    cache = Cache(200, eviction, groups)
    runway = Runway(cache.directory)
    cache.serve(chain := extended(cache.rng, [], 12))
    pages = {entry.block.key for entry in cache.directory}
    while cache.pool.free:
        cache.pool.publish(*extended(cache.rng, [], 1), cache.pool.take("acme"), cache.now + 1)
    (spill,) = runway.extend(limit=13)
    spine, leaves = split_chain([entry.block.key for entry in spill])
    assert spine == keys_of(chain) and all(map(is_leaf, leaves)) and {*spine, *leaves} == pages


def test_the_runway_spills_no_superseded_snapshot():
    cache = Cache(12 + 3 * len(HYBRID), "lru")
    runway, talk = Runway(cache.directory), extended(cache.rng, [], 12)
    for end in (4, 8, 12):
        cache.serve(talk[:end])
    spilled = {entry.block.key for spill in runway.extend(limit=30) for entry in spill}
    assert spilled == set(keys_of(talk + leaves_at(talk, 8, HYBRID) + leaves_at(talk, 12, HYBRID)))
