"""A client of any OpenAI-compatible server, which times the tokens of a streamed completion.

It connects to the given address alone: it follows no redirect and uses no proxy.
"""

import contextlib
import http.client
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import msgspec

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.core.units import MIB
from kvtier_tools.bench.samples import Sample, ms_since

_T = TypeVar("_T")

_CONNECT_S = 10.0
_SILENCE_S = 600.0
_MAX_READ_BYTES = 4 * MIB
_MAX_REASON_CHARS = 200
_LENGTH_TOLERANCE = 0.01  # and one token, since a server may add a start token


@dataclass(frozen=True)
class Address:
    name: str
    url: str  # up to and with /v1

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `[NAME=]URL`. The URL may end before `/v1`, with it, or with one of its routes."""
        name, equals, url = text.partition("=")
        if not equals or "://" in name:
            name, url = "", text
        if "@" in url:  # not shown, because it may hold a password
            raise SetupError("--url must hold no user or password; give a key with --api-key")
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
        except ValueError:
            valid = False
        if not (valid and url.isascii() and text.isprintable() and " " not in url):
            raise SetupError(f"--url {quoted(text)} is not [NAME=]URL, like vllm=http://127.0.0.1:8000")
        path = parts.path.rstrip("/")
        for ending in ("/chat/completions", "/completions", "/models", "/v1"):
            path = path.removesuffix(ending)
        return cls(name or parts.netloc, f"{parts.scheme}://{parts.netloc}{path}/v1")


@dataclass(frozen=True)
class Streamed:
    sample: Sample
    step_ms: float | None  # the mean time for each token after the first, if there was one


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
    address: Address
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    as_text: Callable[[list[int]], str] | None = None  # for a server that takes no token ids

    @property
    def name(self) -> str:
        return self.address.name

    def choose_model(self, preferred: str) -> None:
        with self._connection() as connection:
            body = self._call(connection, "/models", None).read(_MAX_READ_BYTES)
        names = [model.id for model in self._decode(body, _Models, "list of models").data]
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

    def complete(self, prompt: list[int], max_tokens: int = 1) -> Streamed:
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
        with self._connection() as connection:
            started_at = time.perf_counter()
            for chunk in self._chunks(self._call(connection, "/completions", body)):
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
        return Streamed(Sample(arrivals_ms[0], usage.prompt_tokens, cached_tokens, report.by_tier), step_ms)

    def _check_length(self, sent: int, counted: int | None) -> None:
        if counted is not None and abs(counted - sent) > 1 + sent * _LENGTH_TOLERANCE:
            advice = "give its tokenizer with --model" if self.as_text else "check its context length"
            raise self._error(f"counted {counted} tokens in a prompt of {sent}; {advice}")

    def _chunks(self, response: http.client.HTTPResponse) -> Iterator[_Chunk]:
        if (kind := response.headers.get_content_type()) != "text/event-stream":
            raise self._error(f"does not stream: it answered with {quoted(kind)}, so no first token can be timed")
        while line := response.readline(_MAX_READ_BYTES):
            if line.startswith(b"data:"):
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                if (chunk := self._decode(data, _Chunk, "chunk of a completion")).error:
                    raise self._error(f"failed in its stream: {self._reason(data)}")
                yield chunk

    @contextlib.contextmanager
    def _connection(self) -> Iterator[http.client.HTTPConnection]:
        """Already connected, so that no handshake is timed."""
        parts = urlsplit(self.address.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(parts.netloc, timeout=_CONNECT_S)) as connection:
                connection.connect()
                connection.sock.settimeout(_SILENCE_S)
                yield connection
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise self._error(f"did not answer: {one_line(error)[:_MAX_REASON_CHARS]}; check --url") from None

    def _call(self, connection: http.client.HTTPConnection, route: str, body: bytes | None) -> http.client.HTTPResponse:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        connection.request("POST" if body else "GET", urlsplit(self.address.url).path + route, body, headers)
        response = connection.getresponse()
        if response.status == http.HTTPStatus.OK:
            return response
        problem = f"answered {route} with {response.status}: {self._reason(response.read(_MAX_READ_BYTES))}"
        if response.status in (401, 403):
            raise self._error(f"{problem}; {'check' if self.api_key else 'give'} --api-key")
        if response.status == 404 or response.status < 400:
            raise self._error(f"{problem}; check --url{' and --served-model-name' if body else ''}")
        raise self._error(problem, _BadRequest if response.status in (400, 422) else SetupError)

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
        return kind(f"{self.name} ({self.address.url}) {problem}")
