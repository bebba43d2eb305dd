"""The one path of a request, for every frontend: limits → cache mode → tokens → a worker → text."""

import contextlib
import math
import time
from collections.abc import AsyncGenerator

from kvtier.keys import TOKEN_BYTES, Scope, pack_tokens, reusable_blocks, unpack_tokens
from kvtier.modes import CacheMode
from kvtier.sampling import length_problem, prompt_problem
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.connection import ServedModel
from kvtier_router.dispatch import Dispatcher, Job
from kvtier_router.fleet import Fleet
from kvtier_router.limits import Limits
from kvtier_router.owned_cache import owner_within
from kvtier_router.refusal import invalid
from kvtier_router.request import AfterTool, Chat, Delta, InMessage, Request
from kvtier_router.tenants import Tenant
from kvtier_router.text_stream import Detokenizer, StopFilter
from kvtier_router.tokenizing import ModelTokenizer

_TAIL_BYTES = 8 * TOKEN_BYTES


class Pipeline:
    """A frontend must drop a client that takes no output for `stall_s`."""

    def __init__(self, fleet: Fleet, stall_s: float = 30.0, max_requests: int = 4096) -> None:
        self._fleet = fleet
        self._dispatcher = Dispatcher(fleet)
        self._limits = Limits(max_requests)
        self.stall_s = stall_s

    def models(self) -> list[str]:
        return sorted({name for session in self._fleet.sessions for name in session.models})

    def tokenizer(self, model: str) -> ModelTokenizer:
        return self._fleet.find(model)[1]

    def receiving(self, tenant: Tenant) -> contextlib.AbstractContextManager[None]:
        """Reading a body and compiling its schema take memory and time too, so they count as a running request."""
        return self._limits.running(tenant)

    async def generate(self, tenant: Tenant, request: Request) -> AsyncGenerator[Delta, None]:
        """Close the generator when done with it: that cancels the work and frees its load."""
        arrived_at = time.monotonic()
        if problem := request.problem():
            raise invalid(problem)
        model, tokenizer = self._fleet.find(request.model)
        with self._limits.admitted(tenant, arrived_at):
            mode, rollout_group = tenant.switch.decide(tenant.id, request)
            job = await _prepare(tenant, request, model, tokenizer, mode)
            # A continued text needs its end to place the first space; a chat's answer starts afresh.
            afresh = isinstance(request.prompt, Chat) and not request.prompt.continue_last
            detokenizer = Detokenizer(
                tokenizer.decode, () if afresh else unpack_tokens(job.packed_tokens[-_TAIL_BYTES:])
            )
            stops = StopFilter(request.stop)
            report = None
            async with contextlib.aclosing(self._dispatcher.stream(job)) as responses:
                async for response in responses:
                    if report is None:
                        report = _finish_report(response.cache, job, rollout_group, arrived_at)
                    text, finish_reason = _text(response.token_id, response.finish_reason, detokenizer, stops)
                    logprobs = response.logprobs if response.HasField("logprobs") else None
                    delta = Delta(
                        text, response.token_id, logprobs, finish_reason, job.prompt_tokens, report, stops.matched
                    )
                    if finish_reason:
                        break
                    yield delta
        yield delta  # after the load is freed, so that the caller's next request does not see it


async def _prepare(
    tenant: Tenant, request: Request, model: ServedModel, tokenizer: ModelTokenizer, mode: CacheMode
) -> Job:
    root = Scope(model.fingerprint, model.block_size, tenant.salt, request.cache_salt, model.adapter_digest).root()
    # The router's own caches are shared exactly as far as blocks are, and follow the same rules.
    max_age_s = tenant.policy.max_age_s or math.inf
    owner = owner_within(max_age_s if mode == CacheMode.ON else 0, root, tenant.owner, time.monotonic())
    wanted = request.retention if mode == CacheMode.ON else []
    places = [item.end for item in wanted if isinstance(item.end, InMessage | AfterTool)]
    if isinstance(request.prompt, list):
        if problem := prompt_problem(request.prompt, model.vocab_size, model.context_tokens):
            raise invalid(problem)
        packed, place_tokens = pack_tokens(request.prompt), []
    else:
        encoded = await tokenizer.encode(owner.scope, request.prompt, places, model.context_tokens, owner.tenant)
        packed, place_tokens = encoded.packed, encoded.place_tokens
        if problem := length_problem(len(packed) // TOKEN_BYTES, model.context_tokens):
            raise invalid(problem)
    ends = {None: model.context_tokens} | dict(zip(places, place_tokens, strict=True))
    lengths = [item.end if isinstance(item.end, int) else ends[item.end] for item in wanted]
    retention = [pb.Retention(ttl_s=item.ttl_s, tokens=n) for item, n in zip(wanted, lengths, strict=True) if n]
    return Job(tenant, request, model, mode, root, owner, packed, retention)


def _text(
    token_id: int, finish_reason: pb.FinishReason, detokenizer: Detokenizer, stops: StopFilter
) -> tuple[str, pb.FinishReason]:
    text = "" if finish_reason == pb.FINISH_REASON_STOP else detokenizer.add(token_id)
    text = stops.add(text + detokenizer.flush() if finish_reason else text)
    if stops.matched:
        return text, pb.FINISH_REASON_STOP
    return text + stops.flush() if finish_reason else text, finish_reason


def _finish_report(report: pb.CacheReport, job: Job, rollout_group: str | None, arrived_at: float) -> pb.CacheReport:
    report.ttft_ms = round((time.monotonic() - arrived_at) * 1000, 3)
    report.cache_mode = str(job.cache_mode)
    if rollout_group:
        report.rollout_group = rollout_group
    if report.cached_tokens < reusable_blocks(job.prompt_tokens, job.model.block_size) * job.model.block_size:
        report.miss_reason = "disabled" if job.cache_mode == CacheMode.OFF else report.miss_reason or "unknown"
    return report
