"""The one path of a request: tenant → salt → tokens → block keys → index → cheapest worker → text."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator

import grpc

from kvtier.keys import Scope, block_keys, pack_tokens, reusable_blocks
from kvtier.sampling import prompt_problem
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.connection import ServedModel, Session
from kvtier_router.fleet import Fleet
from kvtier_router.policy import choose
from kvtier_router.refusal import Refusal, invalid
from kvtier_router.request import Chat, Delta, Request
from kvtier_router.tenants import Tenant
from kvtier_router.text_stream import Detokenizer, StopFilter
from kvtier_router.tokenizing import ModelTokenizer
from kvtier_router.view import Prefill

_CALLERS_CONCERN = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INTERNAL)


class Pipeline:
    """A frontend must drop a client that takes no output for `stall_s`."""

    def __init__(self, fleet: Fleet, stall_s: float = 30.0) -> None:
        self._fleet = fleet
        self._serial = itertools.count(1)
        self.stall_s = stall_s

    def models(self) -> list[str]:
        return sorted({session.model.name for session in self._fleet.sessions})

    def tokenizer(self, model: str) -> ModelTokenizer:
        return self._fleet.find(model).tokenizer

    async def generate(self, tenant: Tenant, request: Request) -> AsyncGenerator[Delta, None]:
        """Close the generator when done with it: that cancels the work and frees its load."""
        arrived_at = time.monotonic()
        if problem := request.problem():
            raise invalid(problem)
        sample = self._fleet.find(request.model)
        tokens = await _tokenize(request, sample)
        # A continued text needs its end to place the first space; a chat's answer starts afresh.
        detokenizer = Detokenizer(sample.tokenizer.decode, () if isinstance(request.prompt, Chat) else tokens[-8:])
        stops = StopFilter(request.stop)
        report = None
        async with contextlib.aclosing(self._route(tenant, request, sample.model, tokens)) as responses:
            async for response in responses:
                if report is None:
                    report = _finish_report(response.cache, len(tokens), sample.model.block_size, arrived_at)
                finish_reason = response.finish_reason
                text = "" if finish_reason == inference.FINISH_REASON_STOP else detokenizer.add(response.token_id)
                text = stops.add(text + detokenizer.flush() if finish_reason else text)
                if stops.matched:
                    finish_reason = inference.FINISH_REASON_STOP
                elif finish_reason:
                    text += stops.flush()
                logprobs = response.logprobs if response.HasField("logprobs") else None
                delta = Delta(text, response.token_id, logprobs, finish_reason, len(tokens), report, stops.matched)
                if finish_reason:
                    break
                yield delta
        yield delta  # after the load is freed, so that the caller's next request does not see it

    async def _route(
        self, tenant: Tenant, request: Request, model: ServedModel, tokens: list[int]
    ) -> AsyncGenerator[pb.WorkerGenerateResponse, None]:
        sessions = {session.view: session for session in self._able_workers(model, len(tokens))}
        packed = pack_tokens(tokens)
        root = Scope(model.fingerprint, model.block_size, tenant.salt, request.cache_salt).root()
        keys = block_keys(root, packed, model.block_size)
        choice = choose(list(sessions), keys, len(tokens), model.block_size)
        view, sampling = choice.worker, request.sampling
        request_id = f"{self._fleet.request_prefix}{next(self._serial)}"
        call = sessions[view].generate(
            pb.WorkerGenerateRequest(
                request_id=request_id,
                fingerprint=model.fingerprint,
                token_ids=packed,
                tenant_salt=tenant.salt,
                cache_salt=request.cache_salt,
                owner=tenant.id,
                generation=tenant.generation,
                max_tokens=min(sampling.max_tokens, model.context_tokens),
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=min(sampling.top_k, model.vocab_size),
                seed=sampling.seed,
                ignore_eos=sampling.ignore_eos,
                logprobs=sampling.logprobs,
                grammar=request.grammar,
                expected_cached_tokens=choice.cached_tokens,
            )
        )
        view.begin(request_id, Prefill(choice.cached_tokens, len(tokens)), keys, time.monotonic())
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                if response.HasField("cache"):
                    view.prefilled(request_id, response.watch_sequence)
                yield response
            raise Refusal(grpc.StatusCode.UNAVAILABLE, f"the worker {view.name} ended its answer early; try again")
        except grpc.aio.AioRpcError as error:
            if error.code() in _CALLERS_CONCERN:
                raise Refusal(error.code(), error.details() or "") from None
            raise Refusal(grpc.StatusCode.UNAVAILABLE, f"the worker {view.name} went away; try again") from None
        finally:
            call.cancel()
            view.end(request_id)

    def _able_workers(self, model: ServedModel, prompt_tokens: int) -> list[Session]:
        sessions = self._fleet.serving(model)
        if not sessions:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, "the model's workers went away; try again")
        # If none has room, the largest refuses the prompt and names its limit.
        needed = min(prompt_tokens, max(session.view.device_tokens for session in sessions))
        return [session for session in sessions if session.view.device_tokens >= needed]


async def _tokenize(request: Request, session: Session) -> list[int]:
    model, prompt = session.model, request.prompt
    if isinstance(prompt, str):
        tokens = await asyncio.to_thread(session.tokenizer.encode_text, prompt, model.context_tokens)
    elif isinstance(prompt, Chat):
        tokens = await asyncio.to_thread(session.tokenizer.encode_chat, prompt, model.context_tokens)
    else:
        tokens = prompt
    if problem := prompt_problem(tokens, model.vocab_size, model.context_tokens):
        raise invalid(problem)
    return tokens


def _finish_report(
    report: inference.CacheReport, prompt_tokens: int, block_size: int, arrived_at: float
) -> inference.CacheReport:
    report.ttft_ms = round((time.monotonic() - arrived_at) * 1000, 3)
    if report.cached_tokens < reusable_blocks(prompt_tokens, block_size) * block_size:
        report.miss_reason = "unknown"
    return report
