"""A client of any OpenAI-compatible server, which times the tokens of a streamed completion.

It connects to the given address alone: it follows no redirect and uses no proxy.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
import msgspec
import uvloop

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.core.units import MIB
from kvtier_tools.bench.local import own_cluster
from kvtier_tools.bench.options import OWN_NAME, Address, ServerOptions
from kvtier_tools.bench.prompts import Prompts
from kvtier_tools.bench.report import progress
from kvtier_tools.bench.samples import TtftSample, ms_since, summary

_T = TypeVar("_T")

HTTP_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError)

_CONNECT_S = 10.0
_SILENCE_S = 600.0
_MAX_READ_BYTES = 4 * MIB
_MAX_REASON_CHARS = 200
_LENGTH_TOLERANCE = 0.01  # and one token, since a server may add a start token
_WARM_UP_TOKENS = 64


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Report(msgspec.Struct):
    by_tier: dict[str, int] = {}


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    kvtier: _Report | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _BadRequest(SetupError):
    pass


@dataclass
class Endpoint:
    """A server under test. Each request has a connection of its own."""

    address: Address
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    as_text: Callable[[list[int]], str] | None = None  # for a server that takes no token ids

    async def choose_model(self, preferred: str) -> None:
        async with self._call("/models") as (response, _):
            names = [model.id for model in self._decode(await _body(response), _Models, "list of models").data]
        if preferred not in names and len(names) != 1:
            raise self._error(f"serves the models {quoted(names)}; choose one with --served-model-name")
        self.model = preferred if preferred in names else names[0]

    def warm_up(self, prompt: list[int], as_text: Callable[[list[int]], str]) -> None:
        """The first request. It finds out whether the server takes token ids."""
        try:
            self.complete(prompt)
        except _BadRequest:
            self.as_text = as_text
            self.complete(prompt)

    def complete(self, prompt: list[int], max_tokens: int = 1) -> tuple[TtftSample, float | None]:
        """Also the mean time in ms for each token after the first, if there was one."""
        return uvloop.run(self._complete(prompt, max_tokens))

    async def _complete(self, prompt: list[int], max_tokens: int) -> tuple[TtftSample, float | None]:
        request = {
            "model": self.model,
            "prompt": self.as_text(prompt) if self.as_text else prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body = json.dumps(request | ({"ignore_eos": True} if max_tokens > 1 else {})).encode()
        arrivals_ms, usage, report, with_text = [], _Usage(), _Report(), 0
        async with self._call("/completions", body) as (response, started_at):
            async for chunk in self._chunks(response):
                choice = chunk.choices[0] if chunk.choices else _Choice()
                if choice.text or choice.finish_reason:
                    arrivals_ms.append(ms_since(started_at))
                with_text += bool(choice.text)
                usage, report = chunk.usage or usage, chunk.kvtier or report
        if not arrivals_ms:
            raise self._error("ended its stream without a token")
        self._check_length(len(prompt), usage.prompt_tokens)
        cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens
        steps = (usage.completion_tokens or with_text) - 1  # a token without text may have no chunk
        step_ms = (arrivals_ms[-1] - arrivals_ms[0]) / steps if steps > 0 and len(arrivals_ms) > 1 else None
        return TtftSample(arrivals_ms[0], usage.prompt_tokens, cached_tokens, report.by_tier), step_ms

    def _check_length(self, sent: int, counted: int | None) -> None:
        if counted is not None and abs(counted - sent) > 1 + sent * _LENGTH_TOLERANCE:
            advice = "give its tokenizer with --model" if self.as_text else "check its context length"
            raise self._error(f"counted {counted} tokens in a prompt of {sent}; {advice}")

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[_Chunk]:
        if (kind := response.content_type) != "text/event-stream":
            raise self._error(f"does not stream: it answered with {quoted(kind)}, so no first token can be timed")
        async for line in response.content:
            if line.startswith(b"data:"):
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                if (chunk := self._decode(data, _Chunk, "chunk of a completion")).error:
                    raise self._error(f"failed in its stream: {self._reason(data)}")
                yield chunk

    @contextlib.asynccontextmanager
    async def _call(self, route: str, body: bytes | None = None) -> AsyncIterator[tuple[aiohttp.ClientResponse, float]]:
        """The response, and when the connection stood, so that no handshake is timed."""
        connected_at, trace = [], aiohttp.TraceConfig()

        async def on_connected(*_: object) -> None:
            connected_at.append(time.perf_counter())

        trace.on_connection_create_end.append(on_connected)
        method, headers = "POST" if body else "GET", {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            async with (
                http_session(trace_configs=[trace]) as http,
                http.request(
                    method, self.address.url + route, data=body, headers=headers, allow_redirects=False
                ) as got,
            ):
                if got.status != HTTPStatus.OK:
                    raise self._refusal(route, got.status, await _body(got))
                yield got, connected_at[0]
        except HTTP_ERRORS as error:
            refused = isinstance(error.__cause__, ConnectionRefusedError)  # which aiohttp does not say in words
            reason = "Connection refused" if refused else one_line(error)[:_MAX_REASON_CHARS]
            raise self._error(f"did not answer: {reason}; check --url") from None

    def _refusal(self, route: str, status: int, body: bytes) -> SetupError:
        problem = f"answered {route} with {status}: {self._reason(body)}"
        if status in (401, 403):
            return self._error(f"{problem}; {'check' if self.api_key else 'give'} --api-key")
        if status == 404 or status < 400:
            return self._error(f"{problem}; check --url{'' if route == '/models' else ' and --served-model-name'}")
        return self._error(problem, _BadRequest if status in (400, 422) else SetupError)

    def _decode(self, data: bytes, kind: type[_T], what: str) -> _T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError):
            raise self._error(f"sent no OpenAI {what}, but {quoted(self._reason(data))}; check --url") from None

    def _reason(self, body: bytes) -> str:
        text = body.decode(errors="replace")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"]["message"])
        return one_line(text.replace(self.api_key, "KEY") if self.api_key else text)[:_MAX_REASON_CHARS] or "no reason"

    def _error(self, problem: str, kind: type[SetupError] = SetupError) -> SetupError:
        return kind(f"{self.address.name} ({self.address.url}) {problem}")


class ColdAndWarm:
    """The times to first token of several servers, for new prefixes (`cold`) and for known ones (`warm`)."""

    def __init__(self, endpoints: dict[str, Endpoint]) -> None:
        self._endpoints = endpoints
        self.samples: dict[str, dict[str, list[TtftSample]]] = {name: {"cold": [], "warm": []} for name in endpoints}

    def ask(self, name: str, group: str, prompt: list[int]) -> None:
        sample, _ = self._endpoints[name].complete(prompt)
        self.samples[name][group].append(sample)
        progress(f"{name}, {group} {len(self.samples[name][group])}: {sample.ttft_ms:,.0f} ms")

    def results(self, figure: str) -> dict[str, dict[str, Any]]:
        """By server. The speed-up compares `figure` of the two summaries."""
        summaries = {name: map(summary, groups.values()) for name, groups in self.samples.items()}
        return {
            name: {"speedup": round(cold[figure] / warm[figure], 2), "cold": cold, "warm": warm}
            for name, (cold, warm) in summaries.items()
        }


def http_session(**options: Any) -> aiohttp.ClientSession:
    """It opens any number of connections, and asks for no compression, which would hold tokens back."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=_SILENCE_S),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
        skip_auto_headers=["Accept", "User-Agent"],
        read_bufsize=_MAX_READ_BYTES // 2,  # a line may have twice as much
        **options,
    )


async def _body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_READ_BYTES)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


@contextlib.contextmanager
def open_endpoints(options: ServerOptions, prompts: Prompts, **settings: Any) -> Iterator[dict[str, Endpoint]]:
    """By name. Each has answered once. The URLs are tried before the cluster starts, which `settings` are for."""
    endpoints = {}
    for address in options.addresses:
        endpoints[address.name] = endpoint = Endpoint(address, options.api_key, options.served_model_name)
        if not endpoint.model:
            uvloop.run(endpoint.choose_model(options.model))
        endpoint.warm_up(prompts.prefix(_WARM_UP_TOKENS), prompts.text)
        progress(f"{address.name} serves {quoted(endpoint.model)}")
    with contextlib.ExitStack() as stack:
        if options.local:
            cluster = stack.enter_context(own_cluster(options, **settings))
            endpoints = {OWN_NAME: Endpoint(Address(OWN_NAME, f"http://{cluster.http_address}/v1"))} | endpoints
            endpoints[OWN_NAME].complete(prompts.prefix(_WARM_UP_TOKENS))
        yield endpoints
