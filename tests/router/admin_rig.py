"""Routers with their admin service in the test's own loop, over mock workers with a real publisher and relay."""

import asyncio
import contextlib
import json
import socket

import grpc
import pytest

from kvtier.core.blocks import Block, Change, Owner, Tier
from kvtier.core.incidents import Incidents
from kvtier.core.keys import Scope, block_keys, split_keys
from kvtier.runtime.addresses import free_port
from kvtier.runtime.datadir import read_secret, secret_file
from kvtier.runtime.grpc_server import GrpcServer
from kvtier.store.catalog import Catalog
from kvtier.v1 import admin_pb2
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.admin_pb2_grpc import AdminStub, add_AdminServicer_to_server
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.admin.access import load_access
from kvtier_router.admin.service import AdminService
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline
from kvtier_router.settings import RouterSettings
from kvtier_workers.service.relay import QuestionRelay
from kvtier_workers.service.watch import Publisher
from tests.router.mock_worker import MockWorker
from tests.waiting import until

HANG = object()


class ControlledWorker(MockWorker):
    """It keeps what it computes, and records other calls. `faults` maps a call to a status, HANG or a response."""

    def __init__(self, worker, **model):
        super().__init__(worker=worker, **model)
        hello = pb.Hello(worker=worker, incarnation="1", model=self.model, device_tokens=512, max_running=8)
        self.catalog, self.load = Catalog(), pb.Load()
        self.publisher = Publisher(self.catalog, hello, lambda: self.load, Incidents())
        self.relay = QuestionRelay(self.publisher)
        self.faults, self.calls, self.keys = {}, [], []

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def last(self, kind):
        return [request for request in self.calls if isinstance(request, kind)][-1]

    def purges(self, scope):
        requests = [request for request in self.calls if isinstance(request, pb.WorkerPurgeRequest)]
        return [getattr(request, scope) for request in requests if request.HasField(scope)]

    async def beat(self):
        while True:
            self.publisher.publish(even_if_unchanged=True)
            await asyncio.sleep(0.02)

    async def _called(self, name, request, context, response):
        self.calls.append(request)
        fault = self.faults.get(name)
        if fault is HANG:
            await asyncio.Event().wait()
        if isinstance(fault, grpc.StatusCode):
            await context.abort(fault, "as planted")
        return fault or response

    async def Watch(self, request, context):
        async with contextlib.aclosing(self.publisher.subscribe(request.router_id)) as responses:
            async for response in responses:
                await context.write(response)

    async def Generate(self, request, context):
        size = self.model.block_size
        root = Scope(request.fingerprint, size, request.tenant_salt, request.cache_salt).root()
        self.keys = keys = block_keys(root, request.token_ids, size)
        for depth, key in enumerate(keys):
            self.catalog.apply(Change(Block(key, keys[depth - 1] if depth else None, depth, Owner("", "")), Tier.HOST))
        self.publisher.publish()
        await super().Generate(request, context)

    async def AskRouters(self, request, context):
        await self._called("AskRouters", request, context, None)
        return await self.relay.ask(request)

    async def Reply(self, request, context):
        return await self.relay.reply(request)

    async def HandOver(self, request, context):
        return pb.HandOverResponse()

    async def Purge(self, request, context):
        return await self._called("Purge", request, context, pb.BlockCounts(blocks={"host": 1}))

    async def Pin(self, request, context):
        return await self._called(
            "Pin", request, context, pb.BlockCounts(blocks={"host": len(split_keys(request.keys))})
        )

    async def Prefetch(self, request, context):
        return await self._called("Prefetch", request, context, pb.PrefetchResponse(moved_tokens=4))

    async def SetDraining(self, request, context):
        response = await self._called("SetDraining", request, context, pb.SetDrainingResponse())
        self.publisher.draining = request.draining
        return response


class Admin:
    """`await admin.Purge(all=True)`, or `await admin.refusal("Purge")` for its code and message."""

    def __init__(self, channel, token):
        self._stub = AdminStub(channel)
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def __getattr__(self, method):
        kind = getattr(admin_pb2, f"{method}Request")
        return lambda **fields: getattr(self._stub, method)(kind(**fields), metadata=self._metadata, timeout=100)

    async def refusal(self, method, **fields):
        with pytest.raises(grpc.aio.AioRpcError) as error:
            await getattr(self, method)(**fields)
        return f"{error.value.code().name}: {error.value.details()}"


def problems(confirmations):
    return {item.name: item.problem for item in confirmations if item.problem}


class Rig:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack

    async def worker(self, name, address="127.0.0.1:0", **model):
        worker = ControlledWorker(name, **model)
        worker.token = self.worker_token
        await worker.start(address)
        self.stack.push_async_callback(lambda: worker.server.stop(None))
        self._run(worker.beat())
        return worker

    async def router(self, *workers, dns=(), **settings):
        settings = RouterSettings(**{"data_dir": self.folder} | settings)
        router = Router(settings, [] if dns else [worker.address for worker in workers], list(dns), self.worker_token)
        server, port = GrpcServer("kvtier.v1.Admin"), free_port("127.0.0.1")
        add_AdminServicer_to_server(router.service, server.server)
        for chore in (router.fleet.run(), router.tenants.follow(), router.service.run()):
            self._run(chore)
        await server.start("127.0.0.1", port, None)
        self.stack.push_async_callback(server.stop, 0)
        channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        router.channel = await self.stack.enter_async_context(channel)
        await until(lambda: len(router.fleet.sessions) == len(workers))
        return router

    @property
    def worker_token(self):
        return read_secret(secret_file(self.folder, "worker-token"))

    def dead_address(self):
        """The test holds it, and does not listen."""
        held = self.stack.enter_context(socket.socket())
        held.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{held.getsockname()[1]}"

    def audit(self):
        return [json.loads(line) for line in (self.folder / "audit.log").read_text().splitlines()]

    def _run(self, chore):
        task = asyncio.create_task(chore)

        async def stop():
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        self.stack.push_async_callback(stop)


class Router:
    def __init__(self, settings, addresses, dns, worker_token):
        self._settings = settings
        access = load_access(settings, "127.0.0.1")
        self.tenants, self.fleet = access.tenants, Fleet(addresses, dns, WorkerAccess(worker_token))
        self.fleet.purges.learn(access.purges)
        self.id, self.pipeline = self.fleet.router_id, Pipeline(self.fleet, wait_s=0)
        self.service = AdminService(access, self.fleet, self.pipeline, edit_tenants=settings.edit_tenants)

    @property
    def admin(self):
        return self.with_token(self.secret("admin-token"))

    def secret(self, name):
        return read_secret(self._settings.data_dir / "secrets" / name)

    def with_token(self, token):
        return Admin(self.channel, token)

    def fall_silent(self):
        for connection in self.fleet.connections:
            connection.answer = lambda _: asyncio.Event().wait()
