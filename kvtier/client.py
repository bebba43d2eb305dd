"""A small client for the router's gRPC API, blocking and asyncio."""

import json
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

from kvtier.answers import Chunk, Completion, join_chunks, read_chunk
from kvtier.core import keepalive
from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode
from kvtier.core.units import MIB
from kvtier.runtime.addresses import DEFAULT_ROUTER
from kvtier.v1 import inference_pb2 as pb
from kvtier.v1.inference_pb2_grpc import InferenceStub

_Prompt = str | Sequence[int] | Sequence[Mapping[str, str | Sequence[bytes]]]
_Tls = bool | str | Path
_CHANNEL_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),  # a new client does not inherit an old one's back-off
    ("grpc.max_receive_message_length", 32 * MIB),  # for a prompt's log-probabilities
]
_SAMPLING_OPTIONS = frozenset(pb.SamplingOptions.DESCRIPTOR.fields_by_name)
_CHAT_OPTIONS = ("reasoning_effort", "continue_final_message")


class _Options(TypedDict, total=False):
    """Fields of `GenerateRequest`, its `SamplingOptions` and its `Chat`. None leaves a field at its default."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    min_p: float | None
    min_tokens: int | None
    logit_bias: Mapping[int, float] | None
    stop_token_ids: Sequence[int] | None
    reasoning_effort: str | None  # this and the next are for chats
    continue_final_message: bool | None
    cache_salt: str | None
    cache_mode: str | None  # "on", "read_only" or "off"
    retention: Sequence[Mapping[str, float]] | None  # each {"ttl_s": ...}, and "tokens" for less than the whole prompt
    memory_only: bool | None  # its blocks stay off every disk
    prompt_cache_key: str | None
    json_schema: Mapping[str, Any] | None
    route: str | None  # this and the next are your own labels, for metrics, logs and traces
    prompt_version: str | None


class RequestError(Exception):
    """A call failed. `code` is its `grpc.StatusCode`, `message` says why, and `request_id` is None if it got none."""

    def __init__(self, code: grpc.StatusCode, message: str, request_id: str | None = None) -> None:
        super().__init__(code, message)
        self.request_id = request_id
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Client:
    """Calls a router; threads may share one. `timeout_s` bounds each whole call.

    `tls` is True to trust the usual authorities, or the path of the one that signed the router's certificate.
    """

    def __init__(
        self,
        router: str = DEFAULT_ROUTER,
        *,
        api_key: str | None = None,
        timeout_s: float | None = None,
        tls: _Tls = False,
    ) -> None:
        self._call_options = _call_options(api_key, timeout_s)
        self._channel = _channel(grpc, router, tls)
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: _Prompt, **options: Unpack[_Options]) -> Completion:
        """Answer text, token ids, or chat messages given as `{"role": ..., "content": ...}`.

        An earlier answer's message may also have its `thought`. A message's `images` is a list of files, as bytes.
        """
        return join_chunks(list(self.stream(prompt, **options)))

    def stream(self, prompt: _Prompt, **options: Unpack[_Options]) -> Generator[Chunk, None, None]:
        """Like `generate`, a piece at a time. Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, options), **self._call_options)
        try:
            for response in call:
                yield read_chunk(response)
        except grpc.RpcError as error:
            raise _failure(error) from None
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that uses it."""

    def __init__(
        self,
        router: str = DEFAULT_ROUTER,
        *,
        api_key: str | None = None,
        timeout_s: float | None = None,
        tls: _Tls = False,
    ) -> None:
        self._call_options = _call_options(api_key, timeout_s)
        self._channel = _channel(grpc.aio, router, tls)
        self._stub = InferenceStub(self._channel)

    async def generate(self, prompt: _Prompt, **options: Unpack[_Options]) -> Completion:
        return join_chunks([chunk async for chunk in self.stream(prompt, **options)])

    async def stream(self, prompt: _Prompt, **options: Unpack[_Options]) -> AsyncGenerator[Chunk, None]:
        call = self._stub.Generate(_request(prompt, options), **self._call_options)
        try:
            async for response in call:
                yield read_chunk(response)
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _failure(error: Any) -> RequestError:
    trailer = dict(tuple(error.trailing_metadata() or ()))
    return RequestError(error.code(), error.details() or "", trailer.get("x-request-id"))


def _channel(api: Any, router: str, tls: _Tls) -> Any:
    options = [*_CHANNEL_OPTIONS, *keepalive.CLIENT_OPTIONS]
    if router.startswith(("127.", "localhost:", "[::1]:")):
        options.append(("grpc.enable_http_proxy", 0))  # a proxy's loopback is not ours
    if not tls:
        return api.insecure_channel(router, options)
    authority = None if tls is True else Path(tls).read_bytes()
    return api.secure_channel(router, grpc.ssl_channel_credentials(authority), options)


def _call_options(api_key: str | None, timeout_s: float | None) -> dict[str, Any]:
    api_key = (api_key or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise RequestError(grpc.StatusCode.UNAUTHENTICATED, "the API key must be printable ASCII")
    return {"metadata": [("authorization", f"Bearer {api_key}")] if api_key else None, "timeout": timeout_s}


def _request(prompt: Any, options: _Options) -> pb.GenerateRequest:
    fields: dict[str, Any] = dict(options)
    if unknown := fields.keys() - _Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(_Options.__annotations__)}")
    if isinstance(prompt, str | bytes):
        fields["prompt"] = prompt
    elif not hasattr(prompt, "__len__"):
        raise TypeError(f"the prompt must be text, token ids or chat messages, not {type(prompt).__name__}")
    elif len(prompt) and isinstance(next(iter(prompt)), Mapping):
        if any(message.get(name) is None for message in prompt for name in ("role", "content")):
            raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, "every chat message needs a role and a content")
        fields["chat"] = {"messages": [dict(message) for message in prompt]}
    else:
        fields["tokens"] = {"ids": prompt}
    request = pb.GenerateRequest()
    for name, value in fields.items():
        if name in _CHAT_OPTIONS and "chat" not in fields:
            if value:
                raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{name} needs a prompt of chat messages")
            continue
        try:
            request.MergeFrom(pb.GenerateRequest(**_placed(name, _on_the_wire(name, value))))
        except (TypeError, ValueError) as error:
            reason = "it is not valid Unicode" if isinstance(error, UnicodeError) else error
            raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{name} is {quoted(value)}: {reason}") from None
    return request


def _placed(name: str, value: Any) -> dict[str, Any]:
    if name in _CHAT_OPTIONS:
        return {"chat": {name: value}}
    return {"sampling": {name: value}} if name in _SAMPLING_OPTIONS else {name: value}


def _on_the_wire(name: str, value: Any) -> Any:
    if name == "stop" and isinstance(value, str):
        return [value]
    if name == "cache_mode" and value is not None:
        return int(CacheMode.parse(value))
    if name == "logit_bias" and value is not None:
        return dict(value)
    if name == "json_schema" and value is not None:
        return json.dumps(value)
    return value
