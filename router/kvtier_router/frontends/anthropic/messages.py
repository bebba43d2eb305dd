"""Anthropic's `/v1/messages`."""

import json

from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Arguments, Call, CallEnd, CallStart, Choice, Delta, Piece, Thought, assemble
from kvtier_router.frontends.anthropic.messages_request import MessageParameters
from kvtier_router.frontends.exchange import Exchange, cache_report
from kvtier_router.frontends.sse import TEXT, TextEvent, typed_event
from kvtier_router.frontends.transcript import new_call_id, wrap_thought
from kvtier_router.request import Json

_DELTAS = {
    "text": {"type": "text_delta", "text": TEXT},
    "thinking": {"type": "thinking_delta", "thinking": TEXT},
    "tool_use": {"type": "input_json_delta", "partial_json": TEXT},
}


def read_message(body: Json) -> Exchange:
    given = MessageParameters.of(body)
    return Exchange(
        [given.chat_request()], _Message(given.max_tokens, omits_thoughts=given.omits_thoughts), given.stream
    )


class _Message:
    """If `max_tokens` is 0, the one token that the worker drew is left out. An omitted thought is in its signature."""

    def __init__(self, max_tokens: int, *, omits_thoughts: bool) -> None:
        self._max_tokens = max_tokens
        self._omits_thoughts = omits_thoughts
        self._tokens = 0
        self._called = False
        self._index = 0  # of the open block, or else of the next
        self._open = ""  # the type of the open block
        self._adding: TextEvent  # to the open block
        self._omitted: list[str] = []
        self.is_done = False

    def whole(self, deltas: list[Delta]) -> Json:
        self._tokens = len(deltas)
        last = deltas[-1]
        parts = assemble(piece for delta in deltas for piece in delta.pieces) if self._max_tokens else []
        self._called = Call in map(type, parts)
        message = self._message(last.choice, list(map(self._block, parts)))
        return message | self._stop(last) | {"kvtier": cache_report(last.choice.cache)}

    def events(self, delta: Delta) -> bytes:
        self._tokens += 1
        events = typed_event("message_start", message=self._message(delta.choice, [])) if self._tokens == 1 else b""
        for piece in delta.pieces if self._max_tokens else ():
            events += self._adding.of(piece) if type(piece) is str and self._open == "text" else self._events(piece)
        if delta.finish_reason:
            # Clients look for it beside the usage or in the last event, so both carry the report.
            report = cache_report(delta.choice.cache)
            events += self._close()
            usage = self._usage(delta.choice)
            events += typed_event("message_delta", delta=self._stop(delta), usage=usage, kvtier=report)
            events += typed_event("message_stop", kvtier=report)
            self.is_done = True
        return events

    def keep_alive(self, request_id: str) -> bytes:
        return typed_event("ping")

    def failure(self, request_id: str, error: Json) -> bytes:
        return typed_event("error", error=error)

    def _block(self, part: str | Thought | Call) -> Json:
        if isinstance(part, Call):
            return _tool_use(part.start, json.loads(part.arguments))
        if isinstance(part, str):
            return {"type": "text", "text": part}
        shown, omitted = ("", part.text) if self._omits_thoughts else (part.text, "")
        return {"type": "thinking", "thinking": shown, "signature": wrap_thought(omitted)}

    def _events(self, piece: Piece) -> bytes:
        match piece:
            case str():
                return self._begin({"type": "text", "text": ""}) + self._adding.of(piece)
            case Thought(text):
                start = (
                    b""
                    if self._open == "thinking"
                    else self._begin({"type": "thinking", "thinking": "", "signature": ""})
                )
                if self._omits_thoughts:
                    self._omitted.append(text)
                    return start
                return start + self._adding.of(text)
            case CallStart():
                return self._begin(_tool_use(piece, {}))
            case Arguments(text):
                return self._adding.of(text)
            case CallEnd(complete):
                self._called = self._called or complete
                return self._close()

    def _begin(self, block: Json) -> bytes:
        events = self._close() + typed_event("content_block_start", index=self._index, content_block=block)
        self._open = block["type"]
        self._adding = TextEvent(typed_event("content_block_delta", index=self._index, delta=_DELTAS[self._open]))
        return events

    def _close(self) -> bytes:
        if not self._open:
            return b""
        events = b""
        if self._open == "thinking":
            signature = {"type": "signature_delta", "signature": wrap_thought("".join(self._omitted))}
            events = typed_event("content_block_delta", index=self._index, delta=signature)
        self._open, self._omitted = "", []
        self._index += 1
        return events + typed_event("content_block_stop", index=self._index - 1)

    def _message(self, choice: Choice, content: list[Json]) -> Json:
        return {
            "id": f"msg_{choice.cache.request_id}",
            "type": "message",
            "role": "assistant",
            "model": choice.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(choice),
        }

    def _stop(self, last: Delta) -> Json:
        if last.finish_reason == pb.FINISH_REASON_LENGTH or not self._max_tokens:
            reason = "max_tokens" if self._tokens >= self._max_tokens else "model_context_window_exceeded"
        elif self._called:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.matched_stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.matched_stop if reason == "stop_sequence" else None}

    def _usage(self, choice: Choice) -> Json:
        read = choice.cache.cached_tokens
        written = min(choice.cache.written_tokens, choice.prompt_tokens - read)
        return {
            "input_tokens": choice.prompt_tokens - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": min(self._tokens, self._max_tokens),
            "output_tokens_details": {"thinking_tokens": min(choice.thought_tokens, self._max_tokens)},
        }


def _tool_use(start: CallStart, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_call_id("toolu", start), "name": start.name, "input": arguments}
