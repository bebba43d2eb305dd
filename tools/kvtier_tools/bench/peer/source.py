"""The sending process of `kvtier bench peer`. It takes its orders over the raw socket, one byte each."""

import asyncio
import itertools
import socket
import sys

import uvloop

from kvtier.runtime.children import obey_parent
from kvtier.transfer.handshake import Handshake
from kvtier_tools.bench.peer.node import PeerNode
from kvtier_tools.bench.tiers.driver import chain

NAMESPACE = b"kvtier-benchmark"
TOKEN_CHARS = ADDRESS_CHARS = 32
NEXT_CHAIN, SEND_RAW = b"c", b"r"  # the first is answered with the address to fetch from


async def _serve(raw: socket.socket, blocks: int, block_bytes: int) -> None:
    token = raw.recv(TOKEN_CHARS, socket.MSG_WAITALL).decode()
    node, names = PeerNode(Handshake(token, NAMESPACE, block_bytes), blocks), itertools.count()
    while order := await asyncio.to_thread(raw.recv, 1):
        if order == NEXT_CHAIN:
            await node.offer(chain(name := next(names), blocks), fill=not name)
            raw.sendall(node.address.ljust(ADDRESS_CHARS).encode())
        else:
            for slot in node.slots:
                raw.sendall(slot)
    await node.close()


if __name__ == "__main__":
    obey_parent()
    fd, *shape = map(int, sys.argv[1:])
    uvloop.run(_serve(socket.socket(fileno=fd), *shape))
