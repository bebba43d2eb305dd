"""A body that the router refuses, such as one for a hosted API, cut down to one that it reads.

The body stays in its own API, so that its prompt agrees with those of the requests that needed no change. Content that
is not text becomes a short text that differs when the content does.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from kvtier_router.request import Json
from kvtier_router.text.json_input import typed

_CACHE_OPTIONS = ("cache_control", "prompt_cache_breakpoint")
# The parameters that shape a prompt or its caching.
_OPTIONS = (
    "cache_mode", "reasoning_effort", "reasoning", "thinking", "output_config", "chat_template_kwargs",
    "continue_final_message",
)  # fmt: skip
_KEPT_PARTS = ("thinking", "redacted_thinking", "tool_use", "tool_reference")


def adaptations(route: str, body: Json) -> Iterator[Json]:
    """With the options, and then without them, since they may be what is refused."""
    bare = _ADAPTERS[route](body)
    yield bare | {name: body[name] for name in _OPTIONS if name in body}
    yield bare | {"cache_mode": body.get("cache_mode")}
    yield bare


def _chat(body: Json) -> Json:
    tools = _objects(body.get("tools") or body.get("functions"))
    return {
        "messages": [_chat_message(message) for message in _objects(body.get("messages"))],
        "tools": [{"type": "function", "function": _function(tool)} for tool in tools],
    }


def _chat_message(message: Json) -> Json:
    calls = message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])
    return message | {
        "role": "tool" if message.get("role") == "function" else message.get("role"),
        "content": _parts(message.get("content")),
        "tool_calls": [_call(call) for call in _objects(calls)],
        **dict.fromkeys(("function_call", "audio", *_CACHE_OPTIONS)),
    }


def _call(call: Json) -> Json:
    function = _inner(call)
    arguments = function.get("arguments", function.get("input")) or "{}"
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    called = {"name": str(function.get("name")), "arguments": arguments}
    return {"type": "function", "id": str(call.get("id") or ""), "function": called}


def _response(body: Json) -> Json:
    items = body.get("input")
    return {
        "instructions": _text(body.get("instructions")),
        "input": items if isinstance(items, str) else [_item(item) for item in _objects(items)],
        "tools": [_response_tool(tool) for tool in _objects(body.get("tools"))],
    }


def _item(item: Json) -> Json:
    match item:
        case {"type": "reasoning" | "function_call" | "custom_tool_call"}:
            return item
        case {"type": "additional_tools"}:
            return item | {"tools": [_response_tool(tool) for tool in _objects(item.get("tools"))]}
        case {"role": role}:
            return {"role": role, "content": _parts(item.get("content"))}
        case {"output": output}:
            return {"type": "function_call_output", "call_id": str(item.get("call_id")), "output": _parts(output)}
    return {"role": "assistant", "content": _text(item)}


def _response_tool(tool: Json) -> Json:
    is_own = tool.get("type") in ("function", "custom", "namespace") and "name" in tool
    return tool if is_own else {"type": "function", **_function(tool)}


def _message(body: Json) -> Json:
    messages = _objects(body.get("messages"))
    return {
        "system": _parts(body.get("system")),
        "messages": [{"role": each.get("role"), "content": _parts(each.get("content"))} for each in messages],
        "tools": [_anthropic_tool(tool) for tool in _objects(body.get("tools"))],
        "max_tokens": 1,
    }


def _anthropic_tool(tool: Json) -> Json:
    function = _function(tool)
    kept = {name: tool.get(name) for name in ("defer_loading", "input_examples")}
    schema = function.pop("parameters") or {}
    return kept | function | {"input_schema": schema}


_ADAPTERS: dict[str, Callable[[Json], Json]] = {
    "/v1/completions": lambda body: {"prompt": body.get("prompt")},
    "/v1/chat/completions": _chat,
    "/v1/responses": _response,
    "/v1/messages": _message,
}


def _objects(value: Any) -> list[Json]:
    return typed(value or [], list[dict[str, Any]])


def _function(tool: Json) -> Json:
    """A server's own tool has settings in place of a schema."""
    function = _inner(tool)
    schema = function.get("parameters", function.get("input_schema"))
    if schema is None and tool.get("type", "function") != "function":
        schema = {key: value for key, value in function.items() if key not in ("name", "description", *_CACHE_OPTIONS)}
    name = str(function.get("name") or tool.get("type"))
    return {"name": name, "description": function.get("description"), "parameters": schema}


def _inner(item: Json) -> Json:
    inner = item.get("function") or item.get("custom")
    return inner if isinstance(inner, dict) else item


def _parts(content: Any) -> str | list[Json]:
    return [_part(part) for part in content] if isinstance(content, list) else _text(content)


def _part(part: Any) -> Json:
    match part:
        case {"type": "tool_result"}:
            return _without_cache_options(part) | {"content": _parts(part.get("content"))}
        case {"type": kind} if kind in _KEPT_PARTS:
            return _without_cache_options(part)
    return {"type": "text", "text": _text(part)}


def _without_cache_options(part: Json) -> Json:
    return {key: value for key, value in part.items() if key not in _CACHE_OPTIONS}


def _text(content: Any) -> str:
    match content:
        case None:
            return ""
        case str():
            return content
        case list():
            return "".join(map(_text, content))
        case {"text": str(text)} | {"refusal": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "search_result", "content": inner} | {"source": {"type": "content", "content": inner}}:
            return _text(inner)
        case {"type": str(kind)}:
            return f"<{kind} {_stand_in(_without_cache_options(content))}>"
    return msgspec.json.encode(content).decode()


def _stand_in(content: Json) -> str:
    """In letters, so that it is not taken for an id that the client could leave out."""
    digest = hashlib.sha256(msgspec.json.encode(content, order="sorted")).digest()
    return "".join(chr(ord("a") + byte % 26) for byte in digest[:10])
