"""A router's node dies in the middle of a call: nothing is closed, and nothing answers."""

import asyncio
import contextlib

import pytest

from kvtier import AsyncClient, Client, RequestError
from kvtier.core import keepalive
from kvtier.runtime.grpc_server import GrpcServer
from kvtier.v1 import admin_pb2
from kvtier.v1.admin_pb2_grpc import AdminServicer, add_AdminServicer_to_server
from kvtier.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError
from tests.waiting import until


class Node(InferenceServicer, AdminServicer):
    """A router that takes calls and never answers them, behind a network that can lose everything."""

    called = dead = False
    quiet_packets = 0

    async def Generate(self, request, context):
        self.called = True
        await asyncio.Event().wait()

    Status = Generate

    async def connect(self, reader, writer):
        answers, questions = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(self._pump(reader, questions), self._pump(answers, writer))

    async def _pump(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                self.quiet_packets += self.called
                if not self.dead:
                    writer.write(data)


def blocking(address):
    with Client(address) as client:
        client.generate("x")


def admin(address):
    with (client := AdminClient(address, "a token")):
        client.call("Status", admin_pb2.StatusRequest(), 3600)


async def asynchronous(address):
    async with AsyncClient(address) as client:
        await client.generate("x")


async def test_a_call_outlasts_many_pings_and_fails_once_they_go_unanswered(monkeypatch):
    for side in ("CLIENT_OPTIONS", "SERVER_OPTIONS"):
        faster = [(name, ms // (25 if "timeout" in name else 200)) for name, ms in getattr(keepalive, side)]
        monkeypatch.setattr(keepalive, side, faster)
    await asyncio.gather(*map(outlasts_and_fails, (blocking, admin, asynchronous)))


async def outlasts_and_fails(call):
    node, server = Node(), GrpcServer("service")
    add_InferenceServicer_to_server(node, server.server)
    add_AdminServicer_to_server(node, server.server)
    node.port = await server.start("127.0.0.1", 0, None)
    async with await asyncio.start_server(node.connect, "127.0.0.1", 0) as network:
        address = f"127.0.0.1:{network.sockets[0].getsockname()[1]}"
        calling = asyncio.create_task(call(address) if call is asynchronous else asyncio.to_thread(call, address))
        try:
            await until(lambda: node.quiet_packets > 10 or calling.done())  # a server hangs up at the fourth ping
            assert not calling.done()
            node.dead = True
            with pytest.raises((RequestError, AdminError), match="UNAVAILABLE"):
                await asyncio.wait_for(calling, 60)
        finally:
            await server.stop(0)
