"""A worker's transport, as its store sees it (see `kvtier.store.peers.messages`)."""

import socket

from kvtier.runtime.addresses import cannot_listen
from kvtier.store.peers.messages import HandoverRun, PeerFetch, ToPeers
from kvtier.transfer.client import TransferClient
from kvtier.transfer.endpoint import Endpoint
from kvtier.transfer.frames import OfferHandover
from kvtier.transfer.server import MAX_CONNECTIONS, TransferServer


class Transport:
    """It listens from the start. `host` is where peers reach it, if that is not where its connections come from."""

    def __init__(
        self, endpoint: Endpoint, ip: str, port: int, host: str = "", max_connections: int = MAX_CONNECTIONS
    ) -> None:
        try:
            listener = socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
        except OSError as error:
            raise cannot_listen(ip, port, "--peer-port", error) from None
        self.port: int = listener.getsockname()[1]
        self._host = host or ("" if ip in ("0.0.0.0", "::") else ip)
        self._endpoint = endpoint
        self._client = TransferClient(endpoint)
        self._server = TransferServer(endpoint, listener, host, max_connections)

    def send(self, message: ToPeers) -> None:
        if self._endpoint.closed:
            return
        if isinstance(message, PeerFetch):
            self._client.fetch(message)
        else:
            self._server.answer(message)

    def hand_over(self, address: str, handovers: list[HandoverRun], timeout_s: float) -> int:
        """Blocks its thread until the peer has taken what it wants, and returns how many blocks that was."""
        return self._client.hand_over(address, OfferHandover(self._host, self.port, handovers, timeout_s))

    def close(self) -> None:
        self._endpoint.close()
        self._client.close()
        self._server.close()
