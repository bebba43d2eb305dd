"""The index on the receiving end of Watch: the rate of events, and routing while a snapshot arrives."""

import asyncio
import random
import subprocess
import time
from typing import Any

from tokenizers import Tokenizer, models

from kvtier.core.errors import SetupError
from kvtier.core.keys import KEY_BYTES, split_keys
from kvtier.runtime.children import module_command
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.fleet.connection import Connection, WorkerAccess
from kvtier_router.fleet.view import WorkerView
from kvtier_router.fleet.watch_input import apply_events, apply_report
from kvtier_router.index.index import Index, Mirror
from kvtier_router.text.tokenizing import ModelTokenizer
from kvtier_tools.bench.index.lookups import FIRST_BLOCKS, holding, percentiles

_EVENT_SHAPES = [(1, 32), (4, 8), (16, 2), (1024, 1)]  # keys in an event, events in an update
_LIFE = (1, 7, 0)  # a block's tiers: computed, written through, evicted
_LOAD = pb.Load(
    requests=[pb.RequestLoad(request_id=f"request-{number}", prefill_to=1000) for number in range(4)],
    speeds=pb.Speeds(prefill_token_s=1e-4),
)
_LOOKUP_EVERY_S = 0.002
_SNAPSHOT_S = 300.0


async def measure_events(mirrors: list[Mirror], blocks: int) -> list[dict[str, Any]]:
    """From the bytes of each message on, as a connection handles it."""
    rng, turns, cases = random.Random("events"), TimeSlicer(), []
    views = [WorkerView("", 1, 1, "own-", mirror) for mirror in mirrors]
    for keys_each, events_each in _EVENT_SHAPES:
        batches = [
            (rng.choice(views), [rng.randbytes(keys_each * KEY_BYTES) for _ in range(events_each)])
            for _ in range(max(1, blocks // (len(_LIFE) * keys_each * events_each)))
        ]
        messages = [(view, _message(events, tiers)) for tiers in _LIFE for view, events in batches]
        started_s = time.perf_counter()
        for view, message in messages:
            update = pb.WatchResponse.FromString(message).update
            await turns.run(apply_events(view.mirror, update.events))
            apply_report(view, update)
        rate = round(len(messages) * events_each * keys_each / (time.perf_counter() - started_s))
        cases.append({"keys_each": keys_each, "events_each": events_each, "blocks_per_s": rate})
    return cases


async def measure_snapshot(index: Index, mirrors: list[Mirror], prompt_blocks: int, blocks: int) -> dict[str, Any]:
    """Lookups fall due steadily while a worker joins, has its digest checked and is dropped."""
    tokenizer = ModelTokenizer(Tokenizer(models.BPE()).to_str(), "", {})
    command = module_command("kvtier_tools.bench.index.worker", blocks)
    stalls_ms, delays_ms = [], []
    with (
        holding(FIRST_BLOCKS, mirrors, prompt_blocks, random.Random("snapshot")) as keys,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as worker,
    ):
        assert worker.stdout
        if not (address := worker.stdout.readline().decode().strip()):
            raise SetupError("the mock worker did not start")
        connection = Connection(address, WorkerAccess(""), "own-", lambda *_: asyncio.sleep(0, tokenizer), index)
        visit = asyncio.create_task(_visit(connection))
        while not visit.done():
            due_at = time.perf_counter() + _LOOKUP_EVERY_S
            await asyncio.sleep(_LOOKUP_EVERY_S)
            due_at = min(due_at, woken_s := time.perf_counter())  # the loop's timers round to a millisecond
            index.match(mirrors, keys)
            stalls_ms.append((woken_s - due_at) * 1000)
            delays_ms.append((time.perf_counter() - due_at) * 1000)
    return visit.result() | {"longest_stall_ms": round(max(stalls_ms), 2), "lookup_delay": percentiles(delays_ms)}


async def _visit(connection: Connection) -> dict[str, Any]:
    started_s = time.perf_counter()
    try:
        async with asyncio.timeout(_SNAPSHOT_S):
            while not (session := connection.session):
                await asyncio.sleep(0.01)
            seconds = round(time.perf_counter() - started_s, 2)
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
