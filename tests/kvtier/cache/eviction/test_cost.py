"""The work of eviction and expiry, counted in calls."""

import math
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.cache.directory import Lease
from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Block, Change, Owner, Policy, RemovalCause, Tier
from kvtier.disk_process import messages as disk_messages
from kvtier.format.index_row import Stored
from kvtier.store import messages as m
from kvtier.store.catalog import Catalog
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.tier import DiskTier
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.store import Store

SLOTS = 20_000


def calls_of(work):
    count = 0

    def note(_frame, event, _argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def key_of(number):
    return number.to_bytes(16, "little")


def block_of(number, tenant="t", parent=None, expires_at=math.inf):
    depth = int(parent is not None)
    return Block(key_of(number), key_of(parent) if depth else None, depth, Owner(tenant, ""), 0.0, expires_at)


def pool_putter(eviction):
    pool = Pool(Tier.HOST, SLOTS, lambda _: None, eviction)
    return lambda block, now: pool.publish(block, pool.take(block.owner.tenant), now)


def disk_putter(eviction):
    space = DiskSpace(b"n", 1, lambda _: None, lambda _: None, eviction=eviction)
    DiskTier(Pool(Tier.HOST, 1, lambda _: None), space, lambda _: None).handle(disk_messages.Opened([SLOTS]))

    def put(block, now):
        space.unreserve(block, environment := space.reserve(block, now, None))
        space.add(Entry(block, environment, now))

    return put


@pytest.mark.parametrize(("putter", "eviction"), [(pool_putter, "lru"), (disk_putter, "adaptive")])
def test_the_cost_of_an_eviction_does_not_grow_with_the_tenants(putter, eviction):
    def calls_with(tenants):
        put, rng = putter(eviction), random.Random(0)
        for number in range(SLOTS):
            put(block_of(number, str(number % tenants)), number)
        put(block_of(SLOTS, "0"), SLOTS)
        # Some tenants are new, and change every share.
        more = [block_of(SLOTS + n, str(rng.randrange(int(1.1 * tenants)))) for n in range(1, 1000)]
        return calls_of(lambda: [put(block, SLOTS + 1 + now) for now, block in enumerate(more)])

    alone, few, many = map(calls_with, (1, 10, 10_000))
    assert many < 1.5 * few
    assert alone < few  # a lone tenant needs no ranking


def test_the_cost_of_learning_from_a_request_does_not_grow_with_the_tenants(monkeypatch):
    monkeypatch.setattr("kvtier.cache.eviction.adaptive._MIN_HISTORY_BYTES", 100_000)  # so that histories are full

    def calls_with(tenants):
        pool = Pool(Tier.HOST, 2000, lambda _: None, "adaptive")
        for number in range(2000):
            pool.publish(block_of(number, str(number % tenants)), pool.take(str(number % tenants)), 0.0)

        def ask(numbers):
            for number in numbers:
                pool.directory.use(str(number % tenants), [key_of(number)], number)

        ask(range(2000, 6000))
        return calls_of(lambda: ask(range(6000, 7000)))

    few, *many = map(calls_with, (10, 250, 2000))
    assert max(many) < 1.5 * few


@given(
    st.lists(st.tuples(st.sampled_from("abcde"), st.sampled_from(["put", "put", "use", "hold"]), st.integers(0, 99)))
)
def test_a_tenant_within_its_share_gives_way_only_when_no_other_can(steps):
    pool, lease = Pool(Tier.HOST, 8, lambda _: None), None
    order = pool.directory.order
    for now, (tenant, verb, pick) in enumerate(steps):
        entries = list(pool.directory)
        idle = [entry for entry in entries if not entry.holders]
        share, victim = order.share(tenant), order.first(tenant)
        has_share = order.usage(tenant) >= share
        open_to_it = [e for e in idle if order.usage(e.tenant) > share or (has_share and e.tenant == tenant)]
        if candidates := open_to_it or ([] if has_share else idle):
            assert victim in candidates
            assert victim.used_at == min(e.used_at for e in candidates if e.tenant == victim.tenant)
        else:
            assert victim is None
        if verb == "put" and pool.available:
            pool.publish(block_of(now, tenant), pool.take(tenant), now)
        elif verb == "use" and entries:
            pool.directory.touch([entries[pick % len(entries)].block.key], now)
        elif entries:
            if lease:
                lease.release()
            lease = Lease(pool.directory, entries[pick % len(entries) :])


class Tiers:
    """A host and a disk that both hold one head with so many children, and an old model's records as well."""

    def __init__(self, count, expires_at):
        self.catalog, self.found, self.to_disk = Catalog(), [], []
        self.host = Pool(Tier.HOST, count + 1, self.catalog.apply)
        space = DiskSpace(b"n", 1, self.to_disk.append, self.catalog.apply, self.catalog.add_all)
        self.disk = DiskTier(self.host, space, self.to_disk.append)
        self.store = Store(LocalTiers(self.host, self.disk, staging=False), self.found.append)
        self.blocks = [block_of(n, parent=0 if n else None, expires_at=expires_at) for n in range(count)]
        for block in [*self.blocks, block_of(count, "other")]:
            self.host.publish(block, self.host.take(block.owner.tenant), 0.0)
        stored = [Stored(block, name, 1) for name in (b"n", b"o") for block in self.blocks]
        self.disk.handle(disk_messages.Listing(0, stored))
        self.disk.handle(disk_messages.Opened([2 * count]))
        while self.disk.settle():
            pass

    def turn(self, *messages):
        for message in messages:
            self.store.handle(message, 100.0)
        self.store.advance(100.0, 100.0)
        self.catalog.settle()


@pytest.mark.parametrize("lowered", [True, False], ids=["a lower limit", "their age"])
def test_a_mass_expiry_goes_in_steps_of_a_fixed_size_and_nothing_is_hit_meanwhile(lowered):
    def longest_turn(count):
        tiers = Tiers(count, math.inf if lowered else 50.0)
        policy = Policy(max_age_s=50.0) if lowered else Policy()
        calls = [calls_of(lambda: tiers.turn(m.Touch([], 100.0, "t", policy)))]
        listed = [entry.block.key for entry in tiers.host.directory][:-1]
        assert len(listed) > count / 2
        fetches = [m.Fetch(number, [key], 100.0) for number, key in enumerate(listed[:: len(listed) // 20])]
        calls.append(calls_of(lambda: tiers.turn(*fetches)))
        assert [(found.blocks, found.last) for found in tiers.found] == [([], True)] * len(fetches)
        while tiers.store.is_expiring or not tiers.catalog.is_settled:
            calls.append(calls_of(tiers.turn))
        assert (len(tiers.host.directory), len(tiers.disk.directory)) == (1, 0)
        assert [advert.keys for advert in tiers.catalog.snapshot()] == [[key_of(count)]]
        assert sum(isinstance(message, disk_messages.Delete) for message in tiers.to_disk) == 2 * count
        return max(calls)

    assert longest_turn(18_000) < 1.3 * longest_turn(6000)


def test_what_a_tenant_leaves_behind_is_freed_in_steps():
    pool = Pool(Tier.HOST, SLOTS, lambda _: None)
    for number in range(SLOTS):
        pool.publish(block_of(number), pool.take("t"), number)
    for entry in list(pool.directory):
        pool.directory.remove(entry, RemovalCause.PURGED)
    freed = []
    while pool.directory.is_expiring:
        before = sys.getallocatedblocks()
        pool.expire(0.0)
        freed.append(before - sys.getallocatedblocks())
    assert max(freed) < sum(freed) / 4 and sum(freed) > SLOTS


def test_a_request_does_not_pay_for_all_the_blocks_that_its_tenant_has_just_lost():
    def calls_after(count):
        pool = Pool(Tier.HOST, count + 1, lambda _: None, "adaptive")
        for number in range(count + 1):
            pool.publish(block_of(number), pool.take("t"), number)
        for entry in list(pool.directory)[:count]:
            pool.directory.remove(entry, RemovalCause.EXPIRED)
        return calls_of(lambda: pool.directory.use("t", [key_of(0)], count))

    assert calls_after(6000) < 1.3 * calls_after(2000)


def test_an_expired_block_can_be_computed_anew_before_expiry_reaches_it():
    changes = []
    pool = Pool(Tier.DEVICE, 2001, changes.append)
    for number in range(2000):
        pool.publish(block_of(number, expires_at=1.0 + number), pool.take("t"), 0.0)
    pool.expire(5000.0)
    pool.expire(0.0)  # the clock steps back
    old, new = block_of(1999, expires_at=2000.0), block_of(1999)
    assert pool.publish(new, pool.take("t"), 1.0).block == new
    assert changes[-2:] == [Change(old, Tier.DEVICE, RemovalCause.EXPIRED), Change(new, Tier.DEVICE)]
    while pool.directory.is_expiring:
        pool.expire(0.0)
    assert [entry.block for entry in pool.directory] == [new]
