"""The `Inference` gRPC service."""

import asyncio
import contextlib
import math
import secrets
import time

import grpc
from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.grpc_server import MAX_REQUEST_BYTES, Context, bearer
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.runtime.wire_sampling import with_options
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Delta
from kvtier_router.frontends.failures import as_refusal
from kvtier_router.frontends.rpc.intake import Intake
from kvtier_router.frontends.rpc.wire import parse_message
from kvtier_router.images.inline import RequestImages
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import DEFAULT_MAX_TOKENS, EFFORTS, FREE_TEXT, Chat, Json, Output, Request, Retention
from kvtier_router.telemetry.labels import Labels
from kvtier_router.telemetry.record import RequestRecord
from kvtier_router.tenancy.tally import current_tally, pack_counted, string_bytes
from kvtier_router.tenancy.tenants import Tenants
from kvtier_router.text.dialect import THOUGHT
from kvtier_router.text.json_input import parse_object, shallow

_SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_SMALL_BYTES = 16 * 1024


class GrpcApi:
    def __init__(self, tenants: Tenants, pipeline: Pipeline, intake: Intake | None = None) -> None:
        self._tenants = tenants
        self._pipeline = pipeline
        self._intake = intake or Intake(MAX_REQUEST_BYTES, pipeline.stall_s)

    def add_to(self, server: grpc.aio.Server) -> None:
        generate: grpc.RpcMethodHandler[bytes, pb.GenerateResponse] = grpc.stream_stream_rpc_method_handler(
            self._generate, response_serializer=pb.GenerateResponse.SerializeToString
        )
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, {"Generate": generate})])

    async def _generate(self, _: object, context: Context) -> None:
        headers = {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}
        with self._pipeline.recording("grpc", headers) as record:
            trailer = [("x-request-id", record.request_id)]
            context.set_trailing_metadata(trailer)
            try:
                await self._answer(context, record)
                return
            except Exception as error:
                refusal = as_refusal(error)
                record.fail(refusal.code)
        if refusal.retry_after_s:
            trailer.append(("retry-after", str(math.ceil(refusal.retry_after_s))))
        await context.abort(refusal.code, refusal.message, tuple(trailer))

    async def _answer(self, context: Context, record: RequestRecord) -> None:
        pipeline, tenant = self._pipeline, self._tenants.authenticate(bearer(context))
        record.labels = Labels(tenant.id)
        caller = tenant.id if self._tenants.path else context.peer()
        with self._intake.serving(context, tenant.id), pipeline.limits.memory(tenant.id) as memory:
            with pipeline.limits.admitted(tenant, time.monotonic()):
                asked = await self._intake.read(context, caller, memory, read_request)
            async with contextlib.aclosing(pipeline.generate(tenant, asked, record)) as deltas:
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


def read_request(raw: bytes) -> Request:
    message = parse_message(pb.GenerateRequest, raw)
    schema = parse_object(message.json_schema.encode(), "json_schema") if message.json_schema else None
    request = _request(message, schema and shallow(schema, "json_schema"))
    if len(raw) > _SMALL_BYTES:
        prompt = request.prompt.messages if isinstance(request.prompt, Chat) else request.prompt
        texts = [None if message.HasField("tokens") else prompt, request.routing_hint]
        if isinstance(prompt, bytes):  # the ids as they were sent are not kept
            current_tally().text_bytes -= message.tokens.ByteSize()
        current_tally().text_bytes += max(string_bytes(texts) - len(raw), 0)
    return request


def _chat(chat: pb.Chat, images: RequestImages) -> Chat:
    if chat.reasoning_effort not in ("", "none", *EFFORTS):
        raise invalid(f"reasoning_effort is {quoted(chat.reasoning_effort)}; it must be none, {', '.join(EFFORTS)}")
    messages = [
        {"role": each.role, "content": "".join([*map(images.add, each.images), each.content])}
        | ({THOUGHT: each.thought} if each.thought else {})
        for each in chat.messages
    ]
    images.check(messages)
    return Chat(messages, [], chat.continue_final_message, chat.reasoning_effort, has_images=bool(images.by_marker))


def _request(request: pb.GenerateRequest, schema: Json | None) -> Request:
    prompt: str | Chat | bytes = request.prompt
    images = RequestImages()
    if request.HasField("chat"):
        prompt = _chat(request.chat, images)
    elif request.HasField("tokens"):
        prompt = pack_counted(request.tokens.ids)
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
        images=images.by_marker,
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
