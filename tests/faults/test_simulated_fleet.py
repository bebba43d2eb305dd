"""Seeded faults against a simulated fleet. `make test-purges` runs 10,000."""

import os
import random
from collections import Counter

import pytest

from kvtier.core import purge_log
from kvtier.core.blocks import Policy
from kvtier.core.groups import STATE, window
from kvtier.core.purge_target import EVERYTHING, PurgeFence, PurgeTarget
from kvtier.core.steps import at_once
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.peers.messages import ReceiveHandover
from kvtier.store.purge_replica import LEASE_S, WAIT_S, PurgeReplica
from kvtier_router.fleet.purge_keeper import PurgeKeeper
from kvtier_workers.engine.groups.paging import PLAIN, Paging
from tests.faults.simulated_fleet import TENANTS, SimulatedFleet
from tests.workers.rig import BLOCK, keys_of

FAULTS = int(os.environ.get("SIMULATED_FAULTS", "300"))
_FAULTS_EACH = 100  # for one seed
_HYBRID = Paging((window(2 * BLOCK, BLOCK), STATE))


class Faults:
    """They stay within the limits that docs/internals/purges.md states."""

    def __init__(self, fleet):
        self.fleet, self.rng = fleet, fleet.rng

    def _some_worker(self):
        return self.rng.choice(list(self.fleet.running.values()))

    def purge(self):
        tenant = self.rng.choice(list(TENANTS))
        key = self.rng.choice(keys_of(self.fleet.some_prompt(), TENANTS[tenant], tenant))
        prefix = PurgeTarget(keys=frozenset([key]), key_tenants=frozenset([tenant]))
        target = self.rng.choice([EVERYTHING, PurgeTarget(tenants=frozenset([tenant])), prefix, prefix])
        self.fleet.begin_purge(self.rng.choice(self.fleet.routers), target, self.rng.randrange(1 << 20))

    def change_rules(self):
        policy = self.rng.choice([Policy(), Policy(), Policy(max_age_s=3), Policy(memory_only=True)])
        self.fleet.rules[self.rng.choice(list(TENANTS))] = policy
        for worker in self.fleet.running.values():
            worker.store.apply_rules(self.fleet.rules)

    def kill(self):
        self.fleet.cut_off(self._some_worker())

    def scale_down(self):
        """Routers no longer list it. It may be the only one that knows a purge, if those that are away have met it."""
        worker = self._some_worker()
        worker.save()
        self.fleet.cut_off(worker)
        others = [volume.replica for address, volume in self.fleet.volumes.items() if address != worker.address]
        if all(replica and worker.volume.replica.member in replica.roster for replica in others):
            self.fleet.listed.remove(worker.address)

    def freeze(self):
        self.fleet.cut_off(worker := self._some_worker())
        self.fleet.frozen[worker.address] = worker
        self.fleet.pass_time(LEASE_S / 2)
        self._let_routers_renew()
        self.fleet.pass_time(LEASE_S / 2)

    def come_back(self):
        if away := sorted(self.fleet.volumes.keys() - self.fleet.running.keys()):
            address = self.rng.choice(away)
            self.fleet.start(address, self.fleet.frozen.pop(address, None))

    def restart_router(self):
        self.fleet.restart(self.rng.choice(self.fleet.routers))

    def cut_power(self):
        for router in self.fleet.routers.copy():
            self.fleet.restart(router)
        for worker in list(self.fleet.running.values()):
            self.fleet.cut_off(worker)
        self.come_back()

    def reinstall(self):
        """Each worker is listed again only once it has started."""
        while self.fleet.running:
            self.scale_down()
        self.cut_power()

    def break_stream(self):
        self.fleet.end_session(self.rng.choice(self.fleet.routers), self._some_worker())

    def hand_over(self):
        """Also from a worker that no router has heard yet."""
        giver, taker = self._some_worker(), self._some_worker()
        if giver is not taker:
            (runs,) = at_once(choose_handovers(giver.store.tiers, giver.store.device, 1, 30, giver.now))
            taker.store.handle_peer(ReceiveHandover(next(self.fleet.events), giver.address, runs, 5.0), taker.now)

    def step_clock(self):
        self._some_worker().wall_s += self.rng.choice([-86_400, -120, 120])

    def crash_disk(self):
        self._some_worker().crash_disk()

    def wait_long(self):
        if any(session.link.is_withholding for router in self.fleet.routers for session in router.serving):
            for _ in range(int(WAIT_S / (LEASE_S / 2)) + 1):
                self.fleet.pass_time(LEASE_S / 2)
                self._let_routers_renew()

    def _let_routers_renew(self):
        for router in self.fleet.routers:
            for session in router.sessions.values():
                while session.messages or session.is_due:
                    session.step()


_WEIGHTS = {"purge": 8, "come_back": 12, "kill": 2, "scale_down": 2, "reinstall": 2, "hand_over": 3, "break_stream": 2}
_KINDS = [name for name in vars(Faults) if not name.startswith("_") for _ in range(_WEIGHTS.get(name, 1))]


def simulate(seed):
    fleet = SimulatedFleet(rng := random.Random(seed), _HYBRID if seed % 2 else PLAIN)
    fleet.rules = dict.fromkeys(TENANTS, Policy())
    for address in fleet.volumes:
        fleet.start(address)
    while sum(fleet.counts[kind] for kind in set(_KINDS) - {"come_back"}) < _FAULTS_EACH:
        for _ in range(rng.choice([2, 20, 120])):
            if rng.random() < 0.15 and len(fleet.requests) < 8:
                fleet.ask()
            fleet.step()
        for worker in fleet.running.values():
            worker.check_stored()
        getattr(Faults(fleet), kind := rng.choice(_KINDS) if fleet.running else "come_back")()
        fleet.counts[kind] += 1
    return fleet.counts


@pytest.fixture(autouse=True)
def short_log(monkeypatch):
    monkeypatch.setattr(purge_log, "MAX_RECORDS", 12)


def test_no_purged_block_is_served_lent_or_stored_and_no_token_is_wrong():
    counts = sum(map(simulate, range(FAULTS // _FAULTS_EACH)), Counter())
    print(dict(counts.most_common()))
    assert all(counts[kind] for kind in (*_KINDS, "served", "lent", "receipts", "failovers", "withheld", "answers"))
    assert counts["served leaves"] and counts["lent leaves"]


@pytest.mark.parametrize(
    ("where", "name", "without"),
    [
        (PurgeFence, "may_serve_peer", lambda *_: True),
        (PurgeKeeper, "bars", lambda *_: False),
        (PurgeKeeper, "_has_heard_all", lambda *_: True),
        (PurgeKeeper, "_missing", lambda *_: set()),
        (PurgeReplica, "bars", lambda *_: False),
    ],
)
@pytest.mark.skipif(FAULTS < 10_000, reason="it takes many faults")
def test_it_finds_the_lack_of_each_defence(where, name, without, monkeypatch):
    monkeypatch.setattr(where, name, without)
    with pytest.raises(AssertionError, match="a purged block is"):
        list(map(simulate, range(FAULTS // _FAULTS_EACH)))
