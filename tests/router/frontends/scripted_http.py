"""The real HTTP application on loopback, before a pipeline whose answers a test writes."""

import asyncio
import contextlib
import hashlib
import json

import aiohttp
import anthropic
import openai
from aiohttp import web

from kvtier.runtime.refusal import invalid
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Choice, Delta
from kvtier_router.frontends.http.app import http_app
from kvtier_router.telemetry.record import RequestRecord
from kvtier_router.tenancy.limits import RequestLimits
from kvtier_router.tenancy.tenants import Tenants
from kvtier_router.text.tokenizing import ModelTokenizer
from tests import tiny

MAX_BODY_BYTES = 4 << 20
KEY = "key-acme"
MODELS = {"hermes": 4096, "org/plain": 512}
TOKENIZER = ModelTokenizer(tiny.byte_tokenizer().to_str(), "", {})
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"model": "hermes", "prompt": "Hello"},
    "/v1/chat/completions": {"model": "hermes", "messages": HELLO},
    "/v1/messages": {"model": "hermes", "messages": HELLO, "max_tokens": 500},
    "/v1/responses": {"model": "hermes", "input": "Hello"},
}
REPORT = pb.CacheReport(
    request_id="r-1", worker="w", cached_tokens=64, by_tier={"host": 64}, written_tokens=32, cache_mode="on"
)


class Followed(str):
    """A token that arrived together with the next."""

    __slots__ = ()


class ScriptedPipeline:
    """Answers with `script`: each text is a token, an exception is raised, and an event is waited for."""

    def __init__(self):
        self.stall_s = 30.0
        self.limits = RequestLimits(1000)
        self.script = "Hi!"
        self.finish_reason = pb.FINISH_REASON_STOP
        self.matched_stop = None
        self.requests = []
        self.started, self.closed = asyncio.Event(), asyncio.Event()

    def recording(self, api, headers):
        return contextlib.nullcontext(RequestRecord(REPORT.request_id, 0.0))

    def models(self):
        return MODELS

    async def generate(self, tenant, request, record):
        if problem := request.problem():
            raise invalid(problem)
        self.requests.append(request)
        choice = Choice(request.model, TOKENIZER, b"", 100, REPORT)
        self.started.set()
        vocabulary = tiny.byte_tokenizer().get_vocab()
        logprobs = pb.TokenLogprobs(logprob=-0.5, top=[{"token_id": vocabulary["z"], "logprob": float("-inf")}])
        logprobs = None if request.sampling.logprobs is None else logprobs
        try:
            for step in self.script:
                more = isinstance(step, Followed)
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, asyncio.Event):
                    await step.wait()
                else:
                    yield Delta(choice, [str(step)], vocabulary.get(step, 0), logprobs, 0, None, more)
            yield Delta(choice, [], tiny.EOS, logprobs, self.finish_reason, self.matched_stop, is_end_token=True)
        finally:
            self.closed.set()


class Served:
    def __init__(self, pipeline, port, session):
        self.pipeline, self.port, self.session = pipeline, port, session
        self.url = f"http://127.0.0.1:{port}"
        self.openai = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=self.url, api_key=KEY, max_retries=0)

    @property
    def request(self):
        return self.pipeline.requests[-1]

    async def post(self, path, data=None, headers=None, **fields):
        """`data` as it is, or else the route's least body with `fields`."""
        data = json.dumps(BODIES[path] | fields).encode() if data is None else data
        response = await self.session.post(self.url + path, data=data, headers={"x-api-key": KEY} | (headers or {}))
        response.text_body = await response.text()
        return response

    @contextlib.asynccontextmanager
    async def socket(self, path, headers, body=b"", key=KEY):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nx-api-key: {key}\r\n{headers}\r\n\r\n"
        writer.write(head.encode("latin-1") + body)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


@contextlib.asynccontextmanager
async def serving(folder, pipeline=None):
    path = folder / "tenants.json"
    entry = {"id": "acme", "api_key_sha256": [hashlib.sha256(KEY.encode()).hexdigest()]}
    path.write_text(json.dumps({"tenants": [entry]}))
    pipeline = pipeline or ScriptedPipeline()
    app = http_app(Tenants(path, bytes(32)), pipeline, MAX_BODY_BYTES)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with aiohttp.ClientSession() as session:
            served = Served(pipeline, runner.addresses[0][1], session)
            async with served.openai, served.anthropic:
                yield served
    finally:
        await runner.cleanup()
