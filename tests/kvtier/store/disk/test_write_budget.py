"""What is written, and how, when the disk is slow or its daily writes are limited."""

import pytest

from kvtier.cache.pool import Pool
from kvtier.core.blocks import Policy, Tier
from kvtier.core.groups import STATE
from kvtier.core.incidents import Incidents
from kvtier.disk_process import messages as m
from kvtier.disk_process.packing import Packing
from kvtier.store.disk.recovery import DiskWatchdog
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.tier import DiskTier
from kvtier.store.disk.write_budget import DailyWrites
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.messages import Offer, Touch
from kvtier.store.store import Store
from kvtier_workers.service.tiers.age_clock import AgeClock
from kvtier_workers.service.tiers.state_file import WorkerStateFile
from tests.chains import chain, leaves_at


class SlowDisk:
    def __init__(self, slots):
        self.sent, self.incidents, self.host = [], Incidents(), Pool(Tier.HOST, slots, lambda _: None)
        space = DiskSpace(b"n", 10, self.sent.append, lambda _: None)
        self.tier = DiskTier(self.host, space, self.sent.append, self.incidents)
        self.tier.handle(m.Opened([10**6]))

    def offer(self, blocks, used_at=0, ttl_s=0, hits=0):
        for block in blocks:
            entry = self.host.publish(block, self.host.take("acme"), used_at)
            entry.hits += hits
            self.tier.write(entry, ttl_s)

    def drain(self):
        written = []
        while self.sent:
            if isinstance(message := self.sent.pop(0), m.Write):
                written.append(message.block)
                self.tier.handle(m.WriteDone(message.block.key, 10))
        return written


def test_behind_a_slow_disk_the_host_pool_stays_free_and_precious_blocks_and_heads_go_first():
    disk = SlowDisk(slots=9)
    disk.offer(first := chain("first", 1))
    disk.tier.advance(5, 0)
    disk.offer(chain("evicted", 3), used_at=1)
    disk.offer(plain := chain("plain", 4), used_at=2)
    disk.offer(hit := chain("hit", 2), used_at=3, hits=1)
    disk.offer(retained := chain("retained", 2), used_at=4, ttl_s=60)
    assert disk.host.available == 8
    assert disk.drain() == [*first, retained[0], hit[0], retained[1], hit[1], *plain]
    assert (disk.incidents.counts["write_skipped_slow"], disk.tier.busy) == (3, False)


def test_a_slow_disk_takes_whole_prefixes_with_their_snapshots_and_the_shortest_first():
    disk, groups = SlowDisk(slots=30), (STATE, STATE)
    disk.offer(first := chain("first", 1))
    disk.tier.advance(5, 0)
    long, short = chain("long", 6), chain("short", 3)
    disk.offer([*long, *(deep := leaves_at(long, 5, groups))], used_at=1)
    disk.offer([*short, *(shallow := leaves_at(short, 3, groups))], used_at=2)
    assert disk.drain() == [*first, *short, *shallow, *long[:5], *deep, long[5]]


def test_a_burst_leaves_half_of_a_large_host_pool_free_and_is_written_whole():
    disk = SlowDisk(slots=1000)
    disk.offer(blocks := chain("a", 900))
    assert disk.host.available == 500
    assert disk.drain() == blocks


def test_the_last_of_a_days_writes_go_to_precious_blocks_and_the_next_day_starts_afresh():
    disk = SlowDisk(slots=100)
    disk.tier.daily_writes.limit_bytes = 80
    disk.offer(plain := chain("plain", 10))
    disk.offer(hit := chain("hit", 10), hits=1)
    assert disk.drain() == plain[:6] + hit[:2]
    assert disk.incidents.counts["write_skipped_budget"] == 12
    disk.tier.advance(0, 86_400)
    disk.offer(later := chain("later", 3))
    assert disk.drain() == later


def test_a_skipped_block_is_written_once_a_request_has_hit_it():
    disk = SlowDisk(slots=100)
    disk.tier.daily_writes.limit_bytes = 80
    disk.offer(blocks := chain("a", 8))
    assert disk.drain() == blocks[:6]
    store = Store(LocalTiers(disk.host, disk.tier, staging=False), lambda _: None)
    store.handle(Touch([block.key for block in blocks], 1, "acme", Policy()), 1)
    store.handle(Offer(offer_id=0, blocks=blocks, ttls_s=[0] * 8, used_at=1), 1)
    store.advance(1, 0)
    assert disk.drain() == blocks[6:]


async def test_the_days_writes_outlast_a_restart(tmp_path):
    state_file = WorkerStateFile(tmp_path, writes := DailyWrites(), AgeClock(), Incidents())
    state_file.start()
    writes.day, writes.written_bytes = 7, 123
    await state_file.close()
    WorkerStateFile(tmp_path, writes := DailyWrites(), AgeClock(), incidents := Incidents())
    assert (writes.day, writes.written_bytes, incidents.counts["unclean_stop"]) == (7, 123, 0)


@pytest.mark.parametrize(
    ("mode", "drive_gb_s", "size", "cores", "pays"),
    [
        ("auto", 0.2, 0.7, 2, True),
        ("auto", 3, 0.7, 2, False),
        ("auto", 3, 0.7, 64, True),
        ("auto", 7, 0.7, 64, False),
        ("auto", 0.2, 0.95, 64, False),
        ("on", 7, 0.95, 2, True),
        ("off", 0.2, 0.7, 64, False),
    ],
)
def test_auto_compresses_where_the_codec_keeps_up_with_the_drive(mode, drive_gb_s, size, cores, pays):
    packing = Packing(mode, cores)
    assert packing.pays == (mode == "on")
    for meter, gb_s in (
        (packing.pack, 1),
        (packing.unpack, 2),
        (packing.read, drive_gb_s),
        (packing.write, drive_gb_s),
    ):
        meter.add(1, gb_s * 1e9)
    packing.size.add(size, 1)
    assert packing.pays == pays


def test_the_watchdog_tells_a_long_queue_from_one_read_that_is_stuck():
    watchdog = DiskWatchdog(limit_s=30)
    for slot in range(20):
        watchdog.sent(m.Read(slot % 4, b"key", slot), now=0)
    for slot in range(10):
        watchdog.heard(m.ReadDone(slot, True), now=slot * 20)
        assert not watchdog.hung(slot * 20 + 19)
    for slot in range(11, 20):
        watchdog.heard(m.ReadDone(slot, True), now=200 + slot)
    assert watchdog.hung(220) == {10 % 4}
