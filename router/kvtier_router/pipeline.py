"""The one path of a request, for every frontend: limits → cache mode → tokens → a worker → pieces of an answer."""

import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass

from kvtier.core.modes import CacheMode
from kvtier.fairness.tenant_cache import Epoch
from kvtier.runtime.refusal import invalid
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Choice, Delta
from kvtier_router.answers.reader import AnswerReader
from kvtier_router.dispatch.dispatcher import Dispatcher, GeneratedToken
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.snapshot import WorkerGroup, ranked
from kvtier_router.fleet.view import WorkerView
from kvtier_router.request import Request
from kvtier_router.routing.policy import Choose, choose
from kvtier_router.routing.preparing import prepare, tokenize
from kvtier_router.routing.request_state import PreparedRequest, RequestState
from kvtier_router.telemetry.labels import Labels
from kvtier_router.telemetry.record import FirstToken, RequestRecord, RequestStatus
from kvtier_router.telemetry.recorder import Telemetry
from kvtier_router.tenancy.limits import MemoryLease, RequestLimits
from kvtier_router.tenancy.tenants import Tenant

_MAX_IGNORED_FIELDS = 32
_MAX_FIELD_CHARS = 100
_HELD_TOKEN_BYTES = 5  # with its block's key


@dataclass(slots=True)
class Placement:
    """Shared by the choices of one prompt, so that the later ones go where the first was prefilled."""

    purge_position: int  # of the router's purge log when the request came
    epoch: Epoch
    worker: WorkerView | None = None


class Pipeline:
    """What a frontend calls to answer a request.

    A frontend checks the tenant's rate before it reads the request, and drops a client that takes no output for
    `stall_s`.
    """

    def __init__(
        self,
        fleet: Fleet,
        stall_s: float = 30.0,
        limits: RequestLimits | None = None,
        wait_s: float = 5.0,
        telemetry: Telemetry | None = None,
        policy: Choose = choose,
    ) -> None:
        self._fleet = fleet
        self.dispatcher = Dispatcher(fleet, wait_s, policy)
        self.limits = limits or RequestLimits(4096)
        self.stall_s = stall_s
        self.telemetry = telemetry or Telemetry()

    def models(self) -> dict[str, int]:
        """The context length of each. During a rollout it is the shortest that a request may meet."""
        snapshot = self._fleet.snapshot()
        return {name: min(group.model.context_tokens for group in snapshot.groups[name]) for name in snapshot.names()}

    def group(self, request: Request) -> WorkerGroup:
        """The group that would serve the request."""
        return ranked(self._fleet.find(request.model), request)[0]

    def placement(self, tenant: Tenant) -> Placement:
        return Placement(self._fleet.purges.log.position, self.dispatcher.epochs.of(tenant.owner))

    async def tokenize(self, tenant: Tenant, request: Request, group: WorkerGroup) -> bytes:
        if problem := request.problem():
            raise invalid(problem)
        mode, _ = tenant.switch.decide(tenant.id, request)
        with self._reading_images(tenant, request):
            return await tokenize(tenant, request, group, mode, self.dispatcher.epochs.of(tenant.owner))

    def recording(self, api: str, headers: Mapping[str, str]) -> contextlib.AbstractContextManager[RequestRecord]:
        """Wrap all of a frontend's work on a request in this, so that a refused one has an id and is counted too."""
        trace = headers.get("traceparent", ""), headers.get("tracestate", "")
        return self.telemetry.recording(RequestRecord(self.dispatcher.new_request_id(), time.monotonic(), api, *trace))

    async def generate(
        self,
        tenant: Tenant,
        request: Request,
        record: RequestRecord | None = None,
        placement: Placement | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Close the generator when done with it: that cancels the work and frees its load.

        Without a record from `recording`, the request is in no metric, log or trace. With a `placement` it is one of
        several choices, and the caller counts it against the limits.
        """
        record = record or RequestRecord(self.dispatcher.new_request_id(), time.monotonic())
        if problem := request.problem():
            raise invalid(problem)
        model_name = self._fleet.find(request.model)[0].model.name
        mode, rollout_group = tenant.switch.decide(tenant.id, request)
        record.labels = Labels(
            tenant.id, model_name, request.route, request.prompt_version, str(mode), rollout_group or ""
        )
        place = contextlib.nullcontext() if placement else self.limits.running(tenant)
        with place, self.limits.memory(tenant.id) as memory:
            placement = placement or self.placement(tenant)
            prepare_for = functools.partial(self._prepare_counted, memory, tenant, request, mode, placement.epoch)
            state = RequestState(record.request_id, request, model_name, prepare_for)
            state.purge_position, state.preferred_worker = placement.purge_position, placement.worker
            async with contextlib.aclosing(self.dispatcher.stream(state)) as tokens:
                async for token in tokens:
                    record.token(now := time.monotonic(), state.choice.worker)
                    if not record.first:
                        prepared, report = state.prepared, token.cache
                        report.ttft_ms, report.cache_mode = round((now - record.arrived_at) * 1000, 3), str(mode)
                        if rollout_group:
                            report.rollout_group = rollout_group
                        placement.worker = state.choice.worker
                        record.first = _first_token(state, report, now)
                        choice = _choice(state, token)
                        reader = AnswerReader(request, prepared.tokenizer, prepared.packed_tokens, prepared.plan)
                    if token.finish_reason:
                        ends = token.finish_reason == pb.FINISH_REASON_STOP
                        pieces = reader.finish(token.token_id, is_end_token=ends)
                        break
                    pieces, ends = reader.add(token.token_id), False
                    if reader.has_stopped:
                        break
                    yield Delta(choice, pieces, token.token_id, token.logprobs, token.finish_reason, None, token.more)
        self.dispatcher.poison_requests.clear(prepared)
        record.status, choice.thought_tokens = RequestStatus.OK, reader.thought_tokens
        reason = pb.FINISH_REASON_STOP if reader.has_stopped else token.finish_reason
        # After the load is freed, so that the caller's next request does not see it.
        yield Delta(choice, pieces, token.token_id, token.logprobs, reason, reader.matched_stop, is_end_token=ends)

    async def _prepare_counted(
        self, memory: MemoryLease, tenant: Tenant, request: Request, mode: CacheMode, epoch: Epoch, group: WorkerGroup
    ) -> PreparedRequest:
        """A text's tokens can take four times its size. Those that came as ids were counted when they were read."""
        with self._reading_images(tenant, request):
            prepared = await prepare(tenant, request, group, mode, epoch)
        if not isinstance(request.prompt, bytes):
            copied_bytes = sum(len(image.data) for image in prepared.placed_images)  # on the way to a worker
            memory.resize(prepared.prompt_tokens * _HELD_TOKEN_BYTES + copied_bytes)
        return prepared

    def _reading_images(self, tenant: Tenant, request: Request) -> contextlib.AbstractContextManager[None]:
        poison = self.dispatcher.poison_requests
        return poison.reading_images(tenant.id, request.images) if request.images else contextlib.nullcontext()


def _choice(state: RequestState, token: GeneratedToken) -> Choice:
    prepared = state.prepared
    if ignored := prepared.request.ignored_fields:
        token.cache.ignored_fields[:] = [name[:_MAX_FIELD_CHARS] for name in ignored[:_MAX_IGNORED_FIELDS]]
    return Choice(
        state.model_name,
        prepared.tokenizer,
        prepared.packed_tokens,
        prepared.prompt_tokens,
        token.cache,
        token.prompt_logprobs,
    )


def _first_token(state: RequestState, report: pb.CacheReport, now: float) -> FirstToken:
    prompt_tokens, block_size = state.prepared.prompt_tokens, state.prepared.model.block_size
    speeds, cached_tokens = state.choice.worker.speeds, min(report.cached_tokens, prompt_tokens)
    return FirstToken(
        at=now,
        report=report,
        prompt_tokens=prompt_tokens,
        reusable_tokens=state.prepared.reusable_blocks * block_size,
        predicted_tokens=state.choice.cached_tokens,
        saved_s=speeds.prefill_s(0, cached_tokens),
        computed_s=speeds.prefill_s(cached_tokens, prompt_tokens),
        block_size=block_size,
    )
