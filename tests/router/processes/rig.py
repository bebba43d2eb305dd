"""A real `kvtier router --processes N` before mock workers, and a client that is connected to each process."""

import asyncio
import contextlib
import itertools
import os
import ssl

import aiohttp
import grpc
import psutil

from kvtier.runtime.datadir import read_secret
from kvtier.v1 import inference_pb2 as pb
from kvtier.v1.inference_pb2_grpc import InferenceStub
from tests.e2e.running import server
from tests.router.admin_rig import Admin
from tests.scraping import Page

PROMPT = list(range(21))
_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
_MAX_CONNECTIONS = 200
_LOGS = itertools.count()


def process_of(request_id):
    return int(request_id.partition("-")[2][:2])


class Caller:
    """One HTTP connection and one gRPC connection."""

    def __init__(self, session, channel, folder):
        self.session, self.channel, self._folder = session, channel, folder

    @property
    def admin(self):
        return self.with_token("admin-token")

    def with_token(self, name):
        return Admin(self.channel, read_secret(self._folder / "secrets" / name))

    async def post(self, tenant="acme", **fields):
        body = {"prompt": PROMPT, "max_tokens": 3, "seed": 0} | fields
        response = await self.session.post("/v1/completions", json=body, headers={"x-api-key": f"key-{tenant}"})
        await response.read()
        return response

    async def generate(self, tenant="acme"):
        """Its status, and its id."""
        request = pb.GenerateRequest(tokens=pb.TokenIds(ids=PROMPT), max_tokens=3, seed=0)
        call = InferenceStub(self.channel).Generate(request, metadata=[("authorization", f"Bearer key-{tenant}")])
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for _ in call:
                pass
        return (await call.code()).name, (await call.trailing_metadata()).get("x-request-id")

    async def get(self, path, **options):
        response = await self.session.get(path, **options)
        return response.status, await response.text()

    async def page(self, **options):
        if (made := self._folder / "secrets" / "metrics-token").exists():
            options.setdefault("headers", {"authorization": f"Bearer {read_secret(made)}"})
        return Page((await self.get("/metrics", raise_for_status=True, **options))[1])


class Forked:
    def __init__(self, rig, running, count, authority):
        self._rig, self._count, self._authority = rig, count, authority
        self.process, self.log, self.wait_for_line = running.process, running.log, running.wait_for_line

    @classmethod
    async def start(cls, rig, workers, *flags, count=2, authority=None):
        """It is listening on return. Without workers, it has one that it cannot reach."""
        addresses = ",".join(worker.address for worker in workers) or rig.dead_address()
        flags = [f"--data-dir={rig.folder}", "--grpc-port=0", "--http-port=0", f"--processes={count}", *flags]
        log = rig.folder / f"router-{next(_LOGS)}.log"
        running = rig.stack.enter_context(server(log, "router", f"--worker-addresses={addresses}", *flags))
        self = cls(rig, running, count, authority)
        line = await asyncio.to_thread(running.wait_for_line, r"gRPC on (\S+), HTTP on (\S+)")
        self.grpc_address, self.http_address = line.groups()
        self.secondaries = sorted(psutil.Process(self.process.pid).children(), key=lambda child: child.pid)
        return self

    async def callers(self, *, ready=True):
        """One for each process, in order. Finding them adds requests that are refused, before any limit applies."""
        sessions, channels = await self._reach_all(self._session), await self._reach_all(self._channel)
        callers = [Caller(*pair, self._rig.folder) for pair in zip(sessions, channels, strict=True)]
        async with asyncio.timeout(60):
            while ready and (await callers[0].get("/readyz"))[0] != 200:
                await asyncio.sleep(0.02)
        return callers

    async def caller(self):
        """With new connections, to whichever process."""
        return Caller((await self._session())[1], (await self._channel())[1], self._rig.folder)

    async def _reach_all(self, connect):
        found = {}
        for _ in range(_MAX_CONNECTIONS):
            request_id, connection = await connect()
            found[process_of(request_id)] = connection
            if len(found) == self._count:
                return [found[number] for number in sorted(found)]
        raise AssertionError(f"only the processes {sorted(found)} got connections")

    async def _session(self):
        tls = ssl.create_default_context(cafile=self._authority) if self._authority else None
        connector = aiohttp.TCPConnector(limit=1, keepalive_timeout=600, ssl=tls or True)
        session = aiohttp.ClientSession(f"http{'s' if tls else ''}://{self.http_address}", connector=connector)
        await self._rig.stack.enter_async_context(session)
        return (await Caller(session, None, None).post("nobody")).headers["x-request-id"], session

    async def _channel(self):
        if self._authority:
            credentials = grpc.ssl_channel_credentials(self._authority.read_bytes())
            channel = grpc.aio.secure_channel(self.grpc_address, credentials, _OWN_CONNECTION)
        else:
            channel = grpc.aio.insecure_channel(self.grpc_address, _OWN_CONNECTION)
        await self._rig.stack.enter_async_context(channel)
        return (await Caller(None, channel, None).generate("nobody"))[1], channel

    async def exit_status(self):
        return await asyncio.to_thread(self.process.wait, 60)

    def signal_all(self, number):
        """As a terminal or an init system does."""
        for pid in (*(child.pid for child in self.secondaries), self.process.pid):
            os.kill(pid, number)
