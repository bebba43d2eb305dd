"""A worker's gRPC server, which serves only holders of the worker token."""

import logging

from kvtier.core.media import MAX_PROMPT_IMAGE_BYTES
from kvtier.runtime.grpc_server import MAX_REQUEST_BYTES, GrpcServer
from kvtier.runtime.tls import Identity
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from kvtier.worker_auth.proofs import ProofInterceptor
from kvtier.worker_auth.token_certificate import token_certificate

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096  # each process of each router has one
HANDSHAKE_MS = 10_000
IDLE_MS = 60_000  # without a call; a router always has its Watch


class WorkerServer(GrpcServer):
    def __init__(self, servicer: WorkerServicer, token: str, identity: Identity | None = None) -> None:
        interceptors = [ProofInterceptor(token)] if identity else []
        options = [
            ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
            ("grpc.server_handshake_timeout_ms", HANDSHAKE_MS),
            ("grpc.max_connection_idle_ms", IDLE_MS),
        ]
        name = pb.DESCRIPTOR.services_by_name["Worker"].full_name
        super().__init__(name, MAX_REQUEST_BYTES + MAX_PROMPT_IMAGE_BYTES, interceptors=interceptors, options=options)
        self._certified = identity or token_certificate(token)
        add_WorkerServicer_to_server(servicer, self.server)

    async def listen(self, ip: str, port: int) -> int:
        """Returns the port, which is a free one for 0."""
        # gRPC does not tell us of a caller that fails at TLS.
        log.info("routers must prove the worker token over TLS; upgrade any that logs 'it closes the connection'")
        return await self.start(ip, port, self._certified)
