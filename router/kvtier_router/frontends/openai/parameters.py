"""The parameters that OpenAI's two routes share."""

import dataclasses
from typing import ClassVar, Literal

from msgspec import Struct

from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier_router.frontends.parameters import TTL_S, Hint, Int64, Parameters
from kvtier_router.request import Chat, Request, Retention


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _CacheOptions(Struct):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: Literal["30m"] | None = None


class OpenAiParameters(Parameters, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = frozenset(
        {"metadata", "prediction", "safety_identifier", "service_tier", "store"}
    )
    NEUTRAL: ClassVar[dict[str, tuple[object, ...]]] = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
        # Clients written for vLLM send these.
        "repetition_penalty": (1,),
        "min_p": (0,),
        "min_tokens": (0,),
        "skip_special_tokens": (True,),
    }

    max_tokens: Int64 | None = None
    stop: str | list[str] = []  # noqa: RUF012 (msgspec copies it)
    stream_options: _StreamOptions | None = None
    user: Hint = ""
    prompt_cache_retention: Literal["in_memory", "24h"] | None = None
    prompt_cache_options: _CacheOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def openai_request(
        self, prompt: str | Chat | list[int], sampling: Sampling, breakpoints: list[Retention]
    ) -> Request:
        options = self.prompt_cache_options
        explicit = options is not None and options.mode == "explicit"
        retention = list(breakpoints)
        if options and not explicit:
            retention.append(Retention(TTL_S["30m"]))
        if self.prompt_cache_retention:
            retention.append(Retention(TTL_S["24h" if self.prompt_cache_retention == "24h" else "5m"]))
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        request = self.request(prompt, sampling, stop, retention, self.user)
        # That is how OpenAI's clients turn caching off.
        return dataclasses.replace(request, cache_mode=CacheMode.OFF) if explicit and not breakpoints else request
