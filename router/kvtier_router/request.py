"""A request and its answer, in no protocol's shape."""

from dataclasses import dataclass

from kvtier.sampling import Sampling
from kvtier.v1 import inference_pb2 as pb

DEFAULT_MAX_TOKENS = 128
_MAX_STOPS = 64
_MAX_STOP_CHARS = 1024
_MAX_SALT_CHARS = 4096


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[dict[str, str]]


@dataclass(frozen=True, slots=True, repr=False)
class Request:
    model: str
    prompt: str | Chat | list[int]
    sampling: Sampling
    stop: list[str]
    cache_salt: str

    def problem(self) -> str | None:
        if len(self.stop) > _MAX_STOPS:
            return f"there are {len(self.stop)} stop strings; the limit is {_MAX_STOPS}"
        for stop in self.stop:
            if not 0 < len(stop) <= _MAX_STOP_CHARS:
                return f"a stop string has {len(stop)} characters; it must have 1 to {_MAX_STOP_CHARS}"
        if len(self.cache_salt) > _MAX_SALT_CHARS:
            return f"cache_salt has {len(self.cache_salt)} characters; the limit is {_MAX_SALT_CHARS}"
        return self.sampling.problem()


@dataclass(frozen=True, slots=True)
class Delta:
    """One token of an answer, and the text that is certain now."""

    text: str
    token_id: int
    logprobs: pb.TokenLogprobs | None
    finish_reason: pb.FinishReason
    prompt_tokens: int
    cache: pb.CacheReport
