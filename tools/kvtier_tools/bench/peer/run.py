"""Blocks from one process's host pool to another's over loopback: as workers fetch them, and through a raw socket."""

import asyncio
import contextlib
import itertools
import secrets
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import uvloop

from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes
from kvtier.runtime.children import module_command, obey_parent
from kvtier.runtime.resources import usable_memory
from kvtier.transfer.handshake import Handshake
from kvtier_tools.bench.children import child
from kvtier_tools.bench.options import PeerOptions
from kvtier_tools.bench.peer.node import LOOPBACK, PeerNode
from kvtier_tools.bench.report import progress
from kvtier_tools.probes.driver import chain

PEER, RAW = "fetch from a peer", "raw socket"
_NAMESPACE = b"kvtier-benchmark"
_TOKEN_CHARS = _ADDRESS_CHARS = 32
_NEXT_CHAIN, _SEND_RAW = b"c", b"r"  # the first is answered with the address to fetch from


def run_peer_bench(options: PeerOptions) -> dict[str, Any]:
    blocks, block_bytes, rounds = options.blocks, options.block_kib * 1024, options.rounds
    total_bytes = blocks * block_bytes
    if 2 * total_bytes > usable_memory().free_bytes:
        raise SetupError(f"two pools of {format_bytes(total_bytes)} do not fit in memory; lower --blocks")
    progress(f"moving {format_bytes(total_bytes)} each way, {rounds} times after one to warm up")
    with _source_process(blocks, block_bytes) as raw:
        try:
            samples_s = uvloop.run(_measure(raw, blocks, block_bytes, rounds))
        except ConnectionError:
            raise SetupError("the sending process has ended") from None
    ratio = round(statistics.median(r / p for p, r in zip(samples_s[PEER], samples_s[RAW], strict=True)), 3)
    speeds = {
        name: {"bytes_per_s": round(total_bytes / statistics.median(times_s)), "samples_s": times_s}
        for name, times_s in samples_s.items()
    }
    return {"blocks": blocks, "block_bytes": block_bytes, "speeds": speeds, "ratio": ratio}


@contextlib.contextmanager
def _source_process(blocks: int, block_bytes: int) -> Iterator[socket.socket]:
    with socket.create_server((LOOPBACK, 0)) as listener:
        ours, theirs = socket.create_connection(listener.getsockname()), listener.accept()[0]
    theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    command = module_command(__name__, theirs.fileno(), blocks, block_bytes)
    with ours, theirs, child("the sending process", command, pass_fds=[theirs.fileno()]):
        theirs.close()  # or its death would not end our reads
        yield ours


async def _measure(raw: socket.socket, blocks: int, block_bytes: int, rounds: int) -> dict[str, list[float]]:
    """Each round fetches a new chain, so after the first every block evicts one. The first has its bytes checked."""
    token = secrets.token_hex(_TOKEN_CHARS // 2)
    raw.sendall(token.encode())
    samples_s: dict[str, list[float]] = {PEER: [], RAW: []}
    node = PeerNode(Handshake(token, _NAMESPACE, block_bytes), blocks)
    try:
        for name in range(1 + rounds):
            raw.sendall(_NEXT_CHAIN)
            _fill(raw, address := memoryview(bytearray(_ADDRESS_CHARS)))
            wanted, started_at = chain(name, blocks), time.perf_counter()
            if (count := await node.fetch(wanted, bytes(address).decode().strip(), check=not name)) < blocks:
                raise SetupError(f"only {count:,} of {blocks:,} blocks came from the peer intact")
            fetched_at = time.perf_counter()
            raw.sendall(_SEND_RAW)
            for slot in node.slots:
                _fill(raw, slot)
            samples_s[RAW].append(round(time.perf_counter() - fetched_at, 6))
            samples_s[PEER].append(round(fetched_at - started_at, 6))
    finally:
        await node.close()
    return {name: times_s[1:] for name, times_s in samples_s.items()}


def _fill(raw: socket.socket, data: memoryview) -> None:
    while data:
        if not (count := raw.recv_into(data, len(data), socket.MSG_WAITALL)):
            raise ConnectionError
        data = data[count:]


async def _serve(raw: socket.socket, blocks: int, block_bytes: int) -> None:
    """The sending process. It takes its commands over the raw socket, one byte each."""
    token = raw.recv(_TOKEN_CHARS, socket.MSG_WAITALL).decode()
    node, names = PeerNode(Handshake(token, _NAMESPACE, block_bytes), blocks), itertools.count()
    while command := await asyncio.to_thread(raw.recv, 1):
        if command == _NEXT_CHAIN:
            await node.offer(chain(name := next(names), blocks), fill=not name)
            raw.sendall(node.address.ljust(_ADDRESS_CHARS).encode())
        else:
            for slot in node.slots:
                raw.sendall(slot)
    await node.close()


if __name__ == "__main__":
    obey_parent()
    fd, *shape = map(int, sys.argv[1:])
    uvloop.run(_serve(socket.socket(fileno=fd), *shape))
