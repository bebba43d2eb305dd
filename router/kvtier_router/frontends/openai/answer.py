"""What OpenAI's two kinds of answer share: the envelope around the one choice, usage and log-probabilities."""

import time
from dataclasses import dataclass

from kvtier.v1 import inference_pb2 as pb
from kvtier_router.frontends.exchange import Json, cache_report
from kvtier_router.frontends.sse import TextEvent, data_event
from kvtier_router.request import Delta
from kvtier_router.text.tokenizing import ModelTokenizer

_DONE = b"data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # as OpenAI writes minus infinity, which JSON lacks


class Envelope:
    def __init__(self, id_prefix: str, kind: str, model: str, *, include_usage: bool) -> None:
        self._id_prefix = id_prefix
        self._head = {"object": kind, "created": int(time.time()), "model": model}
        self._include_usage = include_usage

    def whole(self, choice: Json, last: Delta, tokens: int) -> Json:
        return self._around([choice], last) | {"usage": _usage(last, tokens), "kvtier": cache_report(last.cache)}

    def text_event(self, choice: Json, delta: Delta) -> TextEvent:
        return TextEvent(data_event(self._chunk(choice, delta)))

    def events(self, choice: Json, delta: Delta, tokens: int) -> bytes:
        chunk = self._chunk(choice, delta)
        if not delta.finish_reason:
            return data_event(chunk)
        report = {"kvtier": cache_report(delta.cache)}
        if not self._include_usage:
            return data_event(chunk | report) + _DONE
        return data_event(chunk) + data_event(chunk | {"choices": [], "usage": _usage(delta, tokens)} | report) + _DONE

    def _chunk(self, choice: Json, delta: Delta) -> Json:
        return self._around([choice], delta) | ({"usage": None} if self._include_usage else {})

    def _around(self, choices: list[Json], delta: Delta) -> Json:
        return {"id": self._id_prefix + delta.cache.request_id, **self._head, "choices": choices}


def finish_reason(delta: Delta) -> str | None:
    if not delta.finish_reason:
        return None
    return "length" if delta.finish_reason == pb.FINISH_REASON_LENGTH else "stop"


def _usage(last: Delta, tokens: int) -> Json:
    return {
        "prompt_tokens": last.prompt_tokens,
        "completion_tokens": tokens,
        "total_tokens": last.prompt_tokens + tokens,
        "prompt_tokens_details": {
            "cached_tokens": last.cache.cached_tokens,
            "cache_write_tokens": last.cache.written_tokens,
        },
    }


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: str
    logprob: float


@dataclass(frozen=True, slots=True)
class PositionLogprobs:
    chosen: TokenLogprob
    top: list[TokenLogprob]


def positions(deltas: list[Delta], tokenizer: ModelTokenizer) -> list[PositionLogprobs]:
    """One for each token but the end token, which is no part of the text."""

    def scored(token_id: int, logprob: float) -> TokenLogprob:
        # Some tokenizers drop the space before a text's first word, so the token is read behind a copy of itself.
        alone = tokenizer.decode([token_id])
        text = alone if "\ufffd" in alone else tokenizer.decode([token_id, token_id])[len(alone) :]
        return TokenLogprob(text, max(logprob, _LEAST_LOGPROB))

    return [
        PositionLogprobs(
            scored(delta.token_id, delta.logprobs.logprob),
            [scored(other.token_id, other.logprob) for other in delta.logprobs.top],
        )
        for delta in deltas
        if delta.logprobs is not None and (delta.finish_reason != pb.FINISH_REASON_STOP or delta.matched_stop)
    ]
