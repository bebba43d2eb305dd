"""OpenAI's `/v1/chat/completions`."""

from kvtier_router.answers.delta import Arguments, Call, CallEnd, CallStart, Delta, Thought, assemble
from kvtier_router.frontends.exchange import Exchange
from kvtier_router.frontends.openai.chat_request import ChatParameters, chat_parameters
from kvtier_router.frontends.openai.choices import ChoicesAnswer, finish_reason
from kvtier_router.frontends.openai.logprobs import content_logprobs
from kvtier_router.frontends.sse import TEXT
from kvtier_router.frontends.transcript import new_call_id
from kvtier_router.request import Json

_FIELDS = {str: ("content",), Thought: ("reasoning_content", "reasoning")}  # clients know a thought by one of two names
_OPENING = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}


def read_chat_completion(body: Json) -> Exchange:
    given = chat_parameters(body)
    kind = "chat.completion.chunk" if given.stream else "chat.completion"
    opening = _OPENING if given.n > 1 else None
    answer = ChoicesAnswer("chatcmpl-", kind, given, 1, lambda _: _ChatChoice(given), opening)
    return Exchange([given.chat_request()], answer, given.stream, given.n)


class _ChatChoice:
    def __init__(self, given: ChatParameters) -> None:
        self._with_logprobs = given.logprobs
        self._has_begun = given.n > 1
        self._calls = 0  # that were begun
        self._called = False

    def whole(self, deltas: list[Delta]) -> Json:
        message: Json = {}
        for part in assemble([piece for delta in deltas for piece in delta.pieces]):
            if isinstance(part, Call):
                self._called = True
                message.setdefault("tool_calls", []).append(_call(part.start, part.arguments))
            else:
                _add_text(message, part)
        message = {"role": "assistant", "content": None if self._called else "", "refusal": None} | message
        return {"message": message} | self._rest(deltas)

    def change(self, delta: Delta) -> Json | None:
        change: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        for piece in delta.pieces:
            match piece:
                case CallStart():
                    change.setdefault("tool_calls", []).append({"index": self._calls} | _call(piece, ""))
                    self._calls += 1
                case Arguments(text):
                    calls = change.setdefault("tool_calls", [{"index": self._calls - 1, "function": {"arguments": ""}}])
                    calls[-1]["function"]["arguments"] += text
                case CallEnd(complete):
                    self._called = self._called or complete
                case _:
                    _add_text(change, piece)
        return {"delta": change} | self._rest([delta]) if change or delta.finish_reason or self._with_logprobs else None

    def repeated(self, kind: type) -> Json | None:
        if self._with_logprobs:
            return None
        return {"delta": dict.fromkeys(_FIELDS[kind], TEXT), "logprobs": None, "finish_reason": None}

    def _rest(self, deltas: list[Delta]) -> Json:
        reason = finish_reason(deltas[-1])
        logprobs = {"content": content_logprobs(deltas), "refusal": None} if self._with_logprobs else None
        return {"logprobs": logprobs, "finish_reason": "tool_calls" if reason == "stop" and self._called else reason}


def _add_text(fields: Json, part: str | Thought) -> None:
    for name in _FIELDS[type(part)]:
        fields[name] = fields.get(name, "") + (part if isinstance(part, str) else part.text)


def _call(start: CallStart, arguments: str) -> Json:
    return {
        "id": new_call_id("call", start),
        "type": "function",
        "function": {"name": start.name, "arguments": arguments},
    }
