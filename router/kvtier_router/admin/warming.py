"""Lookup, warming and pins: where a prompt is cached, bringing it there, and keeping it there."""

import asyncio
import contextlib

import grpc
from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier_router.admin.prompts import PreparedPrompt, PromptBlocks
from kvtier_router.admin.workers import (
    PROMPT_MATCH_HINT,
    ConfirmedCalls,
    find_worker,
    found_nothing,
    plural,
    receipt,
    wait_until,
    why_failed,
    why_out,
    workers_named,
)
from kvtier_router.dispatch.dispatcher import Dispatcher
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.routing.policy import Choice
from kvtier_router.routing.preparing import prepare
from kvtier_router.routing.request_state import RequestState
from kvtier_router.tenancy.tenants import Tenant

_WARM_S = 600.0
_PREFETCH_S = 120.0
_PREFETCH_TIERS = ("device", "host")
_PIN_S = 60.0
_ANNOUNCED_S = 5.0
_MAX_TTL_S = 30 * 86_400.0


class Warmer:
    """Looks prompts up, and computes or prefetches them. None of it counts as traffic or against a tenant's limits."""

    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher

    def lookup(self, prompt: PreparedPrompt) -> pb.LookupResponse:
        candidates = []
        for blocks in prompt.by_group:
            for candidate in self._dispatcher.lookup(blocks.prepared, blocks.group):
                candidate.chosen &= blocks is prompt.by_group[0]
                candidates.append(candidate)
        return pb.LookupResponse(
            prompt_tokens=prompt.first.prompt_tokens,
            reusable_tokens=prompt.first.reusable_blocks * prompt.first.model.block_size,
            candidates=sorted(candidates, key=lambda item: -(item.match.device + item.match.host + item.match.disk)),
        )

    async def warm(self, prompt: PreparedPrompt, prefetch_tier: str = "", worker_name: str = "") -> pb.WarmResponse:
        if prefetch_tier not in ("", *_PREFETCH_TIERS):
            raise invalid(f"cannot prefetch into {quoted(prefetch_tier)}; give device or host")
        _check_mode(prompt, CacheMode.READ_ONLY if prefetch_tier else CacheMode.ON)
        if prefetch_tier:
            return await self._prefetch(prompt, prefetch_tier, worker_name)
        return await self._compute(prompt, self._on_worker(prompt, worker_name)[0].address if worker_name else "")

    def _on_worker(self, prompt: PreparedPrompt, worker_name: str) -> tuple[Connection, PromptBlocks]:
        worker = find_worker(self._fleet, worker_name)
        if not worker.session:
            raise Refusal(StatusCode.UNAVAILABLE, f"cannot warm {worker.label}: {why_out(worker)}")
        if worker.session.view.draining:
            raise Refusal(StatusCode.FAILED_PRECONDITION, f"cannot warm {worker.label}: it is draining")
        for blocks in prompt.by_group:
            if blocks.prepared.model in worker.session.models.values():
                return worker, blocks
        model = quoted(prompt.first.model.name)
        raise Refusal(StatusCode.FAILED_PRECONDITION, f"the worker {worker.label} does not serve the model {model}")

    def _request_state(self, prompt: PreparedPrompt, address: str) -> RequestState:
        epoch = self._dispatcher.epochs.of(prompt.tenant.owner)
        return RequestState(
            self._dispatcher.new_request_id(),
            prompt.request,
            prompt.first.model.name,
            lambda group: prepare(prompt.tenant, prompt.request, group, CacheMode.ON, epoch),
            only_worker=address,
            purge_position=self._fleet.purges.log.position,
        )

    async def _compute(self, prompt: PreparedPrompt, address: str) -> pb.WarmResponse:
        state = self._request_state(prompt, address)
        try:
            async with asyncio.timeout(_WARM_S), contextlib.aclosing(self._dispatcher.stream(state)) as responses:
                report = (await anext(responses)).cache
        except TimeoutError:
            raise Refusal(StatusCode.DEADLINE_EXCEEDED, f"the prompt was not computed within {_WARM_S:g} s") from None
        if (link := state.choice.worker.purges).is_withholding:
            message = f"the worker {report.worker}: {self._fleet.purges.why_withholding(link)}"
            raise Refusal(StatusCode.FAILED_PRECONDITION, message)
        return pb.WarmResponse(
            worker=report.worker,
            prompt_tokens=state.prepared.prompt_tokens,
            found=report.by_tier,
            added_tokens=report.written_tokens,
        )

    async def _prefetch(self, prompt: PreparedPrompt, tier: str, worker_name: str) -> pb.WarmResponse:
        if not (name := worker_name or next((c.worker for c in self.lookup(prompt).candidates if c.chosen), "")):
            raise Refusal(StatusCode.UNAVAILABLE, f"no worker of the model is serving ({self._fleet.problems()})")
        worker, blocks = self._on_worker(prompt, name)
        assert worker.session
        state = self._request_state(prompt, worker.address)
        state.prepared = blocks.prepared
        request = state.worker_request(
            state.request_id, blocks.prepared.packed_tokens, Choice(worker.session.view, 0, 0, 0.0)
        )
        try:
            moved = await worker.call("Prefetch", worker_pb.PrefetchRequest(request=request, tier=tier), _PREFETCH_S)
        except grpc.aio.AioRpcError as error:
            # UNAUTHENTICATED is about the worker token here, and the caller would take it for its own.
            code = StatusCode.UNAVAILABLE if error.code() == StatusCode.UNAUTHENTICATED else error.code()
            raise Refusal(code, f"the worker {worker.label}: {why_failed(error, _PREFETCH_S)}") from None
        return pb.WarmResponse(
            worker=worker.label,
            prompt_tokens=blocks.prepared.prompt_tokens,
            found=moved.found,
            added_tokens=moved.moved_tokens,
        )


def _check_mode(prompt: PreparedPrompt, strictest: CacheMode) -> None:
    """During a rollout even a prompt outside the cached share is warmed: prompts inside it may start with it."""
    switch, tenant = prompt.tenant.switch, quoted(prompt.tenant.id)
    if (mode := switch.mode if switch.percent else CacheMode.OFF) > strictest:
        message = f"the cache is {mode} for the tenant {tenant}, so nothing can be added to it; switch it on first"
        raise Refusal(StatusCode.FAILED_PRECONDITION, message)
    if prompt.request.cache_mode > strictest:
        raise invalid(f"the body sets the cache to {prompt.request.cache_mode}, so nothing can be added to it")


async def pin(fleet: Fleet, warmer: Warmer, prompt: PreparedPrompt, ttl_s: float) -> pb.Receipt:
    if not 0 < ttl_s <= _MAX_TTL_S:
        raise invalid(f"the pin would last {ttl_s:g} s; it must be above 0 and at most 30 days")
    by_group = prompt.cacheable()
    if computed := not _holders(fleet, by_group):
        name = (await warmer.warm(prompt)).worker
        namesakes = [worker for worker in workers_named(fleet, name) if worker.session]
        await asyncio.gather(*(wait_until(w, lambda: _holders(fleet, by_group), _ANNOUNCED_S) for w in namesakes))
        if not _holders(fleet, by_group):
            raise Refusal(StatusCode.ABORTED, f"{name} computed the prompt, but did not keep all of it")
    holders = _holders(fleet, by_group)
    confirmations = await asyncio.gather(*(_pin(worker, blocks, ttl_s) for worker, blocks in holders))
    count, size = len(holders[0][1].keys), holders[0][1].prepared.model.block_size
    workers = sum(not item.problem for item in confirmations)
    return receipt(
        f"{'Computed and pinned' if computed else 'Pinned'} {plural(count, 'block')} ({count * size:,} tokens) of "
        f"{quoted(prompt.tenant.id)} for {ttl_s:,.10g} s, on {plural(workers, 'worker')}.",
        sorted(confirmations, key=lambda item: item.name),
    )


def _holders(fleet: Fleet, by_group: list[PromptBlocks]) -> list[tuple[Connection, PromptBlocks]]:
    """Serving workers that can resume after the whole prompt."""
    return [
        (worker, blocks)
        for worker in fleet.connections
        for blocks in by_group
        if (session := worker.session) and not session.view.draining and session.view.mirror.holds(blocks.keys)
    ]


async def _pin(worker: Connection, blocks: PromptBlocks, ttl_s: float) -> pb.Confirmation:
    calls = ConfirmedCalls("Pin", _PIN_S)
    request = worker_pb.WorkerPinRequest(owner=blocks.prepared.tenant.owner, keys=b"".join(blocks.keys), ttl_s=ttl_s)
    await calls.call([worker], request)
    (confirmation,) = calls.confirmations
    if not confirmation.problem and (pinned := sum(confirmation.blocks.values())) < len(blocks.keys):
        confirmation.problem = f"it pinned only {pinned} of the {len(blocks.keys)} blocks, for lack of room or quota"
    return confirmation


async def unpin_prompt(fleet: Fleet, prompt: PreparedPrompt) -> pb.Receipt:
    packed_keys = [b"".join(blocks.keys) for blocks in prompt.cacheable()]
    workers, whose = await _unpin(fleet, prompt.tenant, packed_keys), quoted(prompt.tenant.id)
    if found_nothing(workers):
        summary = (
            f"No pin ended: that prompt of {whose} is not pinned, or a longer one needs its blocks. {PROMPT_MATCH_HINT}"
        )
        return receipt(summary, workers)
    return receipt(f"Unpinned the prompt of {whose}.", workers)


async def unpin_tenant(fleet: Fleet, tenant: Tenant) -> pb.Receipt:
    shared = "" if tenant.owner == tenant.id else f", which shares the pins of {quoted(tenant.owner)}"
    return receipt(f"Unpinned everything of {quoted(tenant.id)}{shared}.", await _unpin(fleet, tenant, [b""]))


async def _unpin(fleet: Fleet, tenant: Tenant, packed_keys: list[bytes]) -> list[pb.Confirmation]:
    """A pin without a TTL ends the pin of those keys, or with no keys all pins of the owner."""
    calls = ConfirmedCalls("Pin", _PIN_S)
    for keys in packed_keys:
        await calls.call(fleet.connections, worker_pb.WorkerPinRequest(owner=tenant.owner, keys=keys))
    return calls.confirmations
