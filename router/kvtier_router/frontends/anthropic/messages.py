"""Anthropic's `/v1/messages`."""

import json
import secrets

from kvtier.v1 import inference_pb2 as pb
from kvtier_router.frontends.anthropic.messages_request import MessageParameters
from kvtier_router.frontends.exchange import Exchange, Json, cache_report
from kvtier_router.frontends.sse import TEXT, TextEvent, typed_event
from kvtier_router.frontends.tool_calls import CallParser, Piece, ToolCall
from kvtier_router.frontends.tool_choice import plan_output
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Delta


def read_message(body: Json, pipeline: Pipeline) -> Exchange:
    given = MessageParameters.of(body)
    tools = given.offered_tools()
    request = given.chat_request(tools)
    tokenizer = pipeline.tokenizer(request) if tools else None
    plan = plan_output(tools, given.choice(), given.schema(), tokenizer)
    answer = _Message(given.model_name(pipeline), plan.parser, given.max_tokens)
    return Exchange(request, answer, given.stream, plan.schema, tokenizer)


class _Message:
    """If `max_tokens` is 0, the one token that the worker drew is left out."""

    def __init__(self, model: str, parser: CallParser, max_tokens: int) -> None:
        self._model = model
        self._parser = parser
        self._max_tokens = max_tokens
        self._tokens = 0
        self._called = False
        self._index = 0  # of the open text block, or else of the next block
        self._open_text: TextEvent | None = None  # adds to the open text block

    def whole(self, deltas: list[Delta]) -> Json:
        self._tokens = len(deltas)
        last = deltas[-1]
        content: list[Json] = []
        for piece in self._parse("".join(delta.text for delta in deltas), last=True):
            if isinstance(piece, ToolCall):
                content.append(_tool_use(piece.name, piece.arguments))
            elif content and content[-1]["type"] == "text":
                content[-1]["text"] += piece
            else:
                content.append({"type": "text", "text": piece})
        return self._message(last, content) | self._stop(last) | {"kvtier": cache_report(last.cache)}

    def events(self, delta: Delta) -> bytes:
        self._tokens += 1
        events = typed_event("message_start", message=self._message(delta, [])) if self._tokens == 1 else b""
        for piece in self._parse(delta.text, last=bool(delta.finish_reason)):
            events += self._call_events(piece) if isinstance(piece, ToolCall) else self._text_events(piece)
        if delta.finish_reason:
            # Clients look for it beside the usage or in the last event, so both carry the report.
            report = cache_report(delta.cache)
            events += self._close_text()
            events += typed_event("message_delta", delta=self._stop(delta), usage=self._usage(delta), kvtier=report)
            events += typed_event("message_stop", kvtier=report)
        return events

    def _parse(self, text: str, *, last: bool) -> list[Piece]:
        pieces = self._parser.add(text, last=last) if self._max_tokens else []
        self._called = self._called or ToolCall in map(type, pieces)
        return pieces

    def _text_events(self, text: str) -> bytes:
        if self._open_text:
            return self._open_text.of(text)
        delta = {"type": "text_delta", "text": TEXT}
        self._open_text = TextEvent(typed_event("content_block_delta", index=self._index, delta=delta))
        start = typed_event("content_block_start", index=self._index, content_block={"type": "text", "text": ""})
        return start + self._open_text.of(text)

    def _call_events(self, call: ToolCall) -> bytes:
        events = self._close_text()
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments, ensure_ascii=False)}
        events += typed_event("content_block_start", index=self._index, content_block=_tool_use(call.name, {}))
        events += typed_event("content_block_delta", index=self._index, delta=delta)
        return events + self._close_block()

    def _close_text(self) -> bytes:
        return self._close_block() if self._open_text else b""

    def _close_block(self) -> bytes:
        self._open_text = None
        self._index += 1
        return typed_event("content_block_stop", index=self._index - 1)

    def _message(self, delta: Delta, content: list[Json]) -> Json:
        return {
            "id": f"msg_{delta.cache.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(delta),
        }

    def _stop(self, last: Delta) -> Json:
        if last.finish_reason == pb.FINISH_REASON_LENGTH or not self._max_tokens:
            reason = "max_tokens" if self._tokens >= self._max_tokens else "model_context_window_exceeded"
        elif self._called:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.matched_stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.matched_stop if reason == "stop_sequence" else None}

    def _usage(self, delta: Delta) -> Json:
        read = delta.cache.cached_tokens
        written = min(delta.cache.written_tokens, delta.prompt_tokens - read)
        return {
            "input_tokens": delta.prompt_tokens - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": min(self._tokens, self._max_tokens),
        }


def _tool_use(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": arguments}
