from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.blocks import Owner, Peer, Policy
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import NO_PARENT, PurgeTarget
from kvtier.core.steps import at_once
from kvtier.store.messages import Touch
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.peers.messages import ReceiveHandover
from kvtier.store.persist import persist
from kvtier.store.prefetch import prefetch_to_host
from tests.workers.rig import BLOCK, Rig, expected_answer, keys_of


class ImpatientRig(Rig):
    """Prefill is measured, so loads are given up and tiers skipped; and some copies are complete at once."""

    def spend_step(self, batch):
        self.meters.add_step(0.001, [(0, BLOCK)])

    def to_device(self, host_slots, device_slots):
        copy = super().to_device(host_slots, device_slots)
        if self.rng.random() < 0.5:
            copy.finish()
        return copy


class Purges:
    """Purges all rigs at once. On a rig where one has ended, no block of its target is from before it."""

    def __init__(self, rigs):
        self._rigs, self._begun = rigs, []

    def begin(self, target):
        now = max(rig.now for rig in self._rigs)
        for rig in self._rigs:
            self._begun.append((rig, rig.begin(rig.purger.purge(target)), target, now))
            rig.now = now + 0.001

    def check(self):
        for rig, steps, target, begun_s in self._begun:
            if purged := rig.results.get(steps):
                blocks = [entry.block for entry in rig.entries()]
                blocks += [] if purged.problem else [block for block, _ in rig.stored.values()]
                for block in blocks:
                    is_newer = rig.wire.birth_of(block) > begun_s + 1e-6
                    assert is_newer or not target.has_chain(block.owner, self._chain(block))

    def _chain(self, block):
        yield block.key
        key = block.parent
        while key:
            yield key
            key = next((rig.parents[key] for rig in self._rigs if key in rig.parents), None)


def operate(rig, purges, prompt, rng):
    salt = rng.randrange(2)
    owner = Owner(tenant := f"tenant-{salt}", "")
    keys = keys_of(prompt, salt, tenant)
    match rng.randrange(9):
        case 0:
            targets = [
                PurgeTarget(everything=True),
                PurgeTarget(tenants=frozenset([tenant])),
                PurgeTarget(owners=frozenset([owner])),
            ]
            purges.begin(rng.choice(targets))
        case 1 | 2 if keys:
            depth = rng.randrange(min(len(keys), 3))
            parent = keys[depth - 1] if depth else NO_PARENT
            purges.begin(
                PurgeTarget(keys=frozenset([keys[depth]]), key_tenants=frozenset([tenant]), parents=frozenset([parent]))
            )
        case 3 | 4:
            rig.begin(rig.pinner.pin(tenant, keys, rig.now + rng.uniform(0.1, 20), rig.now))
        case 5:
            rig.begin(rig.pinner.unpin(tenant, rng.choice([keys, []])))
        case 6 if not rig.staging:
            use = Touch(keys, rig.now, tenant, Policy())
            rig.begin(prefetch_to_host(rig.store, use, owner, Peer("peer", len(keys))))
        case 7:
            rig.submit(prompt, 0, salt, tenant, load_only=True, mode=CacheMode.READ_ONLY)
        case 8:
            rig.begin(persist(rig.store, with_device=rng.random() < 0.8))


def random_traffic(rigs, capacity, rng):
    """Each rig's peer is named "peer"; "dead" is nobody. Returns the cancelled (rig, request id), and the purges."""
    stems = [[rng.randrange(3) for _ in range(capacity)] for _ in range(4)]
    cancelled, purges = set(), Purges(rigs)
    for turn in range(500 * len(rigs)):
        rig = rng.choice(rigs)
        rig.now += 0.01
        roll = rng.random()
        if roll < 0.08:
            prompt = [*rng.choice(stems)[: rng.randint(0, capacity - 1)], rng.randrange(3)]
            options = {
                "mode": rng.choice([CacheMode.ON] * 4 + list(CacheMode)),
                "policy": rng.choice([Policy()] * 6 + [Policy(max_age_s=0.5), Policy(memory_only=True)]),
                "memory_only": rng.random() < 0.2,
                "retention": rng.choice([(), ((rng.randrange(9), rng.uniform(0.1, 20)),)]),
            }
            if rig.wire.peers:
                address = rng.choice(["peer"] * 9 + ["dead"])
                options["peer"] = Peer(address, rng.randrange(14), rng.random() < 0.9, rng.randrange(BLOCK + 1))
            salt = rng.randrange(2)
            rig.submit(prompt, rng.randint(1, 12), salt, tenant=f"tenant-{salt}", **options)
        elif roll < 0.11 and rig.requests:
            cancelled.add((rig, request_id := rng.choice(list(rig.requests)[-5:])))
            rig.cancel(request_id)
        elif roll < 0.113:
            rig.crash_disk()
        elif roll < 0.116:
            rig.now += 10  # every deadline passes
        elif roll < 0.12 and (giver := rig.wire.peers.get("peer")):
            (handovers,) = at_once(
                choose_handovers(giver.store.tiers, giver.store.device, 1, rng.randrange(30), giver.now)
            )
            rig.store.handle_peer(ReceiveHandover(turn, "peer", handovers, 1.0), rig.now)
        elif 0.12 < roll < 0.14:
            operate(rig, purges, rng.choice(stems)[: rng.randint(1, capacity)], rng)
        else:
            steps = [rig.step_engine, rig.step_service, rig.step_copier, rig.step_disk]
            rng.choice(steps + [rig.wire.step] * rig.wire.works)()
            purges.check()
    return cancelled, purges


def check_random_traffic(rigs, capacity):
    cancelled, purges = random_traffic(rigs, capacity, rigs[0].rng)
    for _ in range(20):  # until every wait, retention and age has run out
        for rig in rigs:
            rig.settle()
            rig.now += 30
    purges.check()
    for rig in rigs:
        rig.assert_nothing_lost()
        for request_id, (prompt, max_tokens, salt) in rig.requests.items():
            expected = expected_answer(prompt, min(max_tokens, capacity + 1 - len(prompt)), salt)
            answer = rig.answers[request_id] if max_tokens else []  # none, if it only loads
            assert answer == (expected[: len(answer)] if (rig, request_id) in cancelled else expected)


@settings(max_examples=300)
@given(
    device=st.integers(2, 12),
    host=st.integers(0, 24),
    disk=st.sampled_from([0, 3, 10, 60]),
    staging=st.booleans(),
    batch_tokens=st.integers(1, 24),
    failure_rate=st.sampled_from([0.0, 0.2]),
    kind=st.sampled_from([Rig, ImpatientRig]),
    seed=st.integers(),
)
def test_random_requests_cancellations_and_evictions_lose_no_block_and_no_reference(kind, failure_rate, **shape):
    rig = kind(**shape)
    rig.disk_failure_rate = failure_rate
    check_random_traffic([rig], shape["device"] * BLOCK)


@settings(max_examples=60)
@given(
    device=st.integers(2, 12),
    hosts=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    disk=st.sampled_from([0, 3, 10, 60]),
    staging=st.booleans(),
    failure_rate=st.sampled_from([0.0, 0.1]),
    kind=st.sampled_from([Rig, ImpatientRig]),
    seed=st.integers(),
)
def test_two_workers_that_pull_from_each_other_over_a_hostile_wire_lose_nothing(kind, hosts, failure_rate, **shape):
    rigs = [kind(host=host, **shape) for host in hosts]
    for rig, other in (rigs, rigs[::-1]):
        rig.wire.peers["peer"] = other
        rig.disk_failure_rate = rig.wire.failure_rate = failure_rate
        rig.wire.forge = lambda block, rng=rig.rng: rng.random() < failure_rate and {"depth": block.depth + 1}
    check_random_traffic(rigs, shape["device"] * BLOCK)
