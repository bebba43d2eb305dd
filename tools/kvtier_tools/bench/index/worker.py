"""A process with a real catalog and publisher, and nothing else. `python -m` this with a count of blocks.

It prints its address.
"""

import asyncio
import os
import random
import sys
from collections.abc import AsyncIterator

import uvloop

from kvtier.core.blocks import Block, Owner, Tier
from kvtier.core.incidents import Incidents
from kvtier.core.keys import KEY_BYTES, Key
from kvtier.runtime.children import when_parent_dies
from kvtier.runtime.grpc_server import Context, GrpcServer
from kvtier.store.catalog import Catalog
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from kvtier_workers.service.watch import Publisher

_TICK_S = 0.1


class _Worker(WorkerServicer):
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        async for response in self._publisher.subscribe():
            yield response


async def _serve(blocks: int) -> None:
    rng, owner, catalog, load = random.Random("worker"), Owner("", ""), Catalog(), pb.Load()
    catalog.add_all([Block(Key(rng.randbytes(KEY_BYTES)), None, 0, owner) for _ in range(blocks)], Tier.DISK)
    hello = pb.Hello(worker="mock", model=pb.ModelInfo(block_size=32), max_running=1)
    publisher = Publisher(catalog, hello, lambda: load, Incidents())
    server = GrpcServer(pb.DESCRIPTOR.services_by_name["Worker"].full_name).server
    add_WorkerServicer_to_server(_Worker(publisher), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    while True:
        publisher.publish(even_if_unchanged=True)
        load.stalled_s = publisher.subscribers  # so from the update after the first digest
        await asyncio.sleep(_TICK_S)


if __name__ == "__main__":
    when_parent_dies(lambda: os._exit(0))
    uvloop.run(_serve(int(sys.argv[1])))
