"""Pins, which live on the workers."""

import asyncio

from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier_router.admin.prompts import Asked, Chain
from kvtier_router.admin.receipts import HOW_TO_NAME, counted, found_nothing, receipt
from kvtier_router.admin.warming import Warming
from kvtier_router.admin.workers import Round
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.tenancy.tenants import Tenant

_MAX_TTL_S = 30 * 86_400.0
_CALL_S = 60.0
_ANNOUNCED_S = 5.0
_POLL_S = 0.01


async def pin(fleet: Fleet, warming: Warming, asked: Asked, ttl_s: float) -> pb.Receipt:
    if not 0 < ttl_s <= _MAX_TTL_S:
        raise invalid(f"the pin would last {ttl_s:g} s; it must be above 0 and at most 30 days")
    chains = asked.with_blocks()
    if computed := not _holders(fleet, chains):
        worker = (await warming.warm(asked)).worker
        try:
            async with asyncio.timeout(_ANNOUNCED_S):
                while not _holders(fleet, chains):
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise Refusal(StatusCode.ABORTED, f"{worker} computed the prompt, but did not keep all of it") from None
    holders = _holders(fleet, chains)
    confirmations = await asyncio.gather(*(_pin(worker, chain, ttl_s) for worker, chain in holders))
    blocks, size = len(holders[0][1].keys), holders[0][1].job.model.block_size
    workers = sum(not item.problem for item in confirmations)
    return receipt(
        f"{'Computed and pinned' if computed else 'Pinned'} {counted(blocks, 'block')} ({blocks * size:,} tokens) of "
        f"{quoted(asked.tenant.id)} for {ttl_s:,.10g} s, on {counted(workers, 'worker')}.",
        sorted(confirmations, key=lambda item: item.name),
    )


def _holders(fleet: Fleet, chains: list[Chain]) -> list[tuple[Connection, Chain]]:
    """Of a whole chain. A block is announced only with its ancestors. A draining worker's pin would serve nobody."""
    return [
        (worker, chain)
        for worker in fleet.connections
        for chain in chains
        if (session := worker.session) and not session.view.draining and session.view.mirror.tiers_of(chain.keys[-1])
    ]


async def _pin(worker: Connection, chain: Chain, ttl_s: float) -> pb.Confirmation:
    calls = Round()
    request = worker_pb.WorkerPinRequest(owner=chain.job.tenant.owner, keys=b"".join(chain.keys), ttl_s=ttl_s)
    await calls.call([worker], "Pin", request, _CALL_S)
    (confirmation,) = calls.confirmations
    if not confirmation.problem and (pinned := sum(confirmation.blocks.values())) < len(chain.keys):
        confirmation.problem = f"it pinned only {pinned} of the {len(chain.keys)} blocks, for lack of room or quota"
    return confirmation


async def unpin_prompt(fleet: Fleet, asked: Asked) -> pb.Receipt:
    chains = [b"".join(chain.keys) for chain in asked.with_blocks()]
    workers, whose = await _unpin(fleet, asked.tenant, chains), quoted(asked.tenant.id)
    if found_nothing(workers):
        summary = f"No pin ended: that prompt of {whose} is not pinned, or a longer one needs its blocks. {HOW_TO_NAME}"
        return receipt(summary, workers)
    return receipt(f"Unpinned the prompt of {whose}.", workers)


async def unpin_tenant(fleet: Fleet, tenant: Tenant) -> pb.Receipt:
    shared = "" if tenant.owner == tenant.id else f", which shares the pins of {quoted(tenant.owner)}"
    return receipt(f"Unpinned everything of {quoted(tenant.id)}{shared}.", await _unpin(fleet, tenant, [b""]))


async def _unpin(fleet: Fleet, tenant: Tenant, chains: list[bytes]) -> list[pb.Confirmation]:
    calls = Round()
    for keys in chains:
        await calls.call(fleet.connections, "Pin", worker_pb.WorkerPinRequest(owner=tenant.owner, keys=keys), _CALL_S)
    return calls.confirmations
