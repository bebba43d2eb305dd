"""The `Inference` gRPC service."""

import asyncio
import contextlib
import math
import secrets
from typing import Any

import grpc
import msgspec
from grpc import StatusCode

from kvtier.core.errors import one_line, quoted
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.grpc_server import Context, bearer
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.runtime.wire_sampling import with_options
from kvtier.v1 import inference_pb2 as pb
from kvtier.v1.inference_pb2_grpc import InferenceServicer
from kvtier_router.answers.delta import Delta
from kvtier_router.frontends.failures import as_refusal
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import DEFAULT_MAX_TOKENS, EFFORTS, FREE_TEXT, Chat, Json, Output, Request, Retention
from kvtier_router.telemetry.labels import Labels
from kvtier_router.telemetry.record import RequestRecord
from kvtier_router.tenancy.tenants import Tenants
from kvtier_router.text.dialect import THOUGHT


class GrpcApi(InferenceServicer):
    def __init__(self, tenants: Tenants, pipeline: Pipeline) -> None:
        self._tenants = tenants
        self._pipeline = pipeline

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        headers = {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}
        with self._pipeline.recording("grpc", headers) as record:
            trailer = [("x-request-id", record.request_id)]
            context.set_trailing_metadata(trailer)
            try:
                await self._answer(request, context, record)
                return
            except Exception as error:
                refusal = as_refusal(error)
                record.fail(refusal.code)
        if refusal.retry_after_s:
            trailer.append(("retry-after", str(math.ceil(refusal.retry_after_s))))
        await context.abort(refusal.code, refusal.message, tuple(trailer))

    async def _answer(self, request: pb.GenerateRequest, context: Context, record: RequestRecord) -> None:
        tenant = self._tenants.authenticate(bearer(context))
        record.labels = Labels(tenant.id)
        with self._pipeline.limits.running(tenant):  # reading a request takes memory and time too
            asked = _request(
                request, await asyncio.to_thread(_schema, request.json_schema) if request.json_schema else None
            )
        async with contextlib.aclosing(self._pipeline.generate(tenant, asked, record)) as deltas:
            first = True
            async for delta in deltas:
                await self._write(context, _response(delta, first=first))
                first = False

    async def _write(self, context: Context, response: pb.GenerateResponse) -> None:
        try:
            async with asyncio.timeout(self._pipeline.stall_s):
                await context.write(response)
        except TimeoutError:
            raise Refusal(StatusCode.CANCELLED, f"the client took no output for {self._pipeline.stall_s:g} s") from None
        except (grpc.aio.InternalError, asyncio.InvalidStateError):  # the client has left, and its call with it
            raise asyncio.CancelledError from None


def _schema(json_schema: str) -> Json:
    try:
        return msgspec.json.decode(json_schema, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(f"json_schema is not a JSON object: {one_line(error)[:200]}") from None


def _chat(chat: pb.Chat) -> Chat:
    if chat.reasoning_effort not in ("", "none", *EFFORTS):
        raise invalid(f"reasoning_effort is {quoted(chat.reasoning_effort)}; it must be none, {', '.join(EFFORTS)}")
    messages = [
        {"role": each.role, "content": each.content} | ({THOUGHT: each.thought} if each.thought else {})
        for each in chat.messages
    ]
    return Chat(messages, [], chat.continue_final_message, chat.reasoning_effort)


def _request(request: pb.GenerateRequest, schema: Json | None) -> Request:
    prompt: str | Chat | list[int] = request.prompt
    if request.HasField("chat"):
        prompt = _chat(request.chat)
    elif request.HasField("tokens"):
        prompt = list(request.tokens.ids)
    sampling = Sampling(
        max_tokens=request.max_tokens if request.HasField("max_tokens") else DEFAULT_MAX_TOKENS,
        temperature=request.temperature,
        top_p=request.top_p if request.HasField("top_p") else 1.0,
        top_k=request.top_k,
        seed=request.seed if request.HasField("seed") else secrets.randbits(63),
        ignore_eos=request.ignore_eos,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        prompt_logprobs=request.prompt_logprobs,
    )
    return Request(
        model=request.model,
        prompt=prompt,
        sampling=with_options(sampling, request.sampling),
        stop=list(request.stop),
        cache_salt=request.cache_salt,
        cache_mode=CacheMode.from_wire(request.cache_mode),
        retention=[Retention(item.ttl_s, item.tokens or None) for item in request.retention],
        memory_only=request.memory_only,
        routing_hint=request.prompt_cache_key,
        output=FREE_TEXT if schema is None else Output(schema=schema),
        route=request.route,
        prompt_version=request.prompt_version,
    )


def _response(delta: Delta, *, first: bool) -> pb.GenerateResponse:
    choice, with_report = delta.choice, first or bool(delta.finish_reason)
    return pb.GenerateResponse(
        text=delta.text,
        thought=delta.thought,
        token_ids=[delta.token_id],
        logprobs=[delta.logprobs] if delta.logprobs else None,
        prompt_logprobs=choice.prompt_logprobs if first else None,
        finish_reason=delta.finish_reason,
        prompt_tokens=choice.prompt_tokens if with_report else None,
        cache=choice.cache if with_report else None,
    )
