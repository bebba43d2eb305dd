"""The parameters of OpenAI's `/v1/chat/completions`, and the chat that they describe."""

from typing import Any, Literal

from msgspec import Struct

from kvtier.runtime.refusal import invalid
from kvtier_router.frontends.exchange import Json
from kvtier_router.frontends.json_input import parse_object, shallow
from kvtier_router.frontends.openai.parameters import OpenAiParameters
from kvtier_router.frontends.parameters import MAX_INT64, TTL_S, CacheControl, Int64
from kvtier_router.frontends.tool_choice import Tool, ToolChoice
from kvtier_router.request import AfterTool, Chat, InMessage, Request, Retention

_KEPT_BREAKPOINTS = 4  # OpenAI's clients leave those of earlier turns in place, and count on the latest winning


class _Breakpoint(Struct):
    mode: Literal["explicit"]
    ttl: Literal["30m", "12h"] | None = None


class _TextPart(Struct, tag="text"):
    text: str
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: _Breakpoint | None = None


class _RefusalPart(Struct, tag="refusal"):
    refusal: str


class _CalledFunction(Struct):
    name: str
    arguments: str


class _Call(Struct, tag="function"):
    id: str
    function: _CalledFunction

    def for_template(self) -> Json:
        name = "the arguments string of a tool call"
        arguments = shallow(parse_object(self.function.arguments.encode() or b"{}", name), name)
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart | _RefusalPart] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    cache_control: CacheControl | None = None
    audio: None = None
    function_call: None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct, tag="function"):
    function: _Function
    cache_control: CacheControl | None = None


class _NamedChoice(Struct, tag="function"):
    function: _Function


class _AllowedTools(Struct):
    mode: Literal["required"]
    tools: list[_NamedChoice]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _AllowedTools


class _TextFormat(Struct, tag="text"):
    pass


class _ObjectFormat(Struct, tag="json_object"):
    pass


class _NamedSchema(Struct):
    schema: dict[str, Any] = {}


class _SchemaFormat(Struct, tag="json_schema"):
    json_schema: _NamedSchema


class ChatParameters(OpenAiParameters, kw_only=True):
    messages: list[_Message]
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Int64 = 0
    tools: list[_Tool] = []  # noqa: RUF012 (msgspec copies it)
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _TextFormat | _ObjectFormat | _SchemaFormat | None = None

    def chat_request(self, tools: list[Tool]) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true")
        limits = (self.max_completion_tokens, self.max_tokens, MAX_INT64)
        max_tokens = next(limit for limit in limits if limit is not None)
        sampling = self.sampling(max_tokens, self.top_logprobs if self.logprobs else None)
        messages = [_for_template(message, index) for index, message in enumerate(self.messages)]
        chat = Chat(messages, [tool.for_template() for tool in tools])
        return self.openai_request(chat, sampling, self._breakpoints())

    def offered_tools(self) -> list[Tool]:
        functions = (tool.function for tool in self.tools)
        return [Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions]

    def choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=self.parallel_tool_calls)
        named = [choice] if isinstance(choice, _NamedChoice) else choice.allowed_tools.tools
        if not named:
            raise invalid("tool_choice requires a call, but allows no tool")
        return ToolChoice("required", [tool.function.name for tool in named])

    def schema(self) -> Json | None:
        if isinstance(self.response_format, _SchemaFormat):
            return self.response_format.json_schema.schema
        return {"type": "object"} if isinstance(self.response_format, _ObjectFormat) else None

    def _breakpoints(self) -> list[Retention]:
        found = [
            Retention(tool.cache_control.ttl_s, AfterTool(index))
            for index, tool in enumerate(self.tools)
            if tool.cache_control
        ]
        for index, message in enumerate(self.messages):
            if isinstance(message.content, list):
                chars = 0
                for part in message.content:
                    chars += len(_text(part))
                    if isinstance(part, _TextPart) and (ttl_s := _ttl_s(part)):
                        found.append(Retention(ttl_s, InMessage(index, chars)))
            if message.cache_control:
                found.append(Retention(message.cache_control.ttl_s, InMessage(index)))
        return found[-_KEPT_BREAKPOINTS:]


def _for_template(message: _Message, index: int) -> Json:
    content = message.content
    if isinstance(content, list):
        content = "".join(map(_text, content))
    elif content is None and message.role != "assistant":
        raise invalid(f"messages[{index}] has no content")
    fields: Json = {"role": "system" if message.role == "developer" else message.role, "content": content or ""}
    if message.name:
        fields["name"] = message.name
    if message.tool_calls:
        fields["tool_calls"] = [call.for_template() for call in message.tool_calls]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    return fields


def _text(part: _TextPart | _RefusalPart) -> str:
    return part.text if isinstance(part, _TextPart) else part.refusal


def _ttl_s(part: _TextPart) -> float | None:
    if part.prompt_cache_breakpoint:
        return TTL_S[part.prompt_cache_breakpoint.ttl or "30m"]
    return part.cache_control.ttl_s if part.cache_control else None
