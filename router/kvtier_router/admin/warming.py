"""Where a prompt is cached, and bringing it there. None of this counts against a tenant's limits or as traffic."""

import asyncio
import contextlib

import grpc
from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.core.keys import reusable_blocks
from kvtier.core.modes import CacheMode
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier_router.admin.prompts import Asked, Chain
from kvtier_router.admin.workers import (
    HOW_TO_NAME,
    Round,
    counted,
    found_nothing,
    receipt,
    the_worker,
    why_failed,
    why_out,
)
from kvtier_router.dispatch.dispatcher import Dispatcher
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.routing.policy import Choice
from kvtier_router.routing.preparing import prepare
from kvtier_router.routing.request_state import RequestState
from kvtier_router.tenancy.tenants import Tenant

WARM_S = 600.0
_PREFETCH_S = 120.0
_PREFETCH_TIERS = ("device", "host")


class Warming:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher

    def lookup(self, asked: Asked) -> pb.LookupResponse:
        candidates = []
        for chain in asked.chains:
            for candidate in self._dispatcher.lookup(chain.job, chain.group):
                candidate.chosen &= chain is asked.chains[0]
                candidates.append(candidate)
        job, size = asked.chains[0].job, asked.chains[0].job.model.block_size
        return pb.LookupResponse(
            prompt_tokens=job.prompt_tokens,
            reusable_tokens=reusable_blocks(job.prompt_tokens, size) * size,
            candidates=sorted(candidates, key=lambda item: -(item.match.device + item.match.host + item.match.disk)),
        )

    async def warm(self, asked: Asked, prefetch_tier: str = "", worker_name: str = "") -> pb.WarmResponse:
        if prefetch_tier not in ("", *_PREFETCH_TIERS):
            raise invalid(f"cannot prefetch into {quoted(prefetch_tier)}; give device or host")
        _check_mode(asked, CacheMode.READ_ONLY if prefetch_tier else CacheMode.ON)
        if prefetch_tier:
            return await self._prefetch(asked, prefetch_tier, worker_name)
        return await self._compute(asked, self._place(asked, worker_name)[0].address if worker_name else "")

    def _place(self, asked: Asked, worker_name: str) -> tuple[Connection, Chain]:
        worker = the_worker(self._fleet, worker_name)
        if not worker.session:
            raise Refusal(StatusCode.UNAVAILABLE, f"cannot warm {worker.label}: {why_out(worker)}")
        if worker.session.view.draining:
            raise Refusal(StatusCode.FAILED_PRECONDITION, f"cannot warm {worker.label}: it is draining")
        for chain in asked.chains:
            if chain.job.model in worker.session.models.values():
                return worker, chain
        model = quoted(asked.chains[0].job.model.name)
        raise Refusal(StatusCode.FAILED_PRECONDITION, f"the worker {worker.label} does not serve the model {model}")

    def _course(self, asked: Asked, address: str) -> RequestState:
        return RequestState(
            self._dispatcher.new_request_id(),
            asked.request,
            asked.chains[0].job.model.name,
            lambda group: prepare(asked.tenant, asked.request, group, CacheMode.ON),
            only_worker=address,
        )

    async def _compute(self, asked: Asked, address: str) -> pb.WarmResponse:
        course = self._course(asked, address)
        try:
            async with asyncio.timeout(WARM_S), contextlib.aclosing(self._dispatcher.stream(course)) as responses:
                report = (await anext(responses)).cache
        except TimeoutError:
            raise Refusal(StatusCode.DEADLINE_EXCEEDED, f"the prompt was not computed within {WARM_S:g} s") from None
        return pb.WarmResponse(
            worker=report.worker,
            prompt_tokens=course.job.prompt_tokens,
            found=report.by_tier,
            added_tokens=report.written_tokens,
        )

    async def _prefetch(self, asked: Asked, tier: str, worker_name: str) -> pb.WarmResponse:
        if not (name := worker_name or next((c.worker for c in self.lookup(asked).candidates if c.chosen), "")):
            raise Refusal(StatusCode.UNAVAILABLE, f"no worker of the model is serving ({self._fleet.problems()})")
        worker, chain = self._place(asked, name)
        assert worker.session
        course = self._course(asked, worker.address)
        course.job = chain.job
        prompt = course.worker_request(
            course.request_id, chain.job.packed_tokens, Choice(worker.session.view, 0, 0, 0.0)
        )
        try:
            moved = await worker.call("Prefetch", worker_pb.PrefetchRequest(request=prompt, tier=tier), _PREFETCH_S)
        except grpc.aio.AioRpcError as error:
            # Its refusal of the worker token is no fault of the caller's.
            code = StatusCode.UNAVAILABLE if error.code() == StatusCode.UNAUTHENTICATED else error.code()
            raise Refusal(code, f"the worker {worker.label}: {why_failed(error, _PREFETCH_S)}") from None
        return pb.WarmResponse(
            worker=worker.label,
            prompt_tokens=chain.job.prompt_tokens,
            found=moved.found,
            added_tokens=moved.moved_tokens,
        )


def _check_mode(asked: Asked, strictest: CacheMode) -> None:
    """In a rollout a prompt is warmed whichever group it falls in, because other prompts may start with it."""
    switch, tenant = asked.tenant.switch, quoted(asked.tenant.id)
    if (mode := switch.mode if switch.percent else CacheMode.OFF) > strictest:
        message = f"the cache is {mode} for the tenant {tenant}, so nothing can be added to it; switch it on first"
        raise Refusal(StatusCode.FAILED_PRECONDITION, message)
    if asked.request.cache_mode > strictest:
        raise invalid(f"the body sets the cache to {asked.request.cache_mode}, so nothing can be added to it")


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
