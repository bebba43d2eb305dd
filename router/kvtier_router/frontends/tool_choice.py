"""From the tools on offer and the caller's choice to what constrains the answer and what parses it."""

import enum
import functools
from dataclasses import dataclass
from typing import Any, Literal

import jinja2

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import invalid
from kvtier_router.frontends.exchange import Json
from kvtier_router.frontends.json_input import shallow
from kvtier_router.frontends.tool_calls import BareCalls, CallParser, FirstCallOnly, NoCalls, TaggedCalls
from kvtier_router.text.tokenizing import ModelTokenizer

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class _Format(enum.Enum):
    IGNORES_TOOLS = enum.auto()
    HERMES = enum.auto()
    LLAMA3 = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None
    parameters: Json | None
    strict: bool

    def for_template(self) -> Json:
        function: Json = {"name": self.name}
        if self.description is not None:
            function["description"] = self.description
        if self.parameters is not None:
            function["parameters"] = shallow(self.parameters, f"the schema of the tool {quoted(self.name)}")
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"]
    names: list[str] | None = None  # if the required call must be of one of these
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class OutputPlan:
    schema: Json | None
    parser: CallParser


def plan_output(
    tools: list[Tool], choice: ToolChoice, schema: Json | None, tokenizer: ModelTokenizer | None
) -> OutputPlan:
    """`schema` is the one that the caller gave for an answer in text. Only tools need a `tokenizer`."""
    if schema is not None:
        shallow(schema, "the JSON schema")
    if not tools:
        if choice.mode == "required":
            raise invalid("tool_choice requires a call, but there are no tools")
        return OutputPlan(schema, NoCalls())
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise invalid("two tools have the same name")
    assert tokenizer
    form = _format(tokenizer.chat_template)
    if form is _Format.IGNORES_TOOLS:
        raise invalid("tools are not supported by this model: its chat template ignores them")
    if choice.mode == "none":
        return OutputPlan(schema, NoCalls())
    if choice.mode == "required":
        return _forced_call(by_name, choice.names or list(by_name), form)
    if form is _Format.UNKNOWN:
        raise invalid("tool_choice auto needs a model that writes calls as Qwen, Hermes or Llama 3 do; force a call")
    if schema is not None:
        raise invalid("a JSON output format cannot be combined with tool_choice auto; choose none or force a call")
    if any(tool.strict for tool in tools):
        raise invalid("a tool's strict cannot be enforced with tool_choice auto; leave it out or force a call")
    parser = TaggedCalls(by_name) if form is _Format.HERMES else BareCalls(by_name)
    return OutputPlan(None, parser if choice.parallel else FirstCallOnly(parser))


def _forced_call(tools: dict[str, Tool], names: list[str], form: _Format) -> OutputPlan:
    key = "parameters" if form is _Format.LLAMA3 else "arguments"
    calls, definitions = [], {}
    for index, name in enumerate(dict.fromkeys(names)):
        if name not in tools:
            raise invalid(f"tool_choice names {quoted(name)}, which is not among the tools")
        address = f"#/$defs/tool{index}"
        arguments = {"type": "object", **(tools[name].parameters or _NO_ARGUMENTS)}
        arguments.pop("$id", None)
        definitions[f"tool{index}"] = _moved(arguments, address)
        properties = {"name": {"const": name}, key: {"$ref": address}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return OutputPlan({"anyOf": calls, "$defs": definitions}, BareCalls(tools))


def _moved(schema: Any, address: str) -> Any:
    """A copy whose references hold once it lies at `address` within another schema."""
    if isinstance(schema, list):
        return [_moved(item, address) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = dict(schema)
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value.startswith("#"):
            moved[keyword] = address + value[1:]
        elif keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            moved[keyword] = {name: _moved(item, address) for name, item in value.items()}
        elif keyword not in ("const", "enum"):
            moved[keyword] = _moved(value, address)
    return moved


@functools.lru_cache(maxsize=64)
def _format(template: str) -> _Format:
    try:
        names = {text for _, kind, text in jinja2.Environment().lex(template) if kind == "name"}
    except jinja2.TemplateSyntaxError:
        names = set()
    if "tools" not in names:
        return _Format.IGNORES_TOOLS
    if "<tool_call>" in template:
        # Some models put XML between the same tags.
        return _Format.UNKNOWN if "<function=" in template or "<arg_key>" in template else _Format.HERMES
    return _Format.LLAMA3 if "<|start_header_id|>" in template and '"parameters"' in template else _Format.UNKNOWN
