"""Closes the surplus of a gRPC port's idle connections.

gRPC can only turn new connections away, which would let silent ones lock everyone out. It shows none of its sockets,
so they are found among the process's open files.
"""

import asyncio
import contextlib
import ipaddress
import os
import socket
import stat
import sys
from collections.abc import Iterator
from urllib.parse import quote

from kvtier.core.steps import Steps
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier_router.frontends.connections import Connection, Connections

_FILES = "/dev/fd"
_EVERY_S = 0.1
_QUIET_S = 1.0  # while the port has less than half of its limit


class ConnectionSweeper:
    """Keeps `connections` to its limit. `others` are those of the process's other port."""

    def __init__(self, port: int, connections: Connections, others: Connections) -> None:
        self._port = port
        self._connections = connections
        self._others = others
        self._peers: dict[tuple[int, int], str] = {}  # by descriptor and inode; empty for another port's socket

    async def run(self) -> None:
        """Until cancelled."""
        slicer, limit = TimeSlicer(), self._connections.limit
        while True:
            files = 0
            with contextlib.suppress(OSError):  # no file is free for a moment
                files = _count_files() - len(self._others.open)
                if max(files, len(self._connections.open)) > limit:
                    await slicer.run(self._sweep())
            await asyncio.sleep(_EVERY_S if files > limit // 2 else _QUIET_S)

    def _sweep(self) -> Steps[None]:
        known, found = self._connections.open, dict[tuple[int, int], str]()
        earlier = set(known)
        for name in os.listdir(_FILES):  # noqa: PTH208 (a Path for each would triple the time)
            with contextlib.suppress(OSError):  # it has been closed meanwhile
                if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                    file = int(name), status.st_ino
                    found[file] = self._peers[file] if file in self._peers else self._peer(int(name))
            yield None
        self._peers = found
        by_peer = {found[file]: file for file in sorted(found, key=lambda file: file[1]) if found[file]}  # oldest first
        for peer in earlier - by_peer.keys():
            if not known[peer].requests:
                del known[peer]
        for peer in by_peer:
            known.setdefault(peer, Connection())
        for peer in self._connections.surplus():
            if peer in by_peer and not known[peer].requests:
                del known[peer]
                with contextlib.suppress(OSError), _copy((file := by_peer[peer])[0]) as copy:
                    if os.fstat(copy.fileno()).st_ino == file[1]:
                        copy.shutdown(socket.SHUT_RDWR)  # gRPC reads the end, and closes its own
            yield None

    def _peer(self, descriptor: int) -> str:
        """As gRPC's `context.peer()` has it."""
        with _copy(descriptor) as copy:
            if copy.family not in (socket.AF_INET, socket.AF_INET6) or copy.getsockname()[1] != self._port:
                return ""
            host, port, *_ = copy.getpeername()
        address = ipaddress.ip_address(host)
        if ipv4 := address if address.version == 4 else getattr(address, "ipv4_mapped", None):
            return f"ipv4:{ipv4}:{port}"
        return f"ipv6:{quote(f'[{host}]', safe=':')}:{port}"


def _count_files() -> int:
    """Linux 6.2 and later give the count as the folder's size."""
    size = os.stat(_FILES).st_size if sys.platform == "linux" else 0  # noqa: PTH116
    return size or len(os.listdir(_FILES))  # noqa: PTH208


@contextlib.contextmanager
def _copy(descriptor: int) -> Iterator[socket.socket]:
    """gRPC's threads may close theirs at any time, and its number may then stand for another file."""
    copy = os.dup(descriptor)
    try:
        view = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with view:
        yield view
