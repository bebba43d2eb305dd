import asyncio

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvtier.runtime.addresses import free_port
from kvtier.runtime.grpc_server import GrpcServer


async def test_a_burst_that_a_router_has_room_for_waits_and_is_not_cancelled_by_grpc():
    server, port = GrpcServer("service"), free_port("127.0.0.1")
    await server.start("127.0.0.1", port, None)
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            calls = [check(health_pb2.HealthCheckRequest()) for _ in range(4000)]
            codes = await asyncio.gather(*(call.code() for call in calls))
    finally:
        await server.stop(0)
    assert set(codes) == {grpc.StatusCode.OK}
