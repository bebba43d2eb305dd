"""The parameters of Anthropic's `/v1/messages`, and the chat that they describe."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import invalid
from kvtier_router.frontends.parameters import (
    MAX_INT64,
    CacheControl,
    Effort,
    Hint,
    Parameters,
    template_variables,
    with_images,
)
from kvtier_router.frontends.transcript import Transcript, unwrap_thought
from kvtier_router.request import AfterTool, Chat, InMessage, Json, Output, Request, Retention, Tool
from kvtier_router.text.json_input import shallow


class _Text(Struct, tag="text"):
    text: str
    cache_control: CacheControl | None = None


class _Base64Source(Struct, tag="base64"):
    data: str
    media_type: str = ""  # the file's own signature counts


class _UrlSource(Struct, tag="url"):
    url: str


class _FileSource(Struct, tag="file"):
    pass


class _Image(Struct, tag="image"):
    source: _Base64Source | _UrlSource | _FileSource
    cache_control: CacheControl | None = None


class _Thinking(Struct, tag="thinking"):
    thinking: str = ""
    signature: str | None = None
    cache_control: CacheControl | None = None


class _RedactedThinking(Struct, tag="redacted_thinking"):
    cache_control: CacheControl | None = None


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    cache_control: CacheControl | None = None


class _ToolReference(Struct, tag="tool_reference"):
    tool_name: str
    cache_control: CacheControl | None = None


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image | _ToolReference] | None = None
    is_error: bool | None = None
    cache_control: CacheControl | None = None


_Block = _Text | _Image | _Thinking | _RedactedThinking | _ToolUse | _ToolResult


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None
    cache_control: CacheControl | None = None
    defer_loading: bool | None = None
    input_examples: list[dict[str, Any]] | None = None

    def offered(self) -> Tool:
        description = self.description
        for example in self.input_examples or ():
            text = json.dumps(shallow(example, "an input example"), ensure_ascii=False)
            description = f"{description or ''}\nExample: {text}".lstrip()
        schema = shallow(self.input_schema, f"the schema of the tool {quoted(self.name)}")
        return Tool(self.name, description, schema, bool(self.strict))


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Struct, tag="json_schema"):
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _Format | None = None
    effort: Effort | None = None


class _ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    display: str | None = None


class _Metadata(Struct):
    user_id: Hint | None = None


class CountParameters(Parameters, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_INT64)] = 0
    system: str | list[_Text] = ""
    stop_sequences: list[str] = []  # noqa: RUF012 (msgspec copies it)
    tools: list[_Tool] = []  # noqa: RUF012
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the beta's name for `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: _Metadata | None = None

    @property
    def omits_thoughts(self) -> bool:
        return bool(self.thinking and self.thinking.display == "omitted")

    def chat_request(self) -> Request:
        """A deferred tool stands in the result that refers to it, so that loading it keeps the cached prefix."""
        blocks = _Blocks({tool.name: tool.offered() for tool in self.tools if tool.defer_loading})
        listed: list[Tool] = []
        for tool in self.tools:
            if not tool.defer_loading:
                listed.append(tool.offered())
            if tool.cache_control and listed:
                blocks.transcript.retain(tool.cache_control.ttl_s, AfterTool(len(listed) - 1))
        if self.system:
            blocks.add("system", self.system)
        for message in self.messages:
            blocks.add(message.role, message.content)
        messages, breakpoints, continues = blocks.finish()
        tools = [tool.for_template() for tool in listed]
        chat = Chat(messages, tools, continues, self._effort(), template_variables(self.chat_template_kwargs))
        user = (self.metadata and self.metadata.user_id) or ""
        output = self._output((*listed, *blocks.loaded.values()))
        sampling = self.sampling(max(self.max_tokens, 1))
        request = self.request(chat, sampling, self.stop_sequences, breakpoints, user, output)
        return with_images(request, blocks.transcript.images.by_marker)

    def _effort(self) -> str:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        return (self.output_config and self.output_config.effort) or ("on" if self.thinking else "")

    def _output(self, tools: tuple[Tool, ...]) -> Output:
        choice = self.tool_choice or _ToolChoice("auto")
        given = (self.output_config and self.output_config.format) or self.output_format
        return Output(
            tools,
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            [choice.name] if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
            given.schema if given else None,
            self.stream,
        )


class MessageParameters(CountParameters, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_INT64)]  # 0 only fills the cache


class _Blocks:
    """Blocks to a template's messages: a tool's result is a message of its own, and neighbours of one role are one."""

    def __init__(self, deferred: dict[str, Tool]) -> None:
        self.transcript = Transcript()
        self.loaded: dict[str, Tool] = {}
        self._deferred = deferred

    def add(self, role: str, content: str | list[_Text] | list[_Block]) -> None:
        transcript = self.transcript
        blocks = [_Text(content)] if isinstance(content, str) else content
        for index, block in enumerate(blocks):
            if isinstance(block, _ToolResult) and role == "user":
                self._add_result(block)
            elif isinstance(block, _Text | _Image):
                transcript.resume(role, paragraph=not index)
                self._add_part(block)
                continue
            elif isinstance(block, _ToolResult) or role != "assistant":
                raise invalid(f"a {block.__struct_config__.tag} block cannot be in a message with the role {role}")
            else:
                transcript.resume(role, paragraph=not index)
                if isinstance(block, _ToolUse):
                    transcript.add_call(block.id, block.name, block.input)
                elif isinstance(block, _Thinking):
                    transcript.add_thought(block.thinking or unwrap_thought(block.signature))
            if block.cache_control:
                transcript.retain(block.cache_control.ttl_s)

    def finish(self) -> tuple[list[Json], list[Retention], bool]:
        """The messages, the breakpoints, and whether the last message is the start of the answer."""
        messages, breakpoints = self.transcript.messages(), self.transcript.breakpoints
        if not messages or messages[-1]["role"] != "assistant":
            return messages, breakpoints, False
        if "tool_calls" in messages[-1]:
            raise invalid("the last message has a tool_use block; a message with its tool_result must follow")
        if messages[-1]["content"]:
            return messages, breakpoints, True
        messages.pop()  # an empty start of the answer is no start
        gone = (InMessage(len(messages), 0), InMessage(len(messages)))
        return messages, [Retention(each.ttl_s) if each.end in gone else each for each in breakpoints], False

    def _add_part(self, part: _Text | _Image | _ToolReference) -> None:
        transcript, images = self.transcript, self.transcript.images
        if not isinstance(part, _Image):
            transcript.add_text(part.text if isinstance(part, _Text) else self._load(part.tool_name))
        elif isinstance(source := part.source, _FileSource):
            raise images.not_inline("a file id")
        else:
            transcript.add_image(
                images.add_url(source.url) if isinstance(source, _UrlSource) else images.add_base64(source.data)
            )
        if part.cache_control:
            transcript.retain_text(part.cache_control.ttl_s)

    def _add_result(self, block: _ToolResult) -> None:
        self.transcript.begin("tool", tool_call_id=block.tool_use_id)
        if block.is_error:
            self.transcript.add_text("Error: ")  # templates have no field for it
        for part in [_Text(block.content)] if isinstance(block.content, str) else block.content or ():
            self._add_part(part)

    def _load(self, name: str) -> str:
        """Only the first reference to a tool has its definition."""
        if name in self.loaded or name not in self._deferred:
            return name
        tool = self.loaded[name] = self._deferred[name]
        return json.dumps(tool.for_template(), ensure_ascii=False)
