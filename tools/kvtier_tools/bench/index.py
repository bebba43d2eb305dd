"""`kvtier bench index`: the router's index at the size of a large fleet: memory, lookups, events and a snapshot."""

import asyncio
import contextlib
import json
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import numpy as np
import psutil
import uvloop
from tokenizers import Tokenizer, models

from kvtier.core.blocks import Block, Owner, Tier
from kvtier.core.errors import SetupError
from kvtier.core.incidents import Incidents
from kvtier.core.keys import KEY_BYTES, Key, split_keys
from kvtier.core.units import MIB
from kvtier.runtime.children import when_parent_dies
from kvtier.runtime.grpc_server import Context
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier.store.catalog import Catalog
from kvtier.v1 import worker_pb2 as pb
from kvtier.worker_auth.access import WorkerAccess
from kvtier.worker_auth.server import WorkerServer
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.view import WorkerView
from kvtier_router.fleet.watch_input import apply_events, apply_report
from kvtier_router.index.index import Index, WorkerIndex
from kvtier_router.index.removals import RemovalHistory
from kvtier_router.text.tokenizing import ModelTokenizer
from kvtier_tools.bench.blockless import BlocklessWorker
from kvtier_tools.bench.children import answering_child
from kvtier_tools.bench.options import IndexOptions
from kvtier_tools.bench.report import progress
from kvtier_workers.service.watch import Publisher

_BATCH_KEYS = 1024
_FEW_WORKERS = 8
_SHARED_BLOCKS = 64
_FLIGHTS_EACH = 2
_EVICTING_BYTES = 128 * MIB
FIRST_BLOCKS, WHOLE, MIXED, IN_FLIGHT = "first blocks", "whole prompt", "mixed", "mixed, in flight"
_EVENT_SHAPES = [(1, 32), (4, 8), (16, 2), (1024, 1)]  # keys in an event, events in an update
_LIFE = (1, 7, 0)  # a block's tiers: computed, written through, evicted
_LOAD = pb.Load(
    requests=[pb.RequestLoad(request_id=f"request-{number}", prefill_to=1000) for number in range(4)],
    speeds=pb.Speeds(prefill_token_s=1e-4),
)
_LOOKUP_EVERY_S = 0.002
_SNAPSHOT_S = 300.0
_TOKEN = "a mock worker has nothing to guard"
_TICK_S = 0.1


def run_index_bench(options: IndexOptions) -> dict[str, Any]:
    result: dict[str, Any] = {"entry_bytes": {}}
    process, index = psutil.Process(), Index()
    before_bytes = process.memory_info().rss
    mirrors = [index.mirror() for _ in range(options.workers)]
    for generation, stage in enumerate(["filled", "after churn"]):
        progress(f"{options.entries:,} entries: {stage}")
        _renew(mirrors, options.entries, generation)
        result["entry_bytes"][stage] = round((process.memory_info().rss - before_bytes) / sum(map(len, mirrors)), 1)
    result["entries"] = sum(map(len, mirrors))
    result["lookups"] = _measure_lookups(index, mirrors, options.prompt_blocks, options.lookups)
    progress("events")
    index.history = RemovalHistory(time.monotonic)
    result["events"] = uvloop.run(_measure_events(mirrors, options.events))
    progress("snapshot")
    result["snapshot"] = uvloop.run(_measure_snapshot(index, mirrors, options.prompt_blocks, options.snapshot_blocks))
    return result


def _renew(mirrors: list[WorkerIndex], entries: int, generation: int) -> None:
    """Add as many keys, all unique, and remove those of the generation before in step."""
    new, old = random.Random(f"entries {generation}"), random.Random(f"entries {generation - 1}")
    batch = min(_BATCH_KEYS, max(1, entries // len(mirrors)))
    for number, start in enumerate(range(0, entries, batch)):
        mirror, size_bytes = mirrors[number % len(mirrors)], min(batch, entries - start) * KEY_BYTES
        mirror.apply(new.randbytes(size_bytes), Tier.DISK)
        if generation:
            mirror.apply(old.randbytes(size_bytes), 0)


def _measure_lookups(
    index: Index, mirrors: list[WorkerIndex], prompt_blocks: int, lookups: int
) -> list[dict[str, Any]]:
    """How long `Index.match` takes, for the ways in which a fleet can hold a prompt."""
    rng, ballast, cases = random.Random("lookups"), np.zeros(_EVICTING_BYTES // 8), []
    for shape in (FIRST_BLOCKS, WHOLE, MIXED, IN_FLIGHT):
        progress(f"lookups: {shape}")
        for some in [mirrors[:_FEW_WORKERS]] * (len(mirrors) > _FEW_WORKERS) + [mirrors]:
            with _holding(shape, some, prompt_blocks, rng) as keys:
                for caches in ("warm", "cold"):
                    times_ms = []
                    for _ in range(lookups):
                        if caches == "cold":
                            ballast += 1
                        times_ms.append(_lookup_ms(index, some, keys))
                    cases.append({"shape": shape, "workers": len(some), "caches": caches} | _percentiles(times_ms))
    return cases


@contextlib.contextmanager
def _holding(shape: str, mirrors: list[WorkerIndex], blocks: int, rng: random.Random) -> Iterator[list[Key]]:
    """The keys of a new prompt, which the mirrors hold meanwhile."""
    joined, flights = rng.randbytes(blocks * KEY_BYTES), []
    for mirror in mirrors:
        if shape in (MIXED, IN_FLIGHT):
            ends = sorted((rng.randint(1, blocks) for _ in range(3)), reverse=True)
        else:
            ends = [blocks if shape == WHOLE or mirror is mirrors[-1] else min(blocks, _SHARED_BLOCKS)] * 3
        for end, tiers in zip(
            ends, (Tier.DISK, Tier.DISK | Tier.HOST, Tier.DISK | Tier.HOST | Tier.DEVICE), strict=True
        ):
            mirror.apply(joined[: end * KEY_BYTES], tiers)
        for _ in range(_FLIGHTS_EACH * (shape == IN_FLIGHT)):
            shared = rng.randint(ends[-1], blocks)
            chain = joined[: shared * KEY_BYTES] + rng.randbytes((blocks - shared) * KEY_BYTES)
            flights.append(mirror.expect(split_keys(chain), ends[-1]))
    yield split_keys(joined)
    for expected in flights:
        expected.release()
    for mirror in mirrors:
        mirror.apply(joined, 0)


def _percentiles(times_ms: list[float]) -> dict[str, float]:
    return {f"p{rank}_ms": round(float(np.percentile(times_ms, rank)), 3) for rank in (50, 99)}


def _lookup_ms(index: Index, mirrors: list[WorkerIndex], keys: list[Key]) -> float:
    keys = keys.copy()  # a router has just made or collected its keys, so they are never cold
    started_at = time.perf_counter()
    index.match(mirrors, keys)
    return (time.perf_counter() - started_at) * 1000


async def _measure_events(mirrors: list[WorkerIndex], blocks: int) -> list[dict[str, Any]]:
    """The rate of block events, from the bytes of each message on, as a connection handles it."""
    rng, slicer, cases = random.Random("events"), TimeSlicer(), []
    views = [WorkerView("", 1, 1, "own-", mirror) for mirror in mirrors]
    for keys_each, events_each in _EVENT_SHAPES:
        batches = [
            (rng.choice(views), [rng.randbytes(keys_each * KEY_BYTES) for _ in range(events_each)])
            for _ in range(max(1, blocks // (len(_LIFE) * keys_each * events_each)))
        ]
        messages = [(view, _message(events, tiers)) for tiers in _LIFE for view, events in batches]
        started_at = time.perf_counter()
        for view, message in messages:
            update = pb.WatchResponse.FromString(message).update
            await slicer.run(apply_events(view.mirror, update.events))
            apply_report(view, update)
        rate = round(len(messages) * events_each * keys_each / (time.perf_counter() - started_at))
        cases.append({"keys_each": keys_each, "events_each": events_each, "blocks_per_s": rate})
    return cases


async def _measure_snapshot(
    index: Index, mirrors: list[WorkerIndex], prompt_blocks: int, blocks: int
) -> dict[str, Any]:
    """Lookups fall due steadily while a worker joins, has its digest checked and is dropped."""
    tokenizer = ModelTokenizer(Tokenizer(models.BPE()).to_str(), "", {})
    stalls_ms, delays_ms = [], []
    with (
        _holding(FIRST_BLOCKS, mirrors, prompt_blocks, random.Random("snapshot")) as keys,
        answering_child("the mock worker", __name__, blocks) as address,
    ):
        connection = Connection(address, WorkerAccess(_TOKEN), "own-", lambda *_: asyncio.sleep(0, tokenizer), index)
        visit = asyncio.create_task(_visit(connection))
        while not visit.done():
            due_at = time.perf_counter() + _LOOKUP_EVERY_S
            await asyncio.sleep(_LOOKUP_EVERY_S)
            due_at = min(due_at, woken_at := time.perf_counter())  # the loop's timers round to a millisecond
            index.match(mirrors, keys)
            stalls_ms.append((woken_at - due_at) * 1000)
            delays_ms.append((time.perf_counter() - due_at) * 1000)
    return visit.result() | {"longest_stall_ms": round(max(stalls_ms), 2), "lookup_delay": _percentiles(delays_ms)}


async def _visit(connection: Connection) -> dict[str, Any]:
    started_at = time.perf_counter()
    try:
        async with asyncio.timeout(_SNAPSHOT_S):
            while not (session := connection.session):
                await asyncio.sleep(0.01)
            seconds = round(time.perf_counter() - started_at, 2)
            while not session.view.stalled_s:  # the mock's sign that its first digest has gone before
                await asyncio.sleep(0.01)
        return {"blocks": len(session.view.mirror), "seconds": seconds, "repairs": connection.repairs}
    except TimeoutError:
        raise SetupError(f"the snapshot did not arrive: {connection.problem}") from None
    finally:
        await connection.close()


def _event(keys: bytes, tiers: int) -> pb.BlockEvent:
    """Each block that comes or goes also changes a parent, for which its own key stands in."""
    parents = b"".join([key[:7] + bytes([tiers]) for key in split_keys(keys) if tiers != _LIFE[1]])
    return pb.BlockEvent(keys=keys, tiers=tiers, parents=parents, cause=None if tiers else pb.REMOVAL_CAUSE_EVICTED)


def _message(events: list[bytes], tiers: int) -> bytes:
    update = pb.Update(events=[_event(keys, tiers) for keys in events], load=_LOAD)
    return bytes(pb.WatchResponse(update=update).SerializeToString())


class _Worker(BlocklessWorker):
    def __init__(self, publisher: Publisher) -> None:
        super().__init__()
        self._publisher = publisher

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        async for response in self._publisher.subscribe():
            yield response


async def _serve(blocks: int) -> None:
    """The process of the worker that joins: a real catalog and publisher, and nothing else."""
    rng, owner, catalog, load = random.Random("worker"), Owner("", ""), Catalog(), pb.Load()
    catalog.add_all([Block(Key(rng.randbytes(KEY_BYTES)), None, 0, owner) for _ in range(blocks)], Tier.DISK)
    hello = pb.Hello(worker="mock", model=pb.ModelInfo(block_size=32), max_running=1)
    publisher = Publisher(catalog, hello, lambda: load, Incidents())
    server = WorkerServer(_Worker(publisher), _TOKEN)
    port = await server.listen("127.0.0.1", 0)
    print(json.dumps(f"127.0.0.1:{port}"), flush=True)
    while True:
        publisher.publish(even_if_unchanged=True)
        load.stalled_s = publisher.subscribers  # so from the update after the first digest
        await asyncio.sleep(_TICK_S)


if __name__ == "__main__":
    when_parent_dies(lambda: os._exit(0))
    uvloop.run(_serve(int(sys.argv[1])))
