"""What must survive a tier's giving up its copies: restarts, pins, bounds, and what has to stay off the disk."""

import pytest
from msgspec.structs import replace

from kvtier.cache.pool import Pool
from kvtier.core.blocks import Change, Peer, Policy, RemovalCause, Tier
from kvtier.core.modes import CacheMode
from kvtier.core.steps import at_once
from kvtier.disk_process import messages as disk_messages
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.tier import DiskTier
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.messages import Offer, Release
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.store import Store
from tests.chains import chain
from tests.kvtier.store.test_capacity import BOTH_POLICIES, fill, prompt, rig_of, tiers_of
from tests.workers.rig import BLOCK, keys_of


def restarted(rig, **shape):
    new = rig_of(disk=0, **shape)
    new.stored, new.disk_blocks = rig.stored, rig.disk_blocks
    new.open_disk()
    new.settle()
    return new


@BOTH_POLICIES
def test_a_kill_leaves_the_hottest_chains_on_a_disk_of_the_usual_size(eviction):
    """`auto` wants a host of two device pools, and a disk of ten, of which 85% holds blocks."""
    shape = {"device": 20, "host": 40, "eviction": eviction}
    rig = rig_of(disk=170, **shape)
    fill(rig, range(60))
    after = restarted(rig, **shape)
    assert [tiers_of(after, salt) for salt in range(50, 60)] == [[Tier.DISK] * 5] * 10


@BOTH_POLICIES
def test_evicted_copies_are_forgotten_while_a_colder_block_stays(eviction):
    def evicted_entries():
        own = rig.host.directory.order._tenants["t"]
        return sum(not item[-1].listed for heap in (own.others, own.spares) for item in heap._heap)

    rig = rig_of(device=30, host=40, eviction=eviction)
    fill(rig, [100])
    for _ in range(25):
        fill(rig, range(8))
    assert tiers_of(rig, 100)[0] == Tier.HOST
    assert evicted_entries() <= 150


def test_a_pin_takes_its_blocks_off_the_runway():
    options = {"policy": Policy(memory_only=True)}
    rig = rig_of(device=20, host=50, disk=100)
    fill(rig, range(30), **options)
    leaving = {entry.block.key for entry in rig.host.directory if entry.leaving}
    keys = next(keys for salt in range(30) if (keys := keys_of(prompt(), salt))[-1] in leaving)
    assert rig.do(rig.pinner.pin("t", keys, rig.now + 600, rig.now)).blocks[Tier.HOST] == 5
    assert not any(entry.leaving for entry in rig.host.directory.match(keys))


def test_a_hand_over_passes_on_that_blocks_must_stay_off_the_disk():
    source, rig = rig_of(host=400), rig_of(host=24, disk=50)
    source.ask(prompt())
    rig.wire.peers["source"] = source
    rig.ask(prompt(), peer=Peer("source", 5, writes=False), mode=CacheMode.READ_ONLY)
    (handovers,) = at_once(choose_handovers(rig.store.tiers, rig.store.device, 1, 8, rig.now))
    assert [handover.writes for handover in handovers] == [False]


def test_lending_from_the_device_writes_nothing_that_must_stay_off_the_disk():
    source, lender, receiver = rig_of(host=400), rig_of(host=24, disk=400), rig_of()
    source.ask(prompt())
    lender.wire.peers["source"], receiver.wire.peers["lender"] = source, lender
    lender.ask(prompt(), peer=Peer("source", 5, writes=False), mode=CacheMode.READ_ONLY)
    fill(lender, range(1, 8))
    assert tiers_of(lender, 0) == [Tier.DEVICE] * 5
    request_id = receiver.submit(prompt(), peer=Peer("lender", 5))
    while request_id not in receiver.finished:
        receiver.turn()
        lender.turn()
    lender.settle()
    assert receiver.reports[request_id].cached[Tier.PEER] == 5 * BLOCK
    assert not any(tiers & Tier.DISK for tiers in tiers_of(lender, 0))


@pytest.mark.parametrize("off_disk", [True, False])
def test_a_spilled_block_keeps_off_the_disk_though_the_device_evicts_it_first(off_disk):
    sent, to_disk = [], []
    host, space = Pool(Tier.HOST, 4, lambda _: None), DiskSpace(b"n", 1, to_disk.append, lambda _: None)
    disk = DiskTier(host, space, to_disk.append)
    disk.handle(disk_messages.Opened([100]))
    store = Store(LocalTiers(host, disk, staging=False), sent.append, device_blocks=4)
    block = replace(chain("a", 1)[0], memory_only=off_disk)
    store.device_changed(Change(block, Tier.DEVICE), 0.0)
    store.handle(Offer(0, [block], [0.0], 0.0, spill=True), 0.0)
    store.advance(0.0, 0.0)
    store.device_changed(Change(block, Tier.DEVICE, RemovalCause.EVICTED), 0.0)  # changes travel before the release
    store.handle(Release(sent[0].lease_id), 0.0)
    store.advance(0.0, 0.0)
    assert block.key in host.directory
    assert any(isinstance(message, disk_messages.Write) for message in to_disk) != off_disk
