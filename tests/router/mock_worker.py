"""A worker whose Watch stream a test writes by hand."""

import asyncio
import contextlib

import grpc

from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from kvtier_router.connection import WorkerAccess
from kvtier_router.fleet import Fleet
from tests import tiny


class MockWorker(WorkerServicer):
    def __init__(self, name="tiny", fingerprint=b"f"):
        self.model = pb.ModelInfo(
            name=name, fingerprint=fingerprint, block_size=4, context_tokens=512, vocab_size=258, tokenizer_digest=b"t"
        )
        self.snapshot = []
        self.updates = asyncio.Queue()
        self.watches = 0

    async def start(self, address="127.0.0.1:0"):
        self.server = grpc.aio.server()
        add_WorkerServicer_to_server(self, self.server)
        self.port = self.server.add_insecure_port(address)
        await self.server.start()
        return self

    async def GetTokenizer(self, request, context):
        return pb.GetTokenizerResponse(tokenizer_json=tiny.byte_tokenizer().to_str())

    async def Watch(self, request, context):
        self.watches += 1
        hello = pb.Hello(worker="mock", sequence=10, model=self.model, device_tokens=512, max_running=8)
        await context.write(pb.WatchResponse(hello=hello))
        for key in self.snapshot:
            await context.write(pb.WatchResponse(snapshot=pb.BlockEvent(keys=key, tiers=4)))
        update = pb.Update(sequence=11)
        while True:
            await context.write(pb.WatchResponse(update=update))
            update = await self.updates.get()


@contextlib.asynccontextmanager
async def fleet_of(*workers, dns=()):
    fleet = Fleet([] if dns else [f"127.0.0.1:{worker.port}" for worker in workers], list(dns), WorkerAccess("token"))
    task = asyncio.create_task(fleet.run())
    try:
        yield fleet
    finally:
        task.cancel()
        await asyncio.wait([task])
        for worker in workers:
            await worker.server.stop(None)
