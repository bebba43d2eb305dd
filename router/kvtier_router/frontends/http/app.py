"""The router's HTTP application: key → limits → body → one API's reader → the pipeline → that API's answer."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import Refusal
from kvtier_router.fan_out import generate_choices
from kvtier_router.frontends.connections import Connections
from kvtier_router.frontends.exchange import Reader
from kvtier_router.frontends.http.body import decompress, encoding_of, read_body
from kvtier_router.frontends.http.delivery import send_response, send_stream, send_whole
from kvtier_router.frontends.http.errors import error_response, errors_in_api_shape, json_response
from kvtier_router.frontends.parsing import Parsing
from kvtier_router.frontends.readers import READERS
from kvtier_router.frontends.tokens import TOKEN_READERS, TokenReader
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Json, Request
from kvtier_router.telemetry.labels import Labels
from kvtier_router.telemetry.record import RequestRecord
from kvtier_router.tenancy.limits import MemoryLease
from kvtier_router.tenancy.tenants import Tenant, Tenants
from kvtier_router.text.json_input import parse_object

_Read = TypeVar("_Read")
_INLINE_BYTES = 1 << 20  # up to here, moving to a thread costs more than parsing an ordinary body
_INLINE_TOKEN_BYTES = 1 << 14


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs broken HTTP with a traceback that quotes the client's bytes, which may be a prompt or a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


log = logging.getLogger(__name__)
log.addFilter(_is_our_fault)


PROTOCOL_OPTIONS: dict[str, Any] = {
    "auto_decompress": False,
    "logger": log,
    "access_log": None,
    "read_bufsize": 1 << 16,
}


def http_app(
    tenants: Tenants, pipeline: Pipeline, max_body_bytes: int, connections: Connections | None = None
) -> web.Application:
    """Run it with `handler_cancellation=True`, so that a client's leaving ends its request at once."""
    api = _HttpApi(tenants, pipeline, max_body_bytes, connections or Connections())
    app = web.Application(middlewares=[errors_in_api_shape], handler_args=PROTOCOL_OPTIONS)
    app.add_routes(web.post(path, functools.partial(api.generate, reader)) for path, reader in READERS.items())
    app.add_routes(web.post(path, functools.partial(api.tokens, reader)) for path, reader in TOKEN_READERS.items())
    app.add_routes([web.get("/v1/models", api.models), web.get("/v1/models/{name:.+}", api.model)])
    return app


class _HttpApi:
    def __init__(self, tenants: Tenants, pipeline: Pipeline, max_body_bytes: int, connections: Connections) -> None:
        self._tenants = tenants
        self._pipeline = pipeline
        self._max_body_bytes = max_body_bytes
        self._connections = connections
        self._parsing = Parsing()

    async def generate(self, reader: Reader, http: web.Request) -> web.StreamResponse:
        with self._pipeline.recording(http.path, http.headers) as record:
            try:
                return await self._answer(reader, http, record)
            except Exception as error:
                return error_response(http, error, record)

    async def _answer(self, reader: Reader, http: web.Request, record: RequestRecord) -> web.StreamResponse:
        pipeline, tenant = self._pipeline, self._authenticate(http)
        record.labels = Labels(tenant.id)
        with self._connections.serving(http.protocol, tenant.id), pipeline.limits.memory(tenant.id) as memory:
            with pipeline.limits.admitted(tenant, time.monotonic()):
                exchange = await self._read(reader, http, memory)
            memory.resize(memory.size_bytes + exchange.echo_bytes)
            requests = [_labelled(request, http) for request in exchange.requests]
            if len(requests) == exchange.n == 1:
                deltas = pipeline.generate(tenant, requests[0], record)
            else:
                deltas = generate_choices(pipeline, tenant, requests, exchange.n, record)
            send = send_stream if exchange.streamed else send_whole
            async with contextlib.aclosing(deltas):
                return await send(http, exchange, deltas, record, pipeline.stall_s)

    async def tokens(self, reader: TokenReader, http: web.Request) -> web.Response:
        pipeline, tenant = self._pipeline, self._authenticate(http)
        with self._connections.serving(http.protocol, tenant.id), pipeline.limits.memory(tenant.id) as memory:
            with pipeline.limits.admitted(tenant, time.monotonic(), spend=False):
                response = await self._count(reader, http, tenant, memory)
            memory.resize(2 * (response.content_length or 0))  # the transport takes a copy
            return await send_response(http, response, pipeline.stall_s)

    async def _count(self, reader: TokenReader, http: web.Request, tenant: Tenant, memory: MemoryLease) -> web.Response:
        request, answer = await self._read(reader, http, memory)
        group = self._pipeline.group(request)
        packed = await self._pipeline.tokenize(tenant, request, group)
        is_small = len(packed) <= _INLINE_TOKEN_BYTES
        return await self._parsing.run(tenant.id, lambda: json_response(answer(packed, group)), is_small=is_small)

    async def models(self, http: web.Request) -> web.Response:
        self._authenticate(http)
        models = [_model(*each) for each in self._pipeline.models().items()]
        ends = {"first_id": models[0]["id"] if models else None, "last_id": models[-1]["id"] if models else None}
        return json_response({"object": "list", "data": models, "has_more": False, **ends})

    async def model(self, http: web.Request) -> web.Response:
        self._authenticate(http)
        if (name := http.match_info["name"]) not in (models := self._pipeline.models()):
            raise Refusal(StatusCode.NOT_FOUND, f"the model {quoted(name)} is unknown; /v1/models lists those served")
        return json_response(_model(name, models[name]))

    async def _read(self, reader: Callable[[Json], _Read], http: web.Request, memory: MemoryLease) -> _Read:
        encoding = encoding_of(http)
        body = await read_body(http, self._max_body_bytes, self._pipeline.stall_s, memory)

        def parse() -> _Read:
            return reader(parse_object(decompress(body, encoding, self._max_body_bytes) if encoding else body))

        return await self._parsing.parse(memory, parse, is_small=not encoding and len(body) <= _INLINE_BYTES)

    def _authenticate(self, http: web.Request) -> Tenant:
        """Some clients send both headers, one of them with a key that was meant for another service."""
        first, *others = credentials(http)
        try:
            return self._tenants.authenticate(first)
        except Refusal:
            if not others:
                raise
            return self._tenants.authenticate(others[0])


def credentials(http: web.Request) -> list[str]:
    """At least one, which may be empty."""
    scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
    keys = [http.headers.get("x-api-key"), bearer.strip() if scheme.lower() == "bearer" else ""]
    # aiohttp hands over bytes that are not UTF-8 as lone surrogates, which cannot be hashed.
    return [key.encode(errors="backslashreplace").decode() for key in keys if key] or [""]


def _labelled(request: Request, http: web.Request) -> Request:
    """A label in the body wins, for a header is often set once for a whole client."""
    route, version = http.headers.get("x-kvtier-route", ""), http.headers.get("x-kvtier-prompt-version", "")
    if not (route or version):
        return request
    return dataclasses.replace(request, route=request.route or route, prompt_version=request.prompt_version or version)


def _model(name: str, context_tokens: int) -> Json:
    """Both SDKs call the same path, so it has the fields of both. The epoch stands for the unknown date."""
    openai = {"object": "model", "created": 0, "owned_by": "kvtier"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    context = dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), context_tokens)
    return {"id": name, **openai, **anthropic, **context}
