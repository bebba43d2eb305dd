"""The one path of a request, for every frontend: limits → cache mode → tokens → a worker → text."""

import contextlib
import time
from collections.abc import AsyncGenerator, Mapping

from kvtier.core.keys import TOKEN_BYTES, reusable_blocks, unpack_tokens
from kvtier.runtime.refusal import invalid
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.dispatch.dispatcher import Dispatcher, GeneratedToken
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.snapshot import ranked
from kvtier_router.request import Chat, Delta, Request
from kvtier_router.routing.policy import Choose, choose
from kvtier_router.routing.preparing import prepare
from kvtier_router.routing.request_state import PreparedRequest, RequestState
from kvtier_router.telemetry.labels import Labels
from kvtier_router.telemetry.record import FirstToken, RequestRecord, RequestStatus
from kvtier_router.telemetry.recorder import Telemetry
from kvtier_router.tenancy.limits import RequestLimits
from kvtier_router.tenancy.tenants import Tenant
from kvtier_router.text.stream import ByteDetokenizer, Detokenizer, StopFilter
from kvtier_router.text.tokenizing import ModelTokenizer

_TAIL_BYTES = 8 * TOKEN_BYTES


class Pipeline:
    """What a frontend calls to answer a request. It must drop a client that takes no output for `stall_s`."""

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
        self._limits = limits or RequestLimits(4096)
        self.stall_s = stall_s
        self.telemetry = telemetry or Telemetry()

    def models(self) -> list[str]:
        return self._fleet.snapshot().names()

    def only_model(self) -> str:
        return self._fleet.find("")[0].model.name

    def tokenizer(self, request: Request) -> ModelTokenizer:
        """The tokenizer of the group that is to serve the request. Pass it to `generate`, which then keeps to it."""
        return ranked(self._fleet.find(request.model), request)[0].tokenizer

    def receiving(self, tenant: Tenant) -> contextlib.AbstractContextManager[None]:
        """Reading a body and compiling its schema take memory and time too, so they count as a running request."""
        return self._limits.running(tenant)

    def recording(self, api: str, headers: Mapping[str, str]) -> contextlib.AbstractContextManager[RequestRecord]:
        """Wrap all of a frontend's work on a request in this, so that a refused one has an id and is counted too."""
        trace = headers.get("traceparent", ""), headers.get("tracestate", "")
        return self.telemetry.recording(RequestRecord(self.dispatcher.new_request_id(), time.monotonic(), api, *trace))

    async def generate(
        self,
        tenant: Tenant,
        request: Request,
        tokenizer: ModelTokenizer | None = None,
        record: RequestRecord | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Close the generator when done with it: that cancels the work and frees its load.

        Without a record from `recording`, the request is in no metric, log or trace.
        """
        record = record or RequestRecord(self.dispatcher.new_request_id(), time.monotonic())
        if problem := request.problem():
            raise invalid(problem)
        model_name = self._fleet.find(request.model)[0].model.name
        mode, rollout_group = tenant.switch.decide(tenant.id, request)
        record.labels = Labels(
            tenant.id, model_name, request.route, request.prompt_version, str(mode), rollout_group or ""
        )
        with self._limits.admitted(tenant, time.monotonic()):
            state = RequestState(
                record.request_id, request, model_name, lambda group: prepare(tenant, request, group, mode), tokenizer
            )
            stops = StopFilter(request.stop)
            async with contextlib.aclosing(self.dispatcher.stream(state)) as tokens:
                async for token in tokens:
                    record.token(now := time.monotonic(), state.choice.worker)
                    if not record.first:
                        prepared, prompt_tokens = state.prepared, state.prepared.prompt_tokens
                        report = token.cache
                        report.ttft_ms, report.cache_mode = round((now - record.arrived_at) * 1000, 3), str(mode)
                        if rollout_group:
                            report.rollout_group = rollout_group
                        record.first = _first_token(state, report, now)
                        detokenizer = _detokenizer(prepared)
                    if finish_reason := token.finish_reason:
                        text = _last_text(token, detokenizer, stops)
                    else:
                        text = stops.add(detokenizer.add(token.token_id))
                    if matched := stops.matched:
                        finish_reason = pb.FINISH_REASON_STOP
                    delta = Delta(
                        text, token.token_id, token.logprobs, finish_reason, prompt_tokens, report, matched, token.more
                    )
                    if finish_reason:
                        break
                    yield delta
        self.dispatcher.poison_requests.clear(prepared)
        record.status = RequestStatus.OK
        yield delta  # after the load is freed, so that the caller's next request does not see it


def _detokenizer(prepared: PreparedRequest) -> Detokenizer:
    """A continued text needs its end to place the first space; a chat's answer starts afresh."""
    tokenizer, prompt = prepared.tokenizer, prepared.request.prompt
    if tokenizer.token_texts:
        return ByteDetokenizer(tokenizer.decode, tokenizer.token_texts)
    afresh = isinstance(prompt, Chat) and not prompt.continue_last
    return Detokenizer(tokenizer.decode, () if afresh else unpack_tokens(prepared.packed_tokens[-_TAIL_BYTES:]))


def _last_text(token: GeneratedToken, detokenizer: Detokenizer, stops: StopFilter) -> str:
    text = "" if token.finish_reason == pb.FINISH_REASON_STOP else detokenizer.add(token.token_id)
    return stops.add(text + detokenizer.flush()) + stops.flush()


def _first_token(state: RequestState, report: pb.CacheReport, now: float) -> FirstToken:
    prompt_tokens, block_size = state.prepared.prompt_tokens, state.prepared.model.block_size
    speeds, cached_tokens = state.choice.worker.speeds, min(report.cached_tokens, prompt_tokens)
    return FirstToken(
        at=now,
        report=report,
        prompt_tokens=prompt_tokens,
        reusable_tokens=reusable_blocks(prompt_tokens, block_size) * block_size,
        predicted_tokens=state.choice.cached_tokens,
        saved_s=speeds.prefill_s(0, cached_tokens),
        computed_s=speeds.prefill_s(cached_tokens, prompt_tokens),
    )
