"""OpenAI's `/v1/chat/completions`."""

import json
import secrets

from kvtier_router.frontends.exchange import Exchange, Json
from kvtier_router.frontends.openai.answer import Envelope, TokenLogprob, finish_reason, positions
from kvtier_router.frontends.openai.chat_request import ChatParameters
from kvtier_router.frontends.sse import TEXT, TextEvent
from kvtier_router.frontends.tool_calls import CallParser, Piece, ToolCall
from kvtier_router.frontends.tool_choice import plan_output
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Delta
from kvtier_router.text.tokenizing import ModelTokenizer


def read_chat_completion(body: Json, pipeline: Pipeline) -> Exchange:
    given = ChatParameters.of(body)
    tools = given.offered_tools()
    request = given.chat_request(tools)
    tokenizer = pipeline.tokenizer(request) if tools or given.logprobs else None
    plan = plan_output(tools, given.choice(), given.schema(), tokenizer)
    kind = "chat.completion.chunk" if given.stream else "chat.completion"
    envelope = Envelope("chatcmpl-", kind, given.model_name(pipeline), include_usage=given.include_usage)
    answer = _ChatCompletion(envelope, plan.parser, tokenizer if given.logprobs else None)
    return Exchange(request, answer, given.stream, plan.schema, tokenizer)


class _ChatCompletion:
    """With a tokenizer, it reports log-probabilities."""

    def __init__(self, envelope: Envelope, parser: CallParser, tokenizer: ModelTokenizer | None) -> None:
        self._envelope = envelope
        self._parser = parser
        self._tokenizer = tokenizer
        self._tokens = 0
        self._calls = 0
        self._text_event: TextEvent | None = None

    def whole(self, deltas: list[Delta]) -> Json:
        message = self._fields(self._parser.add("".join(delta.text for delta in deltas), last=True))
        for call in message.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | message
        return self._envelope.whole({"message": message} | self._choice(deltas), deltas[-1], len(deltas))

    def events(self, delta: Delta) -> bytes:
        self._tokens += 1
        pieces = self._parser.add(delta.text, last=bool(delta.finish_reason))
        if self._text_event and not delta.finish_reason and len(pieces) == 1 and isinstance(pieces[0], str):
            return self._text_event.of(pieces[0])
        change = self._fields(pieces)
        if self._tokens == 1:
            change = {"role": "assistant", "content": ""} | change
            if not (self._tokenizer or delta.finish_reason):
                choice = {"delta": {"content": TEXT}} | self._choice([delta])
                self._text_event = self._envelope.text_event(choice, delta)
        if not (change or delta.finish_reason or self._tokenizer):
            return b""
        return self._envelope.events({"delta": change} | self._choice([delta]), delta, self._tokens)

    def _fields(self, pieces: list[Piece]) -> Json:
        fields: Json = {}
        for piece in pieces:
            if isinstance(piece, ToolCall):
                function = {"name": piece.name, "arguments": json.dumps(piece.arguments, ensure_ascii=False)}
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
                fields.setdefault("tool_calls", []).append({"index": self._calls, **call})
                self._calls += 1
            else:
                fields["content"] = fields.get("content", "") + piece
        return fields

    def _choice(self, deltas: list[Delta]) -> Json:
        reason = finish_reason(deltas[-1])
        if reason == "stop" and self._calls:
            reason = "tool_calls"
        return {"index": 0, "logprobs": self._logprobs(deltas), "finish_reason": reason}

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        if not self._tokenizer:
            return None
        content = [
            _token(position.chosen) | {"top_logprobs": list(map(_token, position.top))}
            for position in positions(deltas, self._tokenizer)
        ]
        return {"content": content, "refusal": None}


def _token(scored: TokenLogprob) -> Json:
    """The bytes of a token that is only part of a character are not known here."""
    utf8 = None if "\ufffd" in scored.token else list(scored.token.encode())
    return {"token": scored.token, "logprob": scored.logprob, "bytes": utf8}
