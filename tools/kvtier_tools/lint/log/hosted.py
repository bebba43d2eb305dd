"""A body that was sent to a hosted API, cut down to one that the router reads.

Only what shapes the prompt stays. Content that is not text becomes a short text that differs when the content does.
"""

import hashlib
from typing import Any

import msgspec

from kvtier.runtime.refusal import Refusal
from kvtier_router.request import Json
from kvtier_router.text.json_input import parse_object, typed

_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")  # templates leave those of earlier turns out
_CACHE_OPTIONS = ("cache_control", "prompt_cache_breakpoint")


def openai_body(body: Json) -> Json:
    """From a chat completion, or from a request to the Responses API."""
    items = body.get("messages", body.get("input"))
    if isinstance(items, str) and "messages" not in body:
        items = [{"role": "user", "content": items}]
    messages = [_openai_message(item) for item in _objects(items, "messages") if item.get("type") not in _THOUGHTS]
    if body.get("instructions"):
        messages.insert(0, {"role": "system", "content": _text(body["instructions"])})
    functions = [_function(tool) for tool in _objects(body.get("tools") or body.get("functions") or [], "tools")]
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": messages, "tools": tools, "cache_mode": body.get("cache_mode")}


def anthropic_body(body: Json) -> Json:
    messages = [
        {"role": message.get("role"), "content": _anthropic_content(message.get("content"))}
        for message in _objects(body["messages"], "messages")
    ]
    tools = [
        {"name": each["name"], "description": each["description"], "input_schema": each["parameters"] or {}}
        for each in map(_function, _objects(body.get("tools") or [], "tools"))
    ]
    kept = {"system": _text(body.get("system")), "cache_mode": body.get("cache_mode")}
    return kept | {"messages": messages, "tools": tools, "max_tokens": 1}


def _objects(value: Any, name: str) -> list[Json]:
    return typed(value, list[dict[str, Any]], f"`{name}`")


def _openai_message(item: Json) -> Json:
    if "role" not in item and "type" in item:
        if item["type"] == "function_call":
            return {"role": "assistant", "tool_calls": [_call(item)]}
        if "output" in item:
            return {"role": "tool", "content": _text(item["output"])}
        return {"role": "assistant", "content": _text([item])}
    calls = item.get("tool_calls") or ([item["function_call"]] if item.get("function_call") else [])
    return {
        "role": "tool" if item.get("role") == "function" else item.get("role"),
        "content": _text(item.get("content")),
        "name": item.get("name"),
        "tool_calls": [_call(call) for call in _objects(calls, "tool_calls")],
        "tool_call_id": item.get("tool_call_id"),
    }


def _call(call: Json) -> Json:
    function = _inner(call)
    arguments = function.get("arguments", function.get("input")) or "{}"
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    try:
        parse_object(arguments.encode())
    except Refusal:  # models do write broken JSON, and clients send it back
        arguments = msgspec.json.encode({"input": arguments}).decode()
    called = {"name": str(function.get("name")), "arguments": arguments}
    return {"type": "function", "id": str(call.get("call_id") or call.get("id") or ""), "function": called}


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


def _anthropic_content(content: Any) -> Any:
    return [_anthropic_block(block) for block in content] if isinstance(content, list) else _text(content)


def _anthropic_block(block: Any) -> Json:
    match block:
        case {"type": "tool_use", "input": dict()}:
            return {name: block.get(name, "") for name in ("type", "id", "name", "input")}
        case {"type": "tool_result"}:
            kept = {"tool_use_id": str(block.get("tool_use_id")), "is_error": bool(block.get("is_error"))}
            return kept | {"type": "tool_result", "content": _text(block.get("content"))}
    return {"type": "text", "text": _text(block)}


def _text(content: Any) -> str:
    match content:
        case None:
            return ""
        case str():
            return content
        case list():
            return "".join(map(_text, content))
        case {"type": kind} if kind in _THOUGHTS:
            return ""
        case {"text": str(text)} | {"refusal": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "search_result", "content": inner} | {"source": {"type": "content", "content": inner}}:
            return _text(inner)
        case {"type": str(kind)}:
            rest = {key: value for key, value in content.items() if key not in _CACHE_OPTIONS}
            return f"<{kind} {_stand_in(rest)}>"
    return msgspec.json.encode(content).decode()


def _stand_in(content: Json) -> str:
    """In letters, so that it is not taken for an id that the client could leave out."""
    digest = hashlib.sha256(msgspec.json.encode(content, order="sorted")).digest()
    return "".join(chr(ord("a") + byte % 26) for byte in digest[:10])
