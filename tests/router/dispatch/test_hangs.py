"""Engines that hang, as a real pipeline and fleet see them."""

from aiohttp import test_utils, web

from kvtier.v1 import worker_pb2 as pb
from kvtier_router.frontends.http.monitoring import probe_routes
from tests.router.mock_worker import MockWorker, serving_fleet
from tests.waiting import until

STALLED = pb.Load(stalled_s=31)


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
