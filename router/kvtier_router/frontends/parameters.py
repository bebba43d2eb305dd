"""The parameters that all HTTP routes have, and the rule for those that we do not implement."""

import secrets
from typing import Annotated, ClassVar, Literal, Self

from msgspec import Meta, Struct

from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import invalid
from kvtier_router.frontends.exchange import Json
from kvtier_router.frontends.json_input import typed
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Chat, Request, Retention

MAX_INT64 = 2**63 - 1
Int64 = Annotated[int, Meta(ge=-MAX_INT64 - 1, le=MAX_INT64)]
Hint = Annotated[str, Meta(max_length=4096)]
TTL_S = {"5m": 300.0, "30m": 1800.0, "1h": 3600.0, "12h": 43_200.0, "24h": 86_400.0}


class CacheControl(Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None

    @property
    def ttl_s(self) -> float:
        return TTL_S[self.ttl or "5m"]


class Parameters(Struct, kw_only=True):
    """Null is the same as absent. A name that is neither a field nor listed below is refused."""

    HARMLESS: ClassVar[frozenset[str]] = frozenset()  # ignored, because they do not change the output
    NEUTRAL: ClassVar[dict[str, tuple[object, ...]]] = {}  # accepted only with one of these values

    model: str = ""
    stream: bool = False
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=MAX_INT64)] = 0  # -1 is vLLM's spelling of 0
    seed: Int64 | None = None
    ignore_eos: bool = False
    cache_salt: str = ""
    cache_mode: str = "on"
    cache_control: CacheControl | None = None
    prompt_cache_key: Hint = ""
    route: str = ""
    prompt_version: str = ""

    @classmethod
    def of(cls, body: Json) -> Self:
        given = {name: value for name, value in body.items() if value is not None}
        for name, value in given.items():
            if name in cls.__struct_fields__ or name in cls.HARMLESS:
                continue
            if name not in cls.NEUTRAL:
                raise invalid(f"the parameter {quoted(name)} is not supported; leave it out")
            if value not in cls.NEUTRAL[name]:
                raise invalid(f"the parameter {quoted(name)} is supported only as {cls.NEUTRAL[name][0]!r}")
        return typed(given, cls)

    def model_name(self, pipeline: Pipeline) -> str:
        """For the answer: a request need not name the only model."""
        return self.model or pipeline.only_model()

    def sampling(self, max_tokens: int, logprobs: int | None = None) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
        )

    def request(
        self, prompt: str | Chat | list[int], sampling: Sampling, stop: list[str], retention: list[Retention], user: str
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
            routing_hint=self.prompt_cache_key or user,
            route=self.route,
            prompt_version=self.prompt_version,
        )
