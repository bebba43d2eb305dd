"""The request body in a record of a log, and which API it is for."""

from typing import Any

import msgspec

_WRAPPED_IN = ("body", "params", "request")  # OpenAI's batches, Anthropic's, and most gateways' logs
_PROMPT_FIELDS = ("messages", "prompt", "input")
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "anthropic_version", "output_config")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "image", "document")
_OPENAI_FIELDS = (
    "max_completion_tokens", "n", "stop", "stream_options", "response_format", "reasoning_effort", "reasoning",
    "logprobs", "user", "continue_final_message",
)  # fmt: skip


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
    blocks = [block.get("type") for message in messages for block in _objects(message.get("content"))]
    if (
        any(body.get(name) is not None for name in _ANTHROPIC_FIELDS)
        or any("input_schema" in tool for tool in tools)
        or any(kind in _ANTHROPIC_BLOCKS for kind in blocks)
    ):
        return True
    # Others' chat completions have thoughts and serve Claude too, but only Anthropic's API needs `max_tokens`.
    return (
        ("thinking" in body or "thinking" in blocks or "claude" in str(body.get("model")))
        and "max_tokens" in body
        and "image_url" not in blocks
        and not any(name in body for name in _OPENAI_FIELDS)
        and not any("reasoning_content" in message or "reasoning" in message for message in messages)
        and not (messages and messages[0].get("role") == "system")
    )


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
