"""The calls that decide where blocks are: SetRules, Pin and Prefetch."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator

from grpc import StatusCode
from msgspec.structs import replace

from kvtier.cache.retention import MAX_PIN_S, PINNABLE
from kvtier.core.blocks import Tier
from kvtier.core.keys import KEY_BYTES, TOKEN_BYTES, block_keys, split_keys
from kvtier.core.media import image_extras
from kvtier.core.modes import CacheMode
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.store.messages import Touch
from kvtier.store.prefetch import prefetch_to_host
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers import messages as m
from kvtier_workers.service.intake import Intake, policy_of, policy_problem
from kvtier_workers.service.requests import Requests
from kvtier_workers.service.tiers.stats import block_counts, tier_tokens
from kvtier_workers.service.tiers.tiers import Tiers

_MAX_CALLS = 64
_CALL_S = 50.0


class Placement:
    def __init__(self, tiers: Tiers, requests: Requests, intake: Intake, lookahead_tokens: int) -> None:
        self._tiers = tiers
        self._requests = requests
        self._intake = intake
        self._block_size = tiers.budgets.block_size
        self._lookahead_tokens = lookahead_tokens
        self._calls = 0

    async def set_rules(self, request: pb.SetRulesRequest) -> pb.SetRulesResponse:
        if problem := next(filter(None, map(policy_problem, request.policies.values())), None):
            raise invalid(problem)
        self._tiers.apply_rules(
            {owner: policy_of(rules, self._block_size) for owner, rules in request.policies.items()}
        )
        return pb.SetRulesResponse()

    async def pin(self, request: pb.WorkerPinRequest) -> pb.BlockCounts:
        pinner, most_keys = self._tiers.pinner, self._tiers.budgets.context_tokens // self._block_size
        if not 0 <= request.ttl_s <= MAX_PIN_S:
            raise invalid(f"ttl_s is {request.ttl_s}; it must be from 0 to {MAX_PIN_S:.0f}, which is 30 days")
        if len(request.keys) % KEY_BYTES or len(request.keys) > most_keys * KEY_BYTES:
            raise invalid(f"keys has {len(request.keys)} bytes; give at most {most_keys} keys of {KEY_BYTES} bytes")
        keys = split_keys(request.keys)
        if not request.ttl_s:
            steps = pinner.unpin(request.owner, keys)
        elif pinner.can_hold(request.owner):
            steps = pinner.pin(request.owner, keys, self._tiers.clock.now() + request.ttl_s, time.monotonic())
        else:
            text = "a pin needs the host tier, or a working disk tier that the tenant may use; see --host-cache"
            raise Refusal(StatusCode.FAILED_PRECONDITION, text)
        async with self._bounded():
            pinned = await self._tiers.run(steps)
        if pinned.problem:
            raise Refusal(StatusCode.UNAVAILABLE, f"the change may not outlast a restart: {pinned.problem}")
        if pinned.full and not pinned.blocks:
            text = f"pins already take {PINNABLE:.0%} of the {pinned.full.name.lower()} tier, the limit; unpin some"
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, text)
        return block_counts(pinned.blocks)

    async def prefetch(self, request: pb.PrefetchRequest) -> pb.PrefetchResponse:
        if request.tier not in ("device", "host"):
            raise invalid('tier must be "device" or "host"')
        if request.tier == "host" and not self._tiers.budgets.host_blocks:
            raise Refusal(StatusCode.FAILED_PRECONDITION, "the host tier is off; see --host-cache")
        submit = self._intake.to_load(request.request, f"prefetch-{secrets.token_hex(8)}")
        if submit.cache.mode == CacheMode.OFF:
            return pb.PrefetchResponse()
        async with self._bounded():
            return await (self._to_host(submit) if request.tier == "host" else self._to_device(submit))

    async def _to_host(self, submit: m.Submit) -> pb.PrefetchResponse:
        cache, size = submit.cache, self._block_size
        extras = image_extras(cache.root, submit.images, size, self._lookahead_tokens)
        keys = block_keys(cache.root, submit.packed_tokens, size, extras, self._lookahead_tokens)
        use = Touch(keys, cache.arrived_at, cache.owner.tenant, cache.policy)
        done = await self._tiers.run(prefetch_to_host(self._tiers.store, use, cache.owner, cache.peer))
        found = tier_tokens({tier: blocks * size for tier, blocks in done.found.items()})
        return pb.PrefetchResponse(found=found, moved_tokens=done.moved_blocks * size)

    async def _to_device(self, submit: m.Submit) -> pb.PrefetchResponse:
        submit = replace(submit, cache=replace(submit.cache, mode=CacheMode.READ_ONLY), load_only=True)
        with self._requests.submitted(submit, len(submit.packed_tokens) // TOKEN_BYTES) as outputs:
            output = await outputs.get()
        if isinstance(output, m.Aborted):
            raise Refusal(StatusCode.FAILED_PRECONDITION, output.cause.reason)
        if not (isinstance(output, m.Token) and (report := output.report)):
            raise self._intake.stopping()
        moved_tokens = sum(report.cached.values()) - report.cached[Tier.DEVICE]
        return pb.PrefetchResponse(found=tier_tokens(report.cached), moved_tokens=moved_tokens)

    @contextlib.asynccontextmanager
    async def _bounded(self) -> AsyncIterator[None]:
        if self._calls >= _MAX_CALLS:
            text = f"{_MAX_CALLS} pins and prefetches are under way, the limit; try later"
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, text)
        self._calls += 1
        try:
            async with asyncio.timeout(_CALL_S):
                yield
        except TimeoutError:
            text = f"gave up after {_CALL_S:g} s of waiting for the engine, the disk or a peer"
            raise Refusal(StatusCode.DEADLINE_EXCEEDED, text) from None
        finally:
            self._calls -= 1
