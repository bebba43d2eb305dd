"""A router that is told to stop."""

import asyncio
import signal

import aiohttp
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.running import all_gone
from tests.router.listeners.rig import Door, closed
from tests.router.processes.rig import Forked
from tests.router.processes.test_processes import accepts, hold_answers, tenants
from tests.waiting import until


async def test_it_tells_connections_to_leave_finishes_its_answers_and_then_leaves_at_once(admin_rig):
    door = await Door.start(admin_rig, "--drain-s=3600")
    prober, released = await door.newcomer(), hold_answers(door.worker)
    watch = health_pb2_grpc.HealthStub(prober.channel).Watch(health_pb2.HealthCheckRequest(service="kvtier.v1.Admin"))
    assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
    answers = asyncio.gather(door.quiet.post(), door.quiet.generate())
    await until(lambda: len(door.worker.running) == 2)
    idle = await door.connect(door.router.http_address, b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
    assert await idle.readline() and (await prober.get("/readyz"))[0] == 200

    door.router.process.terminate()
    assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
    unready = await prober.session.get("/readyz")
    assert (unready.status, unready.headers["Connection"]) == (503, "close")
    assert await closed(idle)
    assert (await door.quiet.generate())[0] == "UNAVAILABLE"  # its connection has had a GOAWAY

    released.set()
    response, (code, _) = await answers
    assert (response.status, response.headers["Connection"], code) == (200, "close", "OK")
    assert await door.router.exit_status() == 0


@pytest.mark.parametrize(("drain_s", "exit_status"), [(0.2, 0), (3600, 128 + signal.SIGTERM)])
async def test_the_end_of_the_drain_or_a_second_signal_cuts_the_answers_of_every_process(
    admin_rig, drain_s, exit_status
):
    worker = await admin_rig.worker("w")
    router = await Forked.start(admin_rig, [worker], tenants(admin_rig), f"--drain-s={drain_s}")
    callers, _ = await router.callers(), hold_answers(worker)
    posts = asyncio.gather(*(caller.post() for caller in callers), return_exceptions=True)
    calls = asyncio.gather(*(caller.generate() for caller in callers), return_exceptions=True)
    await until(lambda: len(worker.running) == 4)
    router.process.terminate()
    if exit_status:
        await until(lambda: not accepts(router.http_address))
        router.process.terminate()
    assert await router.exit_status() == exit_status
    assert all(isinstance(end, aiohttp.ClientError) for end in await posts)
    assert [code for code, _ in await calls] == ["UNAVAILABLE"] * 2
    assert await asyncio.to_thread(all_gone, router.secondaries)
