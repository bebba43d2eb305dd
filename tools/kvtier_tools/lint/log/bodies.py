"""The request body in a record of a log, and which API it is for."""

from typing import Any

import msgspec

_WRAPPED_IN = ("body", "params", "request")  # OpenAI's batches, Anthropic's, and most gateways' logs
_PROMPT_FIELDS = ("messages", "prompt", "input")
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "anthropic_version", "thinking", "output_config")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")


def unwrapped(value: Any) -> tuple[dict[str, Any], str]:
    """The body, and the URL that its wrapper names, if any. Raises `ValueError` if there is no body."""
    url = ""
    while isinstance(value, dict):
        if any(name in value for name in _PROMPT_FIELDS):
            return value, url
        url = str(value.get("url") or url).partition("?")[0]
        value = next((value[name] for name in _WRAPPED_IN if name in value), None)
        if isinstance(value, str) and value.startswith("{"):
            value = msgspec.json.decode(value)
    raise ValueError("it is not a request: a JSON object with `messages`, `prompt` or `input`")


def is_anthropic(body: dict[str, Any]) -> bool:
    """A body with none of either API's marks means nearly the same in both."""
    messages, tools = _objects(body["messages"]), _objects(body.get("tools"))
    if any("function" in tool for tool in tools) or any(
        "tool_calls" in message or message.get("role") in ("tool", "developer") for message in messages
    ):
        return False
    return (
        any(name in body for name in _ANTHROPIC_FIELDS)
        or any("input_schema" in tool for tool in tools)
        or "claude" in str(body.get("model"))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for each in messages for block in _objects(each.get("content")))
    )


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
