"""The `Worker` gRPC service. Its server has checked that each caller holds the worker token."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from grpc import StatusCode

from kvtier.runtime.grpc_server import Context
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerServicer
from kvtier_workers import messages as m
from kvtier_workers.service.drain import Drain
from kvtier_workers.service.expansions import Expansions
from kvtier_workers.service.intake import MAX_ADDRESS_CHARS, Intake
from kvtier_workers.service.multiplex import Multiplexer
from kvtier_workers.service.placement import Placement
from kvtier_workers.service.purges import Purges
from kvtier_workers.service.relay import QuestionRelay
from kvtier_workers.service.requests import Requests
from kvtier_workers.service.tiers.stats import tier_tokens
from kvtier_workers.service.watch import Publisher

_FINISH_REASONS = {None: None, "stop": inference.FINISH_REASON_STOP, "length": inference.FINISH_REASON_LENGTH}

_In = TypeVar("_In")
_Out = TypeVar("_Out")


@dataclass(frozen=True, slots=True)
class Parts:
    """Who does the work of the calls."""

    requests: Requests
    intake: Intake
    publisher: Publisher
    drain: Drain
    purges: Purges
    placement: Placement
    expansions: Expansions


class Servicer(WorkerServicer):
    def __init__(self, hello: pb.Hello, tokenizer: pb.GetTokenizerResponse, parts: Parts) -> None:
        self._hello = hello
        self._tokenizer = tokenizer
        self._parts = parts
        self._relay = QuestionRelay(parts.publisher)

    async def GetTokenizer(self, request: pb.GetTokenizerRequest, context: Context) -> pb.GetTokenizerResponse:
        return self._tokenizer

    async def ExpandImages(self, request: pb.ExpandImagesRequest, context: Context) -> pb.ExpandImagesResponse:
        return await self._answer(self._parts.expansions.expand, request, context)

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        async with contextlib.aclosing(self._parts.publisher.subscribe(request.router_id)) as responses:
            async for response in responses:
                await context.write(response)
        await context.abort(StatusCode.UNAVAILABLE, "the worker is stopping, or this subscriber fell behind")

    async def HandOver(self, request: pb.HandOverRequest, context: Context) -> pb.HandOverResponse:
        if not self._parts.drain.begun:
            await context.abort(StatusCode.FAILED_PRECONDITION, "the worker is not draining")
        self._parts.drain.name_peers([address[:MAX_ADDRESS_CHARS] for address in request.peers])
        return pb.HandOverResponse()

    async def AskRouters(self, request: pb.AskRoutersRequest, context: Context) -> pb.AskRoutersResponse:
        return await self._answer(self._relay.ask, request, context)

    async def Reply(self, request: pb.ReplyRequest, context: Context) -> pb.ReplyResponse:
        return await self._answer(self._relay.reply, request, context)

    async def Purge(self, request: pb.WorkerPurgeRequest, context: Context) -> pb.BlockCounts:
        return await self._answer(self._parts.purges.purge, request, context)

    async def SyncPurges(self, request: pb.SyncPurgesRequest, context: Context) -> pb.SyncPurgesResponse:
        return await self._answer(self._parts.purges.sync, request, context)

    async def SetRules(self, request: pb.SetRulesRequest, context: Context) -> pb.SetRulesResponse:
        return await self._answer(self._parts.placement.set_rules, request, context)

    async def Pin(self, request: pb.WorkerPinRequest, context: Context) -> pb.BlockCounts:
        return await self._answer(self._parts.placement.pin, request, context)

    async def Prefetch(self, request: pb.PrefetchRequest, context: Context) -> pb.PrefetchResponse:
        return await self._answer(self._parts.placement.prefetch, request, context)

    async def SetDraining(self, request: pb.SetDrainingRequest, context: Context) -> pb.SetDrainingResponse:
        return await self._answer(self._parts.drain.set, request, context)

    async def Generate(self, request: pb.WorkerGenerateRequest, context: Context) -> None:
        await self._answer(partial(self._generate, context), request, context)

    async def _generate(self, context: Context, request: pb.WorkerGenerateRequest) -> None:
        # Handlers write instead of yielding: gRPC leaves a cancelled generator unclosed until it is collected.
        submit = self._parts.intake.to_generate(request)
        with self._parts.requests.submitted(submit, request.expected_cached_tokens) as outputs:
            while isinstance(output := await outputs.get(), m.Token):
                await context.write(self._response(output))
                if output.finish_reason:
                    return
        raise self._parts.intake.cut_short(output)

    async def Multiplex(self, request_iterator: object, context: Context) -> None:
        multiplexer = Multiplexer(self._parts.requests, self._parts.intake, self._response)
        await self._answer(multiplexer.serve, context, context)

    async def _answer(self, call: Callable[[_In], Awaitable[_Out]], request: _In, context: Context) -> _Out:
        try:
            return await call(request)
        except Refusal as refusal:
            await context.abort(refusal.code, str(refusal), refusal.metadata)
        finally:
            self._parts.publisher.publish()  # what the call has changed

    def _response(self, token: m.Token) -> pb.WorkerGenerateResponse:
        sampled = token.sampled
        response = pb.WorkerGenerateResponse(
            token_id=sampled.token_id, finish_reason=_FINISH_REASONS[token.finish_reason]
        )
        if sampled.logprob is not None:
            top = [inference.Alternative(token_id=token_id, logprob=logprob) for token_id, logprob in sampled.top]
            response.logprobs.CopyFrom(inference.TokenLogprobs(logprob=sampled.logprob, top=top))
        if report := token.report:
            response.MergeFromString(token.prompt_logprobs)
            self._parts.publisher.publish()
            response.watch_sequence = self._parts.publisher.sequence
            response.unusable_tokens = report.unusable
            response.cache.CopyFrom(
                inference.CacheReport(
                    request_id=token.request_id,
                    worker=self._hello.worker,
                    cached_tokens=sum(report.cached.values()),
                    by_tier=tier_tokens(report.cached),
                    written_tokens=report.written,
                    queue_ms=round(report.queue_s * 1000, 3),
                    load_ms=round(report.load_s * 1000, 3),
                    prefill_ms=round(report.prefill_s * 1000, 3),
                    miss_reason=report.miss_reason,
                )
            )
        return response
