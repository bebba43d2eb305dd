"""When a worker that was away may use its cache."""

import itertools

import pytest

from kvtier.core.blocks import Owner
from kvtier.core.purge_target import EVERYTHING, PurgeFence
from kvtier.store.purge_replica import LEASE_S, WAIT_S, PurgeReplica
from kvtier_router.fleet.purge_keeper import PurgeKeeper

_IDS = (f"{number:08}" for number in itertools.count())


class Worker:
    def __init__(self, address, stored=None, is_empty=False):
        self.address, self.is_empty, self.purged = address, is_empty, []
        self.replica = PurgeReplica(stored, PurgeFence(), self.purged.extend, lambda: next(_IDS), 0)

    def restarted(self, **options):
        return Worker(self.address, self.replica.stored(), **options)

    def uses_cache(self, now=0):
        return not self.replica.bars(Owner("a", ""), None, now)


class Router:
    def __init__(self, *workers, listed=()):
        self.keeper, self.links = PurgeKeeper(), {}
        self.keeper.list_workers([*listed, *(worker.address for worker in workers)])
        self.join(*workers)

    def join(self, *workers, now=0):
        self.links |= {worker: self.keeper.open(worker.address) for worker in workers}
        self.sync(now)

    def leave(self, worker):
        self.keeper.close(worker.address, self.links.pop(worker))

    def sync(self, now):
        for worker in self.links:
            worker.replica.tick(now)
        for _, (worker, link) in itertools.product(range(4), self.links.items()):
            asked = self.keeper.request(link)
            self.keeper.hear(worker.address, link, asked, worker.replica.sync(asked[0], now, is_empty=worker.is_empty))

    def run_until(self, end):
        for now in range(0, int(end) + 15, 15):
            self.sync(now)


def pair():
    return Router(a := Worker("a"), b := Worker("b")), a, b


def test_a_router_that_kept_running_vouches_at_once():
    router, a, b = pair()
    router.leave(a)
    router.leave(b)
    router.join(a := a.restarted())
    assert a.uses_cache()


def test_a_worker_that_kept_running_makes_a_new_router_sure():
    _, a, b = pair()
    Router(a, b := b.restarted(), listed=["dead"])
    assert a.uses_cache() and b.uses_cache()


def test_after_a_whole_restart_a_new_worker_vouches_for_no_old_one():
    _, a, b = pair()
    router = Router(a := a.restarted(), new := Worker("new"))
    assert new.uses_cache() and not a.uses_cache()
    router.join(b := b.restarted())
    assert a.uses_cache() and b.uses_cache() and not a.purged


def test_a_worker_that_was_scaled_down_earlier_is_not_waited_for():
    router, a, b = pair()
    router.leave(b)
    router.run_until(LEASE_S)
    Router(a := a.restarted())
    assert a.uses_cache()


def test_a_listed_worker_is_waited_for_even_where_rosters_are_ignored():
    _, a, _ = pair()
    router = Router(listed=["a", "b"])
    router.keeper.ignores_rosters = True
    router.join(a := a.restarted())
    assert not a.uses_cache()
    router.keeper.list_workers(["a"])
    router.sync(0)
    assert a.uses_cache()


def test_a_worker_that_holds_nothing_need_not_wait():
    _, a, _ = pair()
    router = Router(a := a.restarted(is_empty=True))
    a.is_empty = False
    router.run_until(2 * WAIT_S)
    assert a.uses_cache(2 * WAIT_S) and not a.purged


@pytest.mark.parametrize("kept_running", [True, False])
def test_routers_may_be_down_for_long_but_a_worker_that_was_frozen_has_been_away(kept_running):
    _, a, _ = pair()
    for now in range(0, 3600, 10) if kept_running else ():
        a.replica.tick(now)
    Router(listed=["a", "b"]).join(a, now=3600)
    assert a.uses_cache(3600) == kept_running


def test_after_a_long_wait_a_worker_purges_everything_and_is_no_witness_for_its_old_fleet():
    _, a, b = pair()
    router = Router(a := a.restarted())
    router.run_until(WAIT_S - 30)
    assert not (a.purged or a.uses_cache(WAIT_S - 30))
    router.sync(WAIT_S + 1)
    assert [record.target for record in a.purged] == [EVERYTHING] and a.uses_cache(WAIT_S + 1)
    Router(a, b := b.restarted())
    assert not b.uses_cache()
