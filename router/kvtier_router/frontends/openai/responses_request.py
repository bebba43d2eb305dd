"""The parameters of OpenAI's `/v1/responses`, and the chat that they describe.

Templates know only functions. So a custom tool becomes a function with one string, and a tool in a namespace gets the
namespace as a prefix.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from msgspec import Struct

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import invalid
from kvtier_router.frontends.openai.parameters import Breakpoint, OpenAiParameters
from kvtier_router.frontends.parameters import MAX_INT64, Effort, Int64, template_variables, with_images
from kvtier_router.frontends.transcript import Transcript, arguments_of, unwrap_thought
from kvtier_router.request import Chat, Json, Output, Request, Tool

CUSTOM_INPUT = "input"
_CUSTOM_SCHEMA = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}
_DEFAULT_NAMESPACE = "functions"
_OWN_TOOLS = ("function", "custom", "namespace", None)


class _Part(Struct):
    type: Literal["input_text", "input_image", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_id: str | None = None
    detail: str | None = None
    prompt_cache_breakpoint: Breakpoint | None = None
    annotations: Any = None  # this and the next are ours, sent back
    logprobs: Any = None


class _Function(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _InputFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class _Custom(Struct, tag="custom"):
    name: str
    description: str | None = None
    format: _InputFormat | None = None


class _Namespace(Struct, tag="namespace"):
    name: str
    tools: list[_Function | _Custom]
    description: str | None = None


_Tool = _Function | _Custom | _Namespace


class _Item(Struct, kw_only=True):
    id: str | None = None
    status: str | None = None


class _Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Reasoning(_Item, tag="reasoning"):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(_Item, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _FunctionOutput(_Item, tag="function_call_output"):
    call_id: str
    output: str | list[_Part]


class _CustomOutput(_FunctionOutput, tag="custom_tool_call_output"):
    pass


class _AdditionalTools(_Item, tag="additional_tools"):
    tools: list[_Tool]
    role: str | None = None


_Input = _Message | _Reasoning | _FunctionCall | _CustomCall | _FunctionOutput | _CustomOutput | _AdditionalTools


class _Named(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = []


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] = {}
    name: str | None = None
    strict: bool | None = None  # every schema is enforced


class _TextOptions(Struct):
    format: _Format | None = None


class _ReasoningOptions(Struct):
    effort: Effort | None = None


@dataclass(frozen=True, slots=True)
class ClientTool:
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class ResponseParameters(OpenAiParameters, kw_only=True):
    input: str | list[_Input]
    instructions: str = ""
    max_output_tokens: Int64 = MAX_INT64
    tools: list[_Tool] = []  # noqa: RUF012 (msgspec copies it)
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] = []  # noqa: RUF012
    top_logprobs: Int64 = 0
    truncation: Literal["disabled"] = "disabled"
    store: bool = False

    @classmethod
    def of(cls, body: Json) -> Self:
        for tool in tools if isinstance(tools := body.get("tools"), list) else ():
            if isinstance(tool, dict) and tool.get("type") not in _OWN_TOOLS:
                name = str(tool["type"])
                hint = ' (in Codex, set web_search = "disabled")' if name == "web_search" else ""
                raise invalid(f"the hosted tool {quoted(name)} is not supported; send function or custom tools{hint}")
        if isinstance(items := body.get("input"), list):  # a message need not say that it is one
            body = body | {"input": [{"type": "message"} | item if isinstance(item, dict) else item for item in items]}
        return super().of(body)

    @property
    def with_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def chat_request(self) -> Request:
        if self.store:
            self.ignore("store")
        transcript = Transcript()
        if self.instructions:
            transcript.begin("system")
            transcript.add_text(self.instructions)
        for item in [_Message("user", self.input)] if isinstance(self.input, str) else self.input:
            _add_item(transcript, item)
        for name in _details(self.input) if transcript.images.by_marker else ():
            self.ignore(name)
        if any(isinstance(tool, _Custom) and _grammar(tool) for _, tool in self._tools()):
            self.ignore("tools[].format")
        output = self._output()
        effort, variables = (
            (self.reasoning and self.reasoning.effort) or "",
            template_variables(self.chat_template_kwargs),
        )
        chat = Chat(transcript.messages(), [tool.for_template() for tool in output.tools], False, effort, variables)
        sampling = self.sampling(self.max_output_tokens, self.top_logprobs if self.with_logprobs else None)
        request = self.openai_request(chat, sampling, transcript.breakpoints, output)
        return with_images(request, transcript.images.by_marker)

    def client_tools(self) -> dict[str, ClientTool]:
        """By the name that the model knows."""
        tools = [
            ClientTool(tool.name, space.name if space else None, type(tool) is _Custom) for space, tool in self._tools()
        ]
        return {_full_name(tool.namespace, tool.name): tool for tool in tools}

    def _tools(self) -> Iterator[tuple[_Namespace | None, _Function | _Custom]]:
        added = (
            [tool for item in self.input if isinstance(item, _AdditionalTools) for tool in item.tools]
            if isinstance(self.input, list)
            else []
        )
        for tool in self.tools + added:
            if isinstance(tool, _Namespace):
                yield from ((tool, inner) for inner in tool.tools)
            else:
                yield None, tool

    def _output(self) -> Output:
        mode, names = self.tool_choice, None
        if isinstance(choice := mode, _ToolChoice):
            allows = choice.type == "allowed_tools"
            mode = choice.mode if allows else "required"
            names = [_full_name(each.namespace, each.name) for each in (choice.tools if allows else [choice])]
        assert isinstance(mode, str)
        form = (self.text and self.text.format) or _Format("text")
        schema = {"json_object": {"type": "object"}, "json_schema": form.schema}.get(form.type)
        tools = tuple(_as_function(space, tool) for space, tool in self._tools())
        return Output(tools, mode, names, self.parallel_tool_calls, schema, self.stream)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def _grammar(tool: _Custom) -> str:
    """The model is shown it, but not held to it."""
    form = tool.format
    return f"The input must follow this {form.syntax} grammar:\n{form.definition}" if form and form.definition else ""


def _as_function(space: _Namespace | None, tool: _Function | _Custom) -> Tool:
    name = _full_name(space.name if space else None, tool.name)
    texts = [space.description if space and tool is space.tools[0] else None, tool.description]
    if isinstance(tool, _Custom):
        return Tool(name, "\n\n".join(filter(None, [*texts, _grammar(tool)])), _CUSTOM_SCHEMA)
    return Tool(name, "\n\n".join(filter(None, texts)) or tool.description, tool.parameters, bool(tool.strict))


def _add_item(transcript: Transcript, item: _Input) -> None:
    """The items of one answer are one message."""
    match item:
        case _Message(role="assistant"):
            transcript.resume("assistant", paragraph=True)
            _add_parts(transcript, item.content)
        case _Message():
            transcript.begin("user" if item.role == "user" else "system")
            _add_parts(transcript, item.content)
        case _Reasoning():
            shown, summary = ("\n\n".join(part.text for part in parts or ()) for parts in (item.content, item.summary))
            if thought := shown or unwrap_thought(item.encrypted_content) or summary:
                transcript.resume("assistant")
                transcript.add_thought(thought)
        case _FunctionCall() | _CustomCall():
            transcript.resume("assistant")
            arguments = {CUSTOM_INPUT: item.input} if isinstance(item, _CustomCall) else arguments_of(item.arguments)
            transcript.add_call(item.call_id, _full_name(item.namespace, item.name), arguments)
        case _FunctionOutput():
            transcript.begin("tool", tool_call_id=item.call_id)
            _add_parts(transcript, item.output)


def _details(items: str | list[_Input]) -> list[str]:
    """The fields that ask for an image's resolution, which the model's processor alone chooses."""
    lists = [(name, getattr(item, name, None)) for item in items for name in ("content", "output")]
    parts = [(name, part) for name, content in lists if isinstance(content, list) for part in content]
    return sorted({f"input[].{name}[].detail" for name, part in parts if part.detail not in (None, "auto")})


def _add_parts(transcript: Transcript, content: str | list[_Part]) -> None:
    for part in [_Part("text", content)] if isinstance(content, str) else content:
        if part.type != "input_image":
            transcript.add_text(part.text or part.refusal)
        elif part.file_id:
            raise transcript.images.not_inline("a file id")
        elif part.image_url:
            transcript.add_image(transcript.images.add_url(part.image_url))
        else:
            raise invalid("an input_image has no image_url; give it a data: URL")
        if part.prompt_cache_breakpoint:
            transcript.retain_text(part.prompt_cache_breakpoint.ttl_s)
