"""The parameters of Anthropic's `/v1/messages`, and the chat that they describe."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from kvtier.runtime.refusal import invalid
from kvtier_router.frontends.exchange import Json
from kvtier_router.frontends.json_input import shallow
from kvtier_router.frontends.parameters import MAX_INT64, CacheControl, Hint, Parameters
from kvtier_router.frontends.tool_choice import Tool, ToolChoice
from kvtier_router.request import AfterTool, Chat, ChatPosition, InMessage, Request, Retention


class _Text(Struct, tag="text"):
    text: str
    cache_control: CacheControl | None = None


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    cache_control: CacheControl | None = None


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] | None = None
    is_error: bool | None = None
    cache_control: CacheControl | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _ToolUse | _ToolResult]


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None
    cache_control: CacheControl | None = None
    defer_loading: bool | None = None
    input_examples: Annotated[list[Any], Meta(max_length=0)] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Struct, tag="json_schema"):
    schema: dict[str, Any]


class _OutputConfig(Struct, forbid_unknown_fields=True):
    format: _Format | None = None
    effort: Literal["high"] | None = None  # the API's default


class _Metadata(Struct):
    user_id: Hint | None = None


class MessageParameters(Parameters, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = frozenset(
        {"diagnostics", "inference_geo", "service_tier", "speed", "user_profile_id", "workspace_id"}
    )
    NEUTRAL: ClassVar[dict[str, tuple[object, ...]]] = {"thinking": ({"type": "disabled"},), "mcp_servers": ([],)}

    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_INT64)]  # 0 only fills the cache
    system: str | list[_Text] = ""
    stop_sequences: list[str] = []  # noqa: RUF012 (msgspec copies it)
    tools: list[_Tool] = []  # noqa: RUF012
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the beta's name for `output_config.format`
    metadata: _Metadata | None = None

    def chat_request(self, tools: list[Tool]) -> Request:
        transcript = _Transcript()
        for index, tool in enumerate(self.tools):
            transcript.add_breakpoint(tool.cache_control, AfterTool(index))
        if self.system:
            transcript.add("system", self.system)
        for message in self.messages:
            transcript.add(message.role, message.content)
        chat = transcript.chat([tool.for_template() for tool in tools])
        if chat.continue_last and (self.schema() is not None or self.choice().mode == "required"):
            raise invalid("a last message from the assistant cannot be combined with an output format or a forced call")
        user = (self.metadata and self.metadata.user_id) or ""
        sampling = self.sampling(max(self.max_tokens, 1))
        return self.request(chat, sampling, self.stop_sequences, transcript.breakpoints, user)

    def offered_tools(self) -> list[Tool]:
        if any(tool.defer_loading for tool in self.tools):
            raise invalid("a tool's defer_loading is not supported; leave it out")
        return [Tool(tool.name, tool.description, tool.input_schema, bool(tool.strict)) for tool in self.tools]

    def choice(self) -> ToolChoice:
        choice = self.tool_choice or _ToolChoice("auto")
        if choice.type == "any" or choice.type == "tool":
            return ToolChoice("required", [choice.name] if choice.type == "tool" else None)
        return ToolChoice(choice.type, parallel=not choice.disable_parallel_tool_use)

    def schema(self) -> Json | None:
        output = (self.output_config and self.output_config.format) or self.output_format
        return output.schema if output else None


@dataclass(slots=True)
class _Turn:
    fields: Json
    texts: list[str] = field(default_factory=list)
    chars: int = 0

    def write(self, text: str) -> None:
        self.texts.append(text)
        self.chars += len(text)


class _Transcript:
    """Blocks to a template's messages: a tool's result is a message of its own, and neighbours of one role are one."""

    def __init__(self) -> None:
        self.breakpoints: list[Retention] = []
        self._turns: list[_Turn] = []

    def add_breakpoint(self, control: CacheControl | None, position: ChatPosition) -> None:
        if control:
            self.breakpoints.append(Retention(control.ttl_s, position))

    def add(self, role: str, content: str | list[_Text] | list[_Text | _ToolUse | _ToolResult]) -> None:
        if self._turns and (last := self._turns[-1]).fields["role"] == role and last.chars:
            last.write("\n\n")
        if isinstance(content, str):
            self._turn(role).write(content)
            return
        for block in content:
            if isinstance(block, _Text):
                self._add_text(self._turn(role), block)
            elif isinstance(block, _ToolUse) and role == "assistant":
                self._add_call(block)
            elif isinstance(block, _ToolResult) and role == "user":
                self._add_result(block)
            else:
                raise invalid(f"a {block.__struct_config__.tag} block cannot be in a message with the role {role}")

    def chat(self, tools: list[Json]) -> Chat:
        messages = [turn.fields | {"content": "".join(turn.texts)} for turn in self._turns]
        if not messages or messages[-1]["role"] != "assistant":
            return Chat(messages, tools)
        if "tool_calls" in messages[-1]:
            raise invalid("the last message has a tool_use block; a message with its tool_result must follow")
        if messages[-1]["content"]:
            return Chat(messages, tools, continue_last=True)
        self.breakpoints = [
            Retention(each.ttl_s) if each.end == InMessage(len(messages) - 1, 0) else each for each in self.breakpoints
        ]
        return Chat(messages[:-1], tools)  # an empty start of the answer is no start

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].fields["role"] != role:
            self._turns.append(_Turn({"role": role}))
        return self._turns[-1]

    def _add_text(self, turn: _Turn, block: _Text) -> None:
        turn.write(block.text)
        if block.cache_control:
            self.add_breakpoint(block.cache_control, InMessage(len(self._turns) - 1, turn.chars))

    def _add_call(self, block: _ToolUse) -> None:
        function = {"name": block.name, "arguments": shallow(block.input, "the input of a tool_use block")}
        call = {"id": block.id, "type": "function", "function": function}
        self._turn("assistant").fields.setdefault("tool_calls", []).append(call)
        self.add_breakpoint(block.cache_control, InMessage(len(self._turns) - 1))

    def _add_result(self, block: _ToolResult) -> None:
        turn = _Turn({"role": "tool", "tool_call_id": block.tool_use_id})
        self._turns.append(turn)
        if block.is_error:
            turn.write("Error: ")  # templates have no field for it
        for text in [_Text(block.content)] if isinstance(block.content, str) else block.content or ():
            self._add_text(turn, text)
        self.add_breakpoint(block.cache_control, InMessage(len(self._turns) - 1))
