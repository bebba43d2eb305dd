"""A request, in no protocol's shape."""

from dataclasses import dataclass, field
from typing import Any, Literal

from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.core.keys import unpack_tokens
from kvtier.core.modes import CacheMode, retention_problem
from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import Refusal

Json = dict[str, Any]

DEFAULT_MAX_TOKENS = 128
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_MAX_STOPS = 64
_MAX_STOP_CHARS = 1024
_MAX_SALT_CHARS = 4096
_MAX_LABEL_CHARS = 128


@dataclass(frozen=True, slots=True)
class Chat:
    """What the chat template gets, in the shapes that transformers documents.

    `content` is always a string. An answer's thought is its `reasoning_content`. An image is a marker in the content
    (`images/inline.py`).
    """

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    continue_last: bool = False  # the last message is the start of the answer
    effort: str = ""  # "none" turns thoughts off, and "on" or one of EFFORTS turns them on
    template_kwargs: Json = field(default_factory=dict)
    has_images: bool = False


@dataclass(frozen=True, slots=True, repr=False)
class Image:
    digest: bytes  # the SHA-256 of the file
    data: bytes


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None
    parameters: Json | None
    strict: bool = False

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True, slots=True)
class Output:
    """What a chat's answer may be: calls of which tools, and text in which shape."""

    tools: tuple[Tool, ...] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    names: list[str] | None = None  # if only these tools may be called
    parallel: bool = True
    schema: Json | None = None
    streamed: bool = False

    def callable_tools(self) -> dict[str, Tool]:
        names = None if self.names is None else set(self.names)
        return {tool.name: tool for tool in self.tools if self.mode != "none" and (names is None or tool.name in names)}

    @property
    def needs_grammar(self) -> bool:
        strict = any(tool.strict for tool in self.callable_tools().values())
        return self.schema is not None or self.mode == "required" or strict

    @property
    def is_constrained(self) -> bool:
        """A grammar also keeps the model to the tools that it may call, although the parser would do."""
        if not self.tools:
            return self.schema is not None
        return self.needs_grammar or (self.names is not None and self.mode == "auto")

    def problem(self) -> str | None:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            return "two tools have the same name"
        if unknown := [name for name in self.names or () if name not in names]:
            return f"tool_choice names {quoted(unknown[0])}, which is not among the tools"
        if self.mode == "required" and not self.callable_tools():
            return "tool_choice requires a call, but there are no tools that it allows"
        return None


FREE_TEXT = Output()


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
    prompt: str | Chat | bytes  # token ids are packed: a list takes ten times the memory
    sampling: Sampling
    stop: list[str]
    cache_salt: str
    cache_mode: CacheMode = CacheMode.ON
    retention: list[Retention] = field(default_factory=list)
    memory_only: bool = False
    routing_hint: str = ""
    output: Output = FREE_TEXT
    grammar: str = ""  # made from `output`, once the model is known
    left_to_model: frozenset[str] = frozenset()  # fields of `sampling` that take the model's default, if it has one
    ignored_fields: tuple[str, ...] = ()
    route: str = ""  # this and the next are the caller's labels
    prompt_version: str = ""
    images: dict[str, Image] = field(default_factory=dict)  # by their markers in the chat

    @property
    def conversation(self) -> str:
        """The key that keeps a conversation in one rollout group. Not the system prompt, which most chats share."""
        if self.routing_hint:
            return self.routing_hint
        if isinstance(self.prompt, Chat):
            return next((str(item.get("content")) for item in self.prompt.messages if item.get("role") == "user"), "")
        return self.prompt if isinstance(self.prompt, str) else str(unpack_tokens(self.prompt))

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
        if self.output is not FREE_TEXT:
            if self.sampling.ignore_eos and self.output.needs_grammar:
                return "ignore_eos cannot be combined with structured output, which ends with the end token"
            if problem := self.output.problem():
                return problem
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
        self.exact = exact
