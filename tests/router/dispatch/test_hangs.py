"""Engines that hang, as a real pipeline and fleet see them."""

import asyncio
import time

import grpc
import pytest
from aiohttp import test_utils, web

from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.frontends.http.monitoring import probe_routes
from kvtier_router.pipeline import Pipeline
from tests.router.asking import ask
from tests.router.mock_worker import MockWorker, serving_fleet
from tests.waiting import until

STALLED = pb.Load(stalled_s=31)
DEATH = grpc.StatusCode.UNAVAILABLE, "dying"


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("kvtier_router.dispatch.watchdog.GRACE_S", 0.05)
    monkeypatch.setattr("kvtier_router.dispatch.watchdog._TICK_S", 0.01)


async def test_a_router_is_not_ready_while_every_worker_is_stalled():
    first, second = workers = [MockWorker(), MockWorker()]
    async with serving_fleet(*workers) as fleet:
        app = web.Application()
        app.add_routes(probe_routes(fleet, 1))
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            for worker, load, stalled, status in (
                (first, STALLED, 1, 200),
                (second, STALLED, 2, 503),
                (first, pb.Load(), 1, 200),
            ):
                worker.announce(load=load)
                await until(lambda stalled=stalled: len(fleet.snapshot().stalled) == stalled)
                assert [(await client.get(path)).status for path in ("/readyz", "/healthz")] == [status, 200]


async def test_a_request_that_has_hung_two_workers_does_not_get_the_last_nor_do_its_retries():
    workers, gate = [MockWorker() for _ in range(3)], asyncio.Event()
    async with serving_fleet(*workers) as fleet:
        for worker in workers:
            worker.fault = lambda _, sent, worker=worker: sent == 1 and (worker.announce(load=STALLED) or gate)
        pipeline = Pipeline(fleet)
        task = asyncio.create_task(ask(pipeline))
        await until(lambda: len(fleet.snapshot().stalled) == 2)
        await asyncio.sleep(0.2)
        assert (fleet.serving, pipeline.dispatcher.failovers) == (1, {"stalled": 1})
        for view in fleet.snapshot().stalled:
            view.heard_at += view.stalled_s  # as if the stall had taken its time
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0.05)
        with pytest.raises(Refusal, match="2 workers died or hung"):
            await ask(pipeline)
        assert fleet.serving == 1


@pytest.mark.parametrize("came_first", [True, False])
async def test_retries_of_a_client_that_leaves_before_each_hang_shows_are_counted_unless_the_hang_came_first(
    came_first,
):
    workers, gate = [MockWorker() for _ in range(5)], asyncio.Event()
    async with serving_fleet(*workers) as fleet:
        pipeline, views = Pipeline(fleet), {session.view.name: session.view for session in fleet.sessions}
        for _ in range(3):
            for worker in workers:
                worker.fault = lambda *_: gate
            task = asyncio.create_task(ask(pipeline))
            (worker,) = await until(lambda: [worker for worker in workers if worker.running])
            task.cancel()
            await asyncio.wait([task])
            views[worker.worker].stalled_s = 31
            views[worker.worker].heard_at = time.monotonic() + (0 if came_first else 30.8)
            await asyncio.sleep(0.05)
            await until(lambda worker=worker: not worker.running)
        gate.set()
        (result,) = await asyncio.gather(ask(pipeline), return_exceptions=True)
        assert isinstance(result, Refusal) != came_first


async def test_a_request_that_has_killed_two_workers_does_not_get_the_last():
    workers = [MockWorker() for _ in range(3)]
    async with serving_fleet(*workers) as fleet:
        for worker in workers:
            worker.fault = lambda *_, worker=worker: worker.break_watch() or DEATH
        with pytest.raises(Refusal, match="2 workers died or hung"):
            await ask(Pipeline(fleet))
        assert sorted(len(worker.requests) for worker in workers) == [0, 1, 1]


async def test_the_last_worker_is_spared_after_the_lost_ones_have_left_and_been_forgotten(monkeypatch):
    monkeypatch.setattr("kvtier_router.fleet.snapshot.REMEMBER_S", 0)
    last, *lost = workers = [MockWorker() for _ in range(3)]
    async with serving_fleet(*workers) as fleet:
        pipeline = Pipeline(fleet)
        pipeline.dispatcher.poison_requests.lost_workers = lambda *_: 2
        for worker in lost:
            await worker.server.stop(None)
        await until(lambda: len(fleet.snapshot().sessions) == 1)
        with pytest.raises(Refusal, match="2 workers died or hung"):
            await ask(pipeline)
        assert not last.requests


async def test_a_request_that_may_not_have_one_groups_last_worker_goes_to_another_group():
    stalled, last, *others = workers = [MockWorker(), MockWorker(), *(MockWorker(fingerprint=b"g") for _ in range(2))]
    async with serving_fleet(*workers) as fleet:
        pipeline = Pipeline(fleet)
        pipeline.dispatcher.poison_requests.lost_workers = lambda *_: 2
        stalled.announce(load=STALLED)
        await until(lambda: fleet.snapshot().stalled)
        await asyncio.gather(*(ask(pipeline, [1, 2, number]) for number in range(30)))
        assert (len(last.requests), sum(len(worker.requests) for worker in others)) == (0, 30)
