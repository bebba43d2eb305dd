"""A request and its answer, in no protocol's shape."""

from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode
from msgspec import Struct

from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode, retention_problem
from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import inference_pb2 as pb

DEFAULT_MAX_TOKENS = 128
_MAX_STOPS = 64
_MAX_STOP_CHARS = 1024
_MAX_SALT_CHARS = 4096
_MAX_LABEL_CHARS = 128


@dataclass(frozen=True, slots=True)
class Chat:
    """What the chat template gets, in the shapes that transformers documents.

    `content` is always a string. An answer's thought is its `reasoning_content`.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    continue_last: bool = False  # the last message is the start of the answer
    effort: str = ""  # "none" turns thoughts off, "on" turns them on, and a level does so too
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class InMessage:
    """The position after `chars` characters of a message's content, or after the whole message."""

    index: int
    chars: int | None = None


@dataclass(frozen=True, slots=True)
class AfterTool:
    index: int


ChatPosition = InMessage | AfterTool


@dataclass(frozen=True, slots=True)
class Retention:
    """Keep a prefix: up to a position in a chat, so many tokens, or the whole prompt."""

    ttl_s: float
    end: ChatPosition | int | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Request:
    model: str
    prompt: str | Chat | list[int]
    sampling: Sampling
    stop: list[str]
    cache_salt: str
    cache_mode: CacheMode = CacheMode.ON
    retention: list[Retention] = field(default_factory=list)
    routing_hint: str = ""
    grammar: str = ""  # made by `kvtier_router.text.grammars`
    route: str = ""  # this and the next are the caller's labels
    prompt_version: str = ""

    @property
    def conversation(self) -> str:
        """The key that keeps a conversation in one rollout group. Not the system prompt, which most chats share."""
        if self.routing_hint:
            return self.routing_hint
        if isinstance(self.prompt, Chat):
            return next((str(item.get("content")) for item in self.prompt.messages if item.get("role") == "user"), "")
        return str(self.prompt)

    def problem(self) -> str | None:
        if len(self.stop) > _MAX_STOPS:
            return f"there are {len(self.stop)} stop strings; the limit is {_MAX_STOPS}"
        for stop in self.stop:
            if not 0 < len(stop) <= _MAX_STOP_CHARS:
                return f"a stop string has {len(stop)} characters; it must have 1 to {_MAX_STOP_CHARS}"
        if len(self.cache_salt) > _MAX_SALT_CHARS:
            return f"cache_salt has {len(self.cache_salt)} characters; the limit is {_MAX_SALT_CHARS}"
        for name, label in (("route", self.route), ("prompt_version", self.prompt_version)):
            if len(label) > _MAX_LABEL_CHARS or not label.isprintable():
                return f"{name} is {quoted(label)}; it must be at most {_MAX_LABEL_CHARS} printable characters"
        if self.grammar and self.sampling.ignore_eos:
            return "ignore_eos cannot be combined with structured output, which ends with the end token"
        return self.sampling.problem() or retention_problem([retention.ttl_s for retention in self.retention])


class ContextOverflow(Refusal):
    """A prompt that is too long. Agents shorten their history on it, so each API has its own words for it."""

    def __init__(self, context_tokens: int, prompt_tokens: int, *, exact: bool = True) -> None:
        """Unless it is `exact`, the prompt has at least `prompt_tokens`."""
        count = f"{'' if exact else 'at least '}{prompt_tokens}"
        message = f"the prompt has {count} tokens; the model's context length is {context_tokens}"
        super().__init__(StatusCode.INVALID_ARGUMENT, message)
        self.context_tokens = context_tokens
        self.prompt_tokens = prompt_tokens


class Delta(Struct, frozen=True, gc=False):
    """One token of an answer, and the text that is certain now."""

    text: str
    token_id: int
    logprobs: pb.TokenLogprobs | None
    finish_reason: pb.FinishReason
    prompt_tokens: int
    cache: pb.CacheReport
    matched_stop: str | None
    more: bool = False  # the next one follows without a wait, so the two can be written together
