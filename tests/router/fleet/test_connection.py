import asyncio
import contextlib
import itertools
import math
import random
import time
from unittest import mock

import pytest

from kvtier.core.blocks import Change, RemovalCause, Tier
from kvtier.core.costs import Speeds
from kvtier.core.groups import STATE, Group
from kvtier.core.incidents import Incidents
from kvtier.runtime.addresses import free_port
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier.store.catalog import Catalog
from kvtier.v1 import worker_pb2 as pb
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.view import Prefill
from kvtier_router.index.index import Index
from kvtier_workers.service.watch import Publisher
from tests.chains import chain
from tests.mirrors import holds
from tests.router.mock_worker import MockWorker, fleet_of
from tests.waiting import until

BLOCKS = chain("a", 600)
KEYS = [block.key for block in BLOCKS]
HELD = dict.fromkeys(KEYS[:-1], 4)


class PublishingWorker(MockWorker):
    """A real catalog and publisher. The end of a later snapshot can be held back."""

    def __init__(self, **hello):
        super().__init__()
        self.hello = pb.Hello(**{"model": self.model, "incarnation": "1", "max_running": 8} | hello)
        self.catalog, self.load = Catalog(), pb.Load()
        self.catalog.add_all(BLOCKS[:-1], Tier.DISK)
        self.publisher = Publisher(self.catalog, self.hello, lambda: self.load, Incidents())
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.handed_to = []

    async def Watch(self, request, context):
        self.watches += 1
        repair = self.watches > 1
        async with contextlib.aclosing(self.publisher.subscribe()) as responses:
            async for response in responses:
                if repair and response.HasField("update"):
                    await self.flowing.wait()
                await context.write(response)

    async def HandOver(self, request, context):
        self.handed_to.append(list(request.peers))
        return pb.HandOverResponse()

    async def report(self, view):
        """Returns once the router has dealt with an update, its digest included."""
        for _ in range(2):
            self.load.stalled_s += 1
            self.publisher.publish(even_if_unchanged=True)
            await until(lambda: view.stalled_s == self.load.stalled_s)


@pytest.fixture(autouse=True)
def _digest_in_every_update(monkeypatch):
    monkeypatch.setattr("kvtier_workers.service.watch.DIGEST_EVERY_S", 0)


@contextlib.asynccontextmanager
async def connected(worker, index=None):
    await worker.start()
    address = f"127.0.0.1:{worker.port}"
    connection = Connection(address, WorkerAccess("token"), "me-", lambda *_: asyncio.sleep(0), index or Index())
    try:
        yield connection
    finally:
        await connection.close()
        await worker.server.stop(None)


async def test_a_true_index_is_never_repaired(monkeypatch):
    for module in ("watch", "block_events"):
        monkeypatch.setattr(f"kvtier_workers.service.{module}.KEYS_EACH", 50)
    worker, rng = PublishingWorker(), random.Random(0)
    async with connected(worker) as connection:
        view = (await until(lambda: connection.session)).view
        for _ in range(10):
            block = rng.choice(BLOCKS)
            for change in (
                Change(block, Tier.DISK, RemovalCause.FAILED),
                Change(block, rng.choice([Tier.DEVICE, Tier.HOST])),
            ):
                worker.catalog.apply(change)
                await worker.report(view)
                assert holds(view.mirror, {key: a.tiers for a in worker.catalog.snapshot() for key in a.keys})
        assert (connection.repairs, worker.watches) == (0, 1)


def flip_a_bit(mirror):
    memory = mirror._table._pages.memory
    memory[memory.find(KEYS[5][1:8], 0, 1 << 20) + 6] ^= 0x80


def lose_an_update(worker):
    worker.publisher.sequence += 1


@pytest.mark.parametrize(
    "drift",
    [
        lambda worker, mirror: mirror.apply(KEYS[5], 0),
        lambda worker, mirror: mirror.apply(KEYS[5], 6),
        lambda worker, mirror: mirror.apply(KEYS[-1], 4),
        lambda worker, mirror: flip_a_bit(mirror),
        lambda worker, mirror: lose_an_update(worker),
    ],
    ids=["dropped", "other tiers", "added", "corrupted", "gap"],
)
async def test_drift_is_repaired_while_the_worker_serves_and_keeps_its_load(drift, caplog):
    worker, index, other = PublishingWorker(), Index(), [block.key for block in chain("b", 9)]
    async with connected(worker, index) as connection:
        session = await until(lambda: connection.session)
        view, used_bytes = session.view, index.used_bytes
        view.begin("me-1", Prefill(0, 36), other, 0, 0.0)
        drift(worker, view.mirror)
        worker.publisher.publish(even_if_unchanged=True)
        await until(lambda: connection.repairs)
        await until(lambda: worker.watches == 2)
        await worker.report(view)
        assert holds(view.mirror, HELD)
        assert connection.session is session
        assert (view.load(), index.match([view.mirror], other)[0].device) == ([Prefill(0, 36)], 9)
        assert (connection.repairs, index.used_bytes, caplog.text.count("is being rebuilt")) == (1, used_bytes, 1)


async def test_the_old_blocks_serve_until_a_repair_is_complete():
    worker, index = PublishingWorker(), Index()
    worker.flowing.clear()
    async with connected(worker, index) as connection:
        mirror, used_bytes = (await until(lambda: connection.session)).view.mirror, index.used_bytes
        mirror.apply(KEYS[-1], 4)
        worker.publisher.publish(even_if_unchanged=True)
        await until(lambda: index.used_bytes > used_bytes)
        assert connection.session and holds(mirror, dict.fromkeys(KEYS, 4))
        worker.flowing.set()
        await until(lambda: holds(mirror, HELD))


async def test_a_second_repair_waits_its_turn_and_updates_go_on_meanwhile():
    worker = PublishingWorker()
    async with connected(worker) as connection:
        view = (await until(lambda: connection.session)).view
        for _ in range(3):
            lose_an_update(worker)
            await worker.report(view)
        assert connection.repairs == 1
        connection._next_repair_at = 0
        await worker.report(view)
        assert (connection.repairs, worker.watches) == (2, 3)


async def test_a_new_incarnation_found_by_a_repair_is_a_new_session():
    worker, index = PublishingWorker(), Index()
    async with connected(worker, index) as connection:
        first = await until(lambda: connection.session)
        worker.hello.incarnation = "2"
        lose_an_update(worker)
        worker.publisher.publish(even_if_unchanged=True)
        await until(lambda: connection.session and connection.session is not first)
        assert holds(first.view.mirror, {}) and holds(connection.session.view.mirror, HELD)
    assert index.used_bytes == Index().used_bytes


async def test_a_snapshot_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr("kvtier_router.fleet.connection.SNAPSHOT_S", -1)
    async with connected(PublishingWorker()) as connection:
        assert await until(lambda: "snapshot did not end" in connection.problem)


@pytest.mark.parametrize("ports", [[], [0, 7001]])
async def test_a_draining_worker_is_told_once_who_can_take_its_blocks(ports):
    worker = await PublishingWorker(worker="leaving", peer_port=7000).start()
    others = [await PublishingWorker(peer_port=port).start() for port in ports]
    others.append(await PublishingWorker(peer_port=7002, block_format=b"another vLLM").start())
    async with fleet_of(worker, *others) as fleet:
        await until(lambda: len(fleet.sessions) == 1 + len(others))
        worker.publisher.draining = True
        await worker.report(fleet.sessions[0].view)
        await until(lambda: worker.handed_to)
        await worker.report(fleet.sessions[0].view)
        assert worker.handed_to == [[f"127.0.0.1:{port}" for port in ports if port]]


async def test_a_handover_spares_peers_that_keep_failing_until_they_restart():
    workers = [await PublishingWorker(worker=str(port), peer_port=port).start() for port in (7000, 7001, 7002, 7003)]
    async with fleet_of(*workers) as fleet:
        await until(lambda: len(fleet.sessions) == len(workers))
        leaving, unreachable, cut_off, fine = (session.view for session in fleet.sessions)
        now = time.monotonic()
        for _ in range(3):
            leaving.failing_peers.failed(unreachable.peer_address, now, now)
            cut_off.failing_peers.failed(leaving.peer_address, now, now)
        assert leaving.handover_peers([unreachable, cut_off], now) == ["127.0.0.1:7001", "127.0.0.1:7002"]
        assert leaving.handover_peers([unreachable, cut_off, fine], now) == ["127.0.0.1:7003"]
        await workers[1].server.stop(None)
        await workers[1].start(f"127.0.0.1:{workers[1].port}")
        await until(lambda: not leaving.failing_peers.is_failing(unreachable.peer_address, now))
        workers[0].publisher.draining = True
        await workers[0].report(leaving)
        assert await until(lambda: workers[0].handed_to) == [["127.0.0.1:7001", "127.0.0.1:7003"]]


async def test_the_view_has_the_groups_of_the_hello():
    groups = [pb.LayerGroup(kind="window", last_blocks=3), pb.LayerGroup(kind="state", last_blocks=1)]
    async with connected(PublishingWorker(groups=groups)) as connection:
        assert (await until(lambda: connection.session)).view.groups == (Group("window", 3), STATE)


@pytest.mark.parametrize(
    ("hello", "problem"),
    [
        ({"max_running": 0}, "max_running of 0"),
        ({"model": pb.ModelInfo()}, "block_size of 0"),
        ({"peer_host": "two\nlines", "peer_port": 1}, "is not HOST:PORT"),
        ({"peer_port": 70_000}, "is not HOST:PORT"),
        ({"groups": [pb.LayerGroup(kind="sparse")]}, "a group of layers that this router does not know"),
        ({"groups": [pb.LayerGroup(kind="full")] * 128}, "128 groups of layers"),
    ],
)
async def test_a_worker_with_a_bad_hello_stays_out(hello, problem):
    async with connected(PublishingWorker(**hello)) as connection:
        await until(lambda: problem in connection.problem)
        assert not connection.session


@pytest.mark.parametrize("event", [pb.BlockEvent(keys=bytes(33), tiers=1), pb.BlockEvent(keys=KEYS[0], tiers=8)])
async def test_a_bad_event_ends_the_session(event):
    worker = MockWorker()
    async with connected(worker) as connection:
        first = await until(lambda: connection.session)
        worker.updates.put_nowait(pb.Update(sequence=12, events=[event]))
        await until(lambda: "it sent a block event" in connection.problem)
        assert connection.session is not first


async def test_impossible_measurements_count_as_none():
    worker = PublishingWorker()
    speeds = pb.Speeds(prefill_token_s=math.nan, attention_pair_s=1e300, host_token_s=-1, disk_token_s=math.inf)
    speeds.request_s = 2
    backwards = pb.RequestLoad(request_id="other", prefill_from=9, prefill_to=5)
    worker.load = pb.Load(speeds=speeds, stalled_s=math.nan, requests=[backwards])
    async with connected(worker) as connection:
        view = (await until(lambda: connection.session)).view
        assert (view.speeds, view.stalled_s, view.load()) == (Speeds(request_s=2), 0, [Prefill(5, 5)])


@pytest.fixture
def _shortest_slices(monkeypatch):
    monkeypatch.setattr("kvtier.runtime.time_slicer._LONGEST_SLICE_S", -1)


@pytest.mark.usefixtures("_shortest_slices")
async def test_the_loop_runs_in_the_middle_of_a_large_update():
    worker, sizes = MockWorker(), [0]
    async with connected(worker) as connection:
        mirror = (await until(lambda: connection.session)).view.mirror
        event = pb.BlockEvent(keys=random.Random(0).randbytes(32 * 5000), tiers=1)
        worker.updates.put_nowait(pb.Update(sequence=12, events=[event]))
        async with asyncio.timeout(30):
            while sizes[-1] < 5000:
                sizes.append(await asyncio.sleep(0) or len(mirror))
    assert max(after - before for before, after in itertools.pairwise(sizes)) <= 256


@pytest.mark.usefixtures("_shortest_slices")
async def test_however_many_jobs_wait_one_runs_in_each_pass_of_the_loop_and_they_take_turns():
    slicer, ran, passes = TimeSlicer(), [], [0]

    def job(number):
        for _ in range(6):
            yield
            ran.append(number)

    jobs = asyncio.gather(*(slicer.run(job(number)) for number in range(5)))
    while not jobs.done():
        await asyncio.sleep(0)
        passes.append(len(ran))
    assert max(after - before for before, after in itertools.pairwise(passes)) == 2
    assert ran == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4] * 3


async def test_a_dead_worker_gets_no_calls_until_grpc_has_reached_it_again(monkeypatch):
    monkeypatch.setattr("kvtier_router.fleet.connection._RETRY_S", 0.001)
    monkeypatch.setattr("kvtier_router.fleet.connection._FAILING_RETRIES", 10**9)
    worker, port = PublishingWorker(), free_port("127.0.0.1")
    connection = Connection(f"127.0.0.1:{port}", WorkerAccess("token"), "me-", lambda *_: asyncio.sleep(0), Index())
    connection._stub.Watch = watch = mock.Mock(wraps=connection._stub.Watch)
    try:
        await until(lambda: connection.problem == "unreachable or stopping")
        for _ in range(50):
            await asyncio.sleep(0.002)
        assert watch.call_count == 1
        await worker.start(connection.address)
        await until(lambda: connection.session)
    finally:
        await connection.close()
        await worker.server.stop(None)
