"""The parameters of OpenAI's `/v1/chat/completions`, and the chat that they describe."""

import contextlib
from typing import Any, Literal

import msgspec
from msgspec import Struct

from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.frontends.openai.parameters import Breakpoint, ChoicesParameters
from kvtier_router.frontends.parameters import MAX_INT64, CacheControl, Effort, Int64, template_variables, with_images
from kvtier_router.frontends.transcript import Transcript, arguments_of, without_attribution
from kvtier_router.request import FREE_TEXT, AfterTool, Chat, Image, Json, Output, Request, Retention, Tool

_SYSTEM_ROLES = ("system", "developer")
_Role = Literal["system", "developer", "user", "assistant", "tool"]


class _TextPart(Struct, tag="text"):
    text: str
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: Breakpoint | None = None


class _ImageUrl(Struct):
    url: str
    detail: str | None = None


class _ImagePart(Struct, tag="image_url"):
    image_url: _ImageUrl | str
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: Breakpoint | None = None


class _RefusalPart(Struct, tag="refusal"):
    refusal: str


class _ThinkingPart(Struct, tag="thinking"):
    thinking: str = ""


class _CalledFunction(Struct):
    name: str
    arguments: str


class _Call(Struct, tag="function"):
    id: str
    function: _CalledFunction


class _PlainMessage(Struct, forbid_unknown_fields=True, gc=False):
    role: _Role
    content: str


class _Message(Struct):
    role: _Role
    content: str | list[_TextPart | _ImagePart | _RefusalPart | _ThinkingPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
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
    mode: Literal["auto", "required"]
    tools: list[_NamedChoice]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _AllowedTools


class _TextFormat(Struct, tag="text"):
    pass


class _ObjectFormat(Struct, tag="json_object"):
    pass


class _NamedSchema(Struct):
    schema: dict[str, Any] = {}
    name: str | None = None
    strict: bool | None = None  # every schema is enforced


class _SchemaFormat(Struct, tag="json_schema"):
    json_schema: _NamedSchema


class _Thinking(Struct):
    """DeepSeek's and GLM's APIs have this, as Anthropic's does."""

    type: Literal["enabled", "adaptive", "disabled"]


class _Reasoning(Struct):
    """As OpenRouter has it."""

    effort: Effort | None = None
    enabled: bool | None = None


class ChatParameters(ChoicesParameters, kw_only=True):
    messages: list[_Message]
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Int64 = 0
    tools: list[_Tool] = []  # noqa: RUF012 (msgspec copies it)
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _TextFormat | _ObjectFormat | _SchemaFormat | None = None
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning | None = None
    thinking: _Thinking | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def chat_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise invalid("add_generation_prompt must be the opposite of continue_final_message; leave it out")
        if self.max_tokens == 0:
            raise invalid("max_tokens is 0; it must be at least 1")
        limits = (self.max_completion_tokens, self.max_tokens, MAX_INT64)
        max_tokens = next(limit for limit in limits if limit is not None)
        sampling = self.sampling(max_tokens, self.top_logprobs if self.logprobs else None)
        messages, breakpoints, images = self._transcript()
        if self.continue_final_message and not (
            messages and messages[-1]["content"] and "tool_calls" not in messages[-1]
        ):
            raise invalid("continue_final_message needs a last message that has text, and no tool calls")
        output = self._output()
        tools, variables = [tool.for_template() for tool in output.tools], template_variables(self.chat_template_kwargs)
        chat = Chat(messages, tools, self.continue_final_message, self._effort(), variables)
        if images and any(map(_sets_detail, self.messages)):
            self.ignore("messages[].content[].image_url.detail")
        return with_images(self.openai_request(chat, sampling, breakpoints, output), images)

    def _effort(self) -> str:
        reasoning = self.reasoning or _Reasoning()
        if (self.thinking and self.thinking.type == "disabled") or reasoning.enabled is False:
            return "none"
        return self.reasoning_effort or reasoning.effort or ("on" if self.thinking or reasoning.enabled else "")

    def _output(self) -> Output:
        choice, form = self.tool_choice, self.response_format
        if not (self.tools or form) and choice == "auto":
            return FREE_TEXT
        mode: Literal["none", "auto", "required"]
        if isinstance(choice, _NamedChoice):
            mode, names = "required", [choice.function.name]
        elif isinstance(choice, _AllowedChoice):
            mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            mode, names = choice, None
        functions = (tool.function for tool in self.tools)
        tools = tuple(Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions)
        schema = {"type": "object"} if isinstance(form, _ObjectFormat) else None
        schema = form.json_schema.schema if isinstance(form, _SchemaFormat) else schema
        return Output(tools, mode, names, self.parallel_tool_calls, schema, self.stream)

    def _transcript(self) -> tuple[list[Json], list[Retention], dict[str, Image]]:
        transcript = Transcript()
        for index, tool in enumerate(self.tools):
            if tool.cache_control:
                transcript.retain(tool.cache_control.ttl_s, AfterTool(index))
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{index}] has no content")
            _add_message(transcript, message)
        return transcript.messages(), transcript.breakpoints, transcript.images.by_marker


class _PlainChatParameters(ChatParameters, kw_only=True):
    """Most chats have only roles and texts, and need none of a transcript's work."""

    messages: list[_PlainMessage]  # type: ignore[assignment]

    def _transcript(self) -> tuple[list[Json], list[Retention], dict[str, Image]]:
        for message in self.messages:
            if message.role in _SYSTEM_ROLES:
                message.role, message.content = "system", without_attribution(message.content)
        return msgspec.to_builtins(self.messages), [], {}


def chat_parameters(body: Json) -> ChatParameters:
    if not body.get("tools"):
        with contextlib.suppress(Refusal):
            return _PlainChatParameters.of(body)
    return ChatParameters.of(body)


def _sets_detail(message: _Message) -> bool:
    """The model's processor alone chooses an image's resolution."""
    urls = (part.image_url for part in message.content or () if isinstance(part, _ImagePart))
    return isinstance(message.content, list) and any(getattr(url, "detail", None) not in (None, "auto") for url in urls)


def _add_message(transcript: Transcript, message: _Message) -> None:
    fields = {"name": message.name, "tool_call_id": message.tool_call_id}
    role = "system" if message.role in _SYSTEM_ROLES else message.role
    transcript.begin(role, **{name: value for name, value in fields.items() if value})
    transcript.add_thought(message.reasoning_content or message.reasoning or "")
    for part in [_TextPart(message.content)] if isinstance(message.content, str) else message.content or ():
        if isinstance(part, _RefusalPart):
            transcript.add_text(part.refusal)
        elif isinstance(part, _ThinkingPart):
            transcript.add_thought(part.thinking)
        else:
            if isinstance(part, _ImagePart):
                url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
                transcript.add_image(transcript.images.add_url(url))
            else:
                transcript.add_text(part.text)
            if control := part.prompt_cache_breakpoint or part.cache_control:
                transcript.retain_text(control.ttl_s)
    for call in message.tool_calls or ():
        transcript.add_call(call.id, call.function.name, arguments_of(call.function.arguments))
    if message.cache_control:
        transcript.retain(message.cache_control.ttl_s)
