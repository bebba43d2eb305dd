"""How the ranks come to map and pin the host pool, before vLLM serves and outside any step.

The pool is sized from the ranks' shards, and after they have described those, vLLM carries nothing to them but steps.
So each rank names a socket in its description, and the scheduler half calls there once.
"""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from kvtier.core.errors import SetupError, one_line
from kvtier_workers.vllm.local_sockets import is_own_user
from kvtier_workers.vllm.support import refusal

_PIN_S = 900.0  # pinning takes about 0.1 s a GB, and the ranks may take turns
_MESSAGE_BYTES = 1 << 16


@dataclass(frozen=True)
class HostPool:
    path: str  # under /proc, for the file has no name
    inode: int
    slots: int
    shard_bytes: list[int]  # the parts of a slot: see `slot_plan`
    must_pin: bool  # not if its size is `auto`: a default must not keep vLLM from starting
    stage_ranks: int = 0


def out_of_reach(rank: int) -> SetupError:
    return refusal(f"for rank {rank}", "it must run as the scheduler's user, in its container")


class PoolListener:
    """A rank's end. Its thread calls `attach` for the first caller that runs as this user, and then ends."""

    def __init__(self, attach: Callable[[HostPool], None]) -> None:
        self._attach = attach
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind("")  # Linux picks a name, which is no file
        self._socket.listen()
        self.address: bytes = self._socket.getsockname()
        threading.Thread(target=self._serve, name="kvtier-pool", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._socket, contextlib.suppress(OSError):  # closed, or the caller has gone
            while True:
                with self._socket.accept()[0] as caller:
                    if is_own_user(caller):
                        caller.send(msgspec.msgpack.encode(self._problem_with(caller.recv(_MESSAGE_BYTES))))
                        return

    def _problem_with(self, message: bytes) -> str | None:
        try:
            self._attach(msgspec.msgpack.decode(message, type=HostPool))
        except SetupError as error:
            return str(error)
        except Exception as error:  # on this thread it would reach nobody
            return f"a rank cannot use the host pool: {one_line(error)[:300]}"
        return None


def map_in_ranks(pool: HostPool, addresses: list[bytes]) -> None:
    """Returns once every rank can copy. They all pin at the same time."""
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) for _ in addresses]
        try:
            for rank, call in enumerate(calls):
                call.settimeout(_PIN_S)
                call.connect(addresses[rank])
                call.send(msgspec.msgpack.encode(pool))
            for rank, call in enumerate(calls):
                if not (answer := call.recv(_MESSAGE_BYTES)):
                    raise SetupError(f"rank {rank} ended while it mapped the host pool; is there enough memory?")
                if problem := msgspec.msgpack.decode(answer, type=str | None):
                    raise SetupError(problem)
        except TimeoutError:
            raise SetupError(f"rank {rank} has not pinned the host pool in {_PIN_S:.0f} s; lower host_cache") from None
        except OSError:
            raise out_of_reach(rank) from None
