import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2_grpc

from kvtier.runtime.addresses import free_port
from kvtier.runtime.grpc_server import GrpcServer
from kvtier.runtime.tls import load_identity


async def test_the_health_port_of_a_server_with_tls_follows_its_health_and_serves_nothing_else(tmp_path):
    authority, own, ca = trustme.CA(), tmp_path / "own.pem", tmp_path / "ca.pem"
    authority.issue_cert("worker").private_key_and_cert_chain_pem.write_to_path(own)
    authority.cert_pem.write_to_path(ca)
    server = GrpcServer("service")
    await server.start("127.0.0.1", free_port("127.0.0.1"), load_identity("--tls", cert=own, key=own, ca=ca))
    await server.answer_probes("127.0.0.1", port := free_port("127.0.0.1"))
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        try:
            for serving in (True, False):
                await server.set_serving(serving)
                assert ((await check(request)).status == health_pb2.HealthCheckResponse.SERVING) is serving
            reflection = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo()
            assert await reflection.code() == grpc.StatusCode.UNIMPLEMENTED
        finally:
            await server.stop(0)
        with pytest.raises(grpc.aio.AioRpcError):
            await check(request)
