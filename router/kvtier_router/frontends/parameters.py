"""The parameters that all HTTP routes have."""

import dataclasses
import itertools
import secrets
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import invalid
from kvtier_router.frontends.fields import check_unknown, unread_fields
from kvtier_router.request import FREE_TEXT, Chat, Image, Json, Output, Request, Retention
from kvtier_router.text.chat_rendering import RESERVED_VARIABLES
from kvtier_router.text.json_input import shallow, typed

MAX_INT64 = 2**63 - 1
Int64 = Annotated[int, Meta(ge=-MAX_INT64 - 1, le=MAX_INT64)]
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Hint = Annotated[str, Meta(max_length=4096)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TTL_S = {"5m": 300.0, "30m": 1800.0, "1h": 3600.0, "12h": 43_200.0, "24h": 86_400.0}

_MAX_UNREAD = 4096
_MODELS_DEFAULTS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
)


class CacheControl(Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None

    @property
    def ttl_s(self) -> float:
        return TTL_S[self.ttl or "5m"]


class Parameters(Struct, kw_only=True):
    """Null is the same as absent."""

    model: str = ""
    stream: bool = False
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=MAX_INT64)] = 0  # -1 is vLLM's spelling of 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: Int64 = 0
    logit_bias: dict[Annotated[str, Meta(pattern=r"\A[0-9]{1,9}\Z")], float] | None = None
    stop_token_ids: tuple[TokenId, ...] = ()
    seed: Int64 | None = None
    ignore_eos: bool = False
    cache_salt: str = ""
    cache_mode: str = "on"
    memory_only: bool = False
    cache_control: CacheControl | None = None
    prompt_cache_key: Hint = ""
    route: str = ""
    prompt_version: str = ""
    # `of` sets these two.
    ignored_fields: tuple[str, ...] = ()
    left_to_model: frozenset[str] = frozenset()

    @classmethod
    def of(cls, body: Json) -> Self:
        given = {name: value for name, value in body.items() if value is not None}
        for name in (ignored := check_unknown(given, cls)):
            del given[name]
        read = typed(given, cls)
        inner = (name for name in unread_fields(given, read, "") if not name.startswith("."))
        read.ignored_fields = (*ignored, *dict.fromkeys(itertools.islice(inner, _MAX_UNREAD)))
        read.left_to_model = _MODELS_DEFAULTS.difference(given)
        return read

    def ignore(self, name: str) -> None:
        self.ignored_fields += (name,)

    def sampling(self, max_tokens: int, logprobs: int | None = None, *, prompt_logprobs: bool = False) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            min_p=self.min_p,
            min_tokens=self.min_tokens,
            logit_bias=tuple({int(key): bias for key, bias in self.logit_bias.items()}.items())
            if self.logit_bias
            else (),
            stop_token_ids=self.stop_token_ids,
        )

    def request(
        self,
        prompt: str | Chat | bytes,
        sampling: Sampling,
        stop: list[str],
        retention: list[Retention],
        user: str,
        output: Output = FREE_TEXT,
    ) -> Request:
        try:
            mode = CacheMode.parse(self.cache_mode)
        except ValueError as error:
            raise invalid(f"cache_mode: {error}") from None
        if self.cache_control:
            retention = [*retention, Retention(self.cache_control.ttl_s)]
        return Request(
            model=self.model,
            prompt=prompt,
            sampling=sampling,
            stop=stop,
            cache_salt=self.cache_salt,
            cache_mode=mode,
            retention=retention,
            memory_only=self.memory_only,
            routing_hint=self.prompt_cache_key or user,
            output=_checked(output),
            left_to_model=self.left_to_model,
            ignored_fields=self.ignored_fields,
            route=self.route,
            prompt_version=self.prompt_version,
        )


def with_images(request: Request, images: dict[str, Image]) -> Request:
    if not (images and isinstance(request.prompt, Chat)):
        return request
    return dataclasses.replace(request, prompt=dataclasses.replace(request.prompt, has_images=True), images=images)


def template_variables(given: dict[str, Any] | None) -> Json:
    if given and (reserved := sorted(RESERVED_VARIABLES.intersection(given))):
        raise invalid(f"chat_template_kwargs cannot set {quoted(reserved[0])}, which the router supplies; leave it out")
    return shallow(given, "chat_template_kwargs") if given else {}


def _checked(output: Output) -> Output:
    """Templates and the grammar compiler recurse."""
    for tool in output.tools:
        shallow(tool.parameters or {}, f"the schema of the tool {quoted(tool.name)}")
    if output.schema:
        shallow(output.schema, "the JSON schema")
    return output
