"""The parameters that OpenAI's routes share."""

import dataclasses
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier_router.frontends.parameters import TTL_S, Hint, Int64, Parameters
from kvtier_router.request import FREE_TEXT, Chat, Output, Request, Retention

MAX_N = 128
_KEPT_BREAKPOINTS = 4  # OpenAI's clients leave those of earlier turns in place, and count on the latest winning


class Breakpoint(Struct):
    mode: Literal["explicit"]
    ttl: Literal["30m", "12h"] | None = None

    @property
    def ttl_s(self) -> float:
        return TTL_S[self.ttl or "30m"]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _CacheOptions(Struct):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: Literal["30m"] | None = None


class OpenAiParameters(Parameters, kw_only=True):
    stop: str | list[str] = []  # noqa: RUF012 (msgspec copies it)
    user: Hint = ""
    prompt_cache_retention: Literal["in_memory", "24h"] | None = None
    prompt_cache_options: _CacheOptions | None = None

    def openai_request(
        self,
        prompt: str | Chat | bytes,
        sampling: Sampling,
        breakpoints: list[Retention],
        output: Output = FREE_TEXT,
    ) -> Request:
        options = self.prompt_cache_options
        explicit = options is not None and options.mode == "explicit"
        retention = breakpoints[-_KEPT_BREAKPOINTS:]
        if options and not explicit:
            retention.append(Retention(TTL_S["30m"]))
        if self.prompt_cache_retention:
            retention.append(Retention(TTL_S["24h" if self.prompt_cache_retention == "24h" else "5m"]))
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        request = self.request(prompt, sampling, stop, retention, self.user, output)
        if self.prompt_cache_retention == "in_memory":
            request = dataclasses.replace(request, memory_only=True)
        # That is how OpenAI's clients turn caching off.
        return dataclasses.replace(request, cache_mode=CacheMode.OFF) if explicit and not breakpoints else request


class ChoicesParameters(OpenAiParameters, kw_only=True):
    """Those of the two routes whose answers have `choices`."""

    max_tokens: Int64 | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream_options: _StreamOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)
