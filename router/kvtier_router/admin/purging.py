"""Purges every worker's blocks and every router's caches.

A purge is first a record in the fleet's purge log, so it also reaches those who do not confirm now.
"""

import secrets
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from kvtier.core.errors import quoted
from kvtier.core.keys import Key
from kvtier.core.purge_log import ID_BYTES, PurgeNews, PurgeRecord
from kvtier.core.purge_target import EVERYTHING, NO_PARENT, PurgeTarget
from kvtier.runtime.refusal import invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier.v1.relay_pb2 import Forget, RouterQuestion
from kvtier_router.admin.prompts import PreparedPrompt, PromptBlocks
from kvtier_router.admin.purge_file import PurgeFile
from kvtier_router.admin.routers import RouterRelay
from kvtier_router.admin.workers import PROMPT_MATCH_HINT, ConfirmedCalls, found_nothing, join_names, receipt
from kvtier_router.fleet.fleet import Fleet

PURGE_S = 60.0
FORGET_S = 5.0
_SAVE_S = 5.0

Retired = frozenset[tuple[str, str]]  # (owner, generation)
# Puts a new tenants file in force. It returns the routers' confirmations, and what the file retires.
_Retire = Callable[[], Awaitable[tuple[list[pb.Confirmation], Retired]]]


class _Start(NamedTuple):
    """The first block that a purge takes."""

    token: int
    key: Key
    parent: Key


class FleetPurger:
    """Purges all blocks, a prefix or an owner, and returns a receipt of who confirmed."""

    def __init__(self, fleet: Fleet, routers: RouterRelay, file: PurgeFile) -> None:
        self._fleet = fleet
        self._file = file
        self._routers = routers

    async def everything(self) -> pb.Receipt:
        workers, routers = await self._purge([(EVERYTHING, worker_pb.WorkerPurgeRequest(all=True))], Forget())
        return await self._receipt("Purged all blocks.", workers, routers)

    async def prefix(self, prompt: PreparedPrompt, from_token: int) -> pb.Receipt:
        starts = [_start_of(blocks, from_token) for blocks in prompt.by_group]
        owner, first = prompt.tenant.owner, min(start.token for start in starts)
        purges = [
            (
                PurgeTarget(keys=frozenset([key]), key_tenants=frozenset([owner]), parents=frozenset([parent])),
                worker_pb.WorkerPurgeRequest(key=key, key_owner=owner, parent=parent),
            )
            for _, key, parent in starts
        ]
        workers, routers = await self._purge(purges, Forget(owner=owner, prefix=True))
        summary = (
            f"Purged the prefix from token {first:,} on, and all that follows it in any prompt of {quoted(owner)}."
        )
        if found_nothing(workers):
            summary = f"Nothing was purged: no worker held that prompt of {quoted(owner)} from token {first:,} on."
            summary += f" {PROMPT_MATCH_HINT}"
        return await self._receipt(summary, workers, routers)

    async def owner(
        self,
        summary: str,
        owner: str,
        generation: str = "",
        change: pb.TenantsChange | None = None,
        retire: _Retire | None = None,
    ) -> pb.Receipt:
        purge = PurgeTarget(tenants=frozenset([owner])), worker_pb.WorkerPurgeRequest(owner={"owner": owner})
        workers, routers = await self._purge([purge], Forget(owner=owner, generation=generation), retire)
        return await self._receipt(summary, workers, routers, change)

    async def _receipt(
        self,
        summary: str,
        workers: list[pb.Confirmation],
        routers: list[pb.Confirmation],
        change: pb.TenantsChange | None = None,
    ) -> pb.Receipt:
        is_saved = await self._file.saved(_SAVE_S)
        result = receipt(summary, workers, routers, change)
        if any(item.problem for item in workers):
            is_only_router = self._fleet.purges.ignores_rosters
            if (is_saved and is_only_router) or not all(item.problem for item in workers):
                result.summary += " The purge is on record, and each worker applies it before it uses its cache again."
            else:
                result.summary += " No worker has it on record, so repeat it if this router stops before one returns."
        return result

    async def _purge(
        self,
        purges: list[tuple[PurgeTarget, worker_pb.WorkerPurgeRequest]],
        forget: Forget,
        retire: _Retire | None = None,
    ) -> tuple[list[pb.Confirmation], list[pb.Confirmation]]:
        """The confirmations of the workers, and of the routers."""
        calls = ConfirmedCalls("Purge", PURGE_S)
        records = []
        for target, request in purges:  # one at a time, so that each has its own counts
            records.append(record := record_purge(self._fleet, target))
            request.id = record.id
            await calls.call(self._fleet.connections, request)
        forget.records = msgspec.msgpack.encode(PurgeNews(tuple(records)))
        reloads: list[pb.Confirmation] = []
        if retire:  # not sooner: workers drop retired blocks by themselves, and the counts would miss those
            reloads, retired = await retire()
            await calls.call(self._fleet.connections, retired_request(retired))
        workers = calls.confirmations + self._unreached({item.name for item in calls.confirmations})
        routers = {item.name: item for item in await self._forget(forget, {item.name for item in workers})}
        routers |= {item.name: item for item in reloads if item.problem}
        return workers, list(routers.values())

    def _unreached(self, called: set[str]) -> list[pb.Confirmation]:
        if not (departed := self._fleet.departed()) and not called:
            return [pb.Confirmation(name="(all)", problem="this router has found no worker")]
        return [
            pb.Confirmation(name=name, problem=f"it left DNS {gone_s:.0f} s ago, with the blocks in its files")
            for name, gone_s in sorted(departed.items())
            if name not in called
        ]

    async def _forget(self, forget: Forget, known_workers: set[str]) -> list[pb.Confirmation]:
        confirmations = []
        for router_id, reply in (await self._routers.ask(RouterQuestion(forget=forget), FORGET_S)).items():
            problem = reply.problem
            if unknown := set(reply.workers) - known_workers:
                problem = f"it has workers that this purge did not reach ({join_names(unknown)}); purge through it too"
            confirmations.append(pb.Confirmation(name=router_id, problem=problem))
        return confirmations


def _start_of(blocks: PromptBlocks, from_token: int) -> _Start:
    """Always a full block. Only an ancestor's key leads to the blocks that answers have made of a partial one."""
    prepared, keys, size = blocks.prepared, blocks.keys, blocks.prepared.model.block_size
    if from_token >= prepared.prompt_tokens:
        raise invalid(f"from_token is {from_token}, but the prompt has {prepared.prompt_tokens} tokens")
    if not keys:
        raise invalid(
            f"the prompt has {prepared.prompt_tokens} tokens, and a purge needs a full block of {size} to find all "
            "that follows it; give a longer prompt, or purge the tenant"
        )
    depth = max(from_token - prepared.model.lookahead_tokens, 0) // size  # a draft's KV is made from later tokens too
    depth = min(depth, len(keys) - 1)
    return _Start(depth * size, keys[depth], keys[depth - 1] if depth else NO_PARENT)


def record_purge(fleet: Fleet, target: PurgeTarget) -> PurgeRecord:
    """From here it spreads to every worker, and through them to every router."""
    record = PurgeRecord(fleet.purges.log.new_id(time.time_ns(), secrets.token_bytes(ID_BYTES)), target)
    fleet.purges.learn(PurgeNews((record,)))
    return record


def retired_request(retired: Retired) -> worker_pb.WorkerPurgeRequest:
    generations = [
        worker_pb.OwnerGeneration(owner=owner, generation=generation) for owner, generation in sorted(retired)
    ]
    return worker_pb.WorkerPurgeRequest(retired=worker_pb.Retired(generations=generations))
