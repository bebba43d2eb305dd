import asyncio

from kvtier.core.blocks import Change, Tier
from kvtier.core.incidents import Incidents
from kvtier.core.keys import split_keys
from kvtier.store.catalog import Catalog
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.service.watch import Publisher
from tests.chains import chain


async def test_a_snapshot_comes_in_parts_and_is_cut_at_its_sequence_number():
    catalog, blocks = Catalog(), chain("a", 10_001)
    publisher = Publisher(catalog, pb.Hello(), pb.Load, Incidents())
    for block in blocks[:-1]:
        catalog.apply(Change(block, Tier.DISK))
    stream = publisher.subscribe()
    hello = (await anext(stream)).hello
    catalog.apply(Change(blocks[-1], Tier.DEVICE))
    publisher.publish()
    first, second, end, update = [await anext(stream) for _ in range(4)]
    assert split_keys(first.snapshot.keys + second.snapshot.keys) == [block.key for block in blocks[:-1]]
    assert [end.update.sequence, update.update.sequence] == [hello.sequence + 1, hello.sequence + 2]
    assert [(event.keys, event.tiers) for event in update.update.events] == [(blocks[-1].key, 1)]
    await stream.aclose()


async def test_a_slow_subscriber_is_dropped_and_a_quick_one_is_not(monkeypatch):
    monkeypatch.setattr("kvtier_workers.service.watch._MAX_BEHIND_BYTES", 10_000)
    publisher = Publisher(Catalog(), pb.Hello(), pb.Load, Incidents())
    slow, quick = publisher.subscribe(), publisher.subscribe()
    await anext(slow), await anext(quick)
    for _ in range(50):
        publisher.publish(even_if_unchanged=True)
        assert (await anext(quick)).HasField("update")
    assert [response async for response in slow] == []
    await quick.aclose()


async def test_waiting_for_updates_to_be_sent_ends_when_they_are_taken_or_time_is_up():
    publisher = Publisher(Catalog(), pb.Hello(), pb.Load, Incidents())
    stream = publisher.subscribe()
    await anext(stream)
    waiting = asyncio.create_task(publisher.sent(60))
    await publisher.sent(0.02)
    assert not waiting.done()
    await anext(stream)
    reading = asyncio.ensure_future(anext(stream, None))
    await asyncio.wait_for(waiting, 30)
    publisher.close()
    await reading


async def test_a_digest_comes_now_and_then_and_only_with_the_last_of_its_updates(monkeypatch):
    for module in ("watch", "block_events"):
        monkeypatch.setattr(f"kvtier_workers.service.{module}.KEYS_EACH", 4)
    monkeypatch.setattr("kvtier_workers.service.watch.DIGEST_EVERY_S", 3600)
    catalog = Catalog()
    publisher = Publisher(catalog, pb.Hello(), pb.Load, Incidents())
    stream = publisher.subscribe()
    await anext(stream), await anext(stream)
    catalog.add_all(chain("a", 10), Tier.DISK)
    publisher.publish()
    publisher.publish(even_if_unchanged=True)
    updates = [(await anext(stream)).update for _ in range(4)]
    assert [update.HasField("digest") for update in updates] == [False, False, True, False]
    assert (updates[2].digest, publisher.subscribers) == (catalog.digest, 1)
    await stream.aclose()
    assert publisher.subscribers == 0
