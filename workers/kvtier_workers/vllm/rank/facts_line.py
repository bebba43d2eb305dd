"""How a rank's facts reach the scheduler half under a `MultiConnector`.

vLLM 0.32 takes the handshake of the first child that has one, and gives it to all. NIXL needs its own, so we have none.
"""

import contextlib
import socket
import threading

import msgspec

from kvtier_workers.vllm.deployment import Deployment
from kvtier_workers.vllm.local_sockets import call, is_own_user
from kvtier_workers.vllm.rank.pool_mapping import out_of_reach
from kvtier_workers.vllm.steps import ShardFacts

_ANSWER_S = 60.0


def _address(deployment: Deployment, replica: int, rank: int) -> str:
    return deployment.address(f"facts-{replica}-{rank}")


def offer_facts(deployment: Deployment, replica: int, facts: ShardFacts) -> None:
    """To the first caller that runs as this user."""
    listener = socket.create_server(_address(deployment, replica, facts.rank), family=socket.AF_UNIX)

    def serve() -> None:
        with listener, contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller:
                    if is_own_user(caller):
                        caller.sendall(msgspec.msgpack.encode(facts))
                        return

    threading.Thread(target=serve, name="kvtier-facts", daemon=True).start()


def fetch_facts(deployment: Deployment, replica: int, rank: int) -> ShardFacts:
    try:
        with call(_address(deployment, replica, rank)) as connection, connection.makefile("rb") as stream:
            connection.settimeout(_ANSWER_S)
            return msgspec.msgpack.decode(stream.read(), type=ShardFacts)
    except (OSError, msgspec.DecodeError):
        raise out_of_reach(rank) from None
