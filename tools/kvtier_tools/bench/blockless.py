"""What the benchmarks' mock workers share: they keep no KV, so purges and rules leave them nothing to do."""

import secrets
import time

import msgspec

from kvtier.core.purge_log import SyncRequest
from kvtier.core.purge_target import PurgeFence
from kvtier.runtime.grpc_server import Context
from kvtier.store.purge_replica import PurgeReplica
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerServicer


class BlocklessWorker(WorkerServicer):
    def __init__(self) -> None:
        self.replica = PurgeReplica(None, PurgeFence(), lambda _: None, secrets.token_hex, time.monotonic())

    async def SyncPurges(self, request: pb.SyncPurgesRequest, context: Context) -> pb.SyncPurgesResponse:
        asked = msgspec.msgpack.decode(request.request, type=SyncRequest)
        reply = self.replica.sync(asked, time.monotonic(), is_empty=True)
        return pb.SyncPurgesResponse(reply=msgspec.msgpack.encode(reply))

    async def SetRules(self, request: pb.SetRulesRequest, context: Context) -> pb.SetRulesResponse:
        return pb.SetRulesResponse()

    async def Purge(self, request: pb.WorkerPurgeRequest, context: Context) -> pb.BlockCounts:
        return pb.BlockCounts()
