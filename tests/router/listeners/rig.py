"""A real router before a mock worker, and callers that say exactly what they send and when."""

import asyncio
import contextlib

import grpc

from tests.router.processes.rig import Forked
from tests.router.processes.test_processes import tenants

GENERATE = "/kvtier.v1.Inference/Generate"


class Door:
    """The tenants are acme and beta. `quiet` is connected to both ports."""

    @classmethod
    async def start(cls, rig, *flags, rules=(), authority=None):
        self = cls()
        self.rig, self.worker = rig, await rig.worker("w")
        self.router = await Forked.start(
            rig, [self.worker], tenants(rig, **dict(rules)), *flags, count=1, authority=authority
        )
        self.quiet = await self.newcomer()
        while (await self.quiet.get("/readyz"))[0] != 200:
            await asyncio.sleep(0.02)
        return self

    async def newcomer(self):
        return await self.router.caller()

    async def serves_beta(self, caller=None):
        caller = caller or self.quiet
        return ((await caller.post("beta")).status, (await caller.generate("beta"))[0]) == (200, "OK")

    def open_call(self, key, method=GENERATE, caller=None):
        """A call whose message has not been sent."""
        return (caller or self.quiet).channel.stream_stream(method)(metadata=[("authorization", f"Bearer {key}")])

    async def send(self, raw, key="key-acme", method=GENERATE):
        call = self.quiet.channel.unary_stream(method)(raw, metadata=[("authorization", f"Bearer {key}")])
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for _ in call:
                pass
        return await outcome(call)

    async def connect(self, address, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(address.partition(":")[2]))
        self.rig.stack.callback(lambda: writer.transport.abort())  # a writer that is collected closes
        reader.writer = writer
        writer.write(data)
        return reader

    async def begin_post(self, key, size_bytes, body=b"", path="/v1/completions"):
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nx-api-key: {key}\r\nContent-Length: {size_bytes}\r\n\r\n"
        return await self.connect(self.router.http_address, head.encode() + body)


async def outcome(call):
    async with asyncio.timeout(60):
        return f"{(await call.code()).name}: {await call.details()}"


async def status(reader):
    return int((await asyncio.wait_for(reader.readline(), 60)).split()[1])


async def closed(reader):
    with contextlib.suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), 60)
    return True
