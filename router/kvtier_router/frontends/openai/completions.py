"""OpenAI's `/v1/completions`."""

from typing import Annotated, Any

from msgspec import Meta

from kvtier.runtime.refusal import invalid
from kvtier_router.frontends.exchange import Exchange, Json
from kvtier_router.frontends.json_input import typed
from kvtier_router.frontends.openai.answer import Envelope, finish_reason, positions
from kvtier_router.frontends.openai.parameters import OpenAiParameters
from kvtier_router.frontends.parameters import Int64
from kvtier_router.frontends.sse import TEXT, TextEvent
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Delta
from kvtier_router.text.tokenizing import ModelTokenizer

_DEFAULT_MAX_TOKENS = 16
_TokenId = Annotated[int, Meta(ge=0, lt=2**32)]


class _Parameters(OpenAiParameters, kw_only=True):
    prompt: str | list[Any]
    logprobs: Int64 | None = None


def read_completion(body: Json, pipeline: Pipeline) -> Exchange:
    given = _Parameters.of(body)
    sampling = given.sampling(_DEFAULT_MAX_TOKENS if given.max_tokens is None else given.max_tokens, given.logprobs)
    request = given.openai_request(_prompt(given.prompt), sampling, [])
    envelope = Envelope("cmpl-", "text_completion", given.model_name(pipeline), include_usage=given.include_usage)
    tokenizer = None if given.logprobs is None else pipeline.tokenizer(request)
    return Exchange(request, _Completion(envelope, tokenizer), given.stream, tokenizer=tokenizer)


def _prompt(prompt: str | list[Any]) -> str | list[int]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise invalid(f"prompt is a batch of {len(prompt)}, which is not supported; send a request for each")
        prompt = prompt[0]
    return prompt if isinstance(prompt, str) else typed(prompt, list[_TokenId], "prompt")


class _Completion:
    """With a tokenizer, it reports log-probabilities."""

    def __init__(self, envelope: Envelope, tokenizer: ModelTokenizer | None) -> None:
        self._envelope = envelope
        self._tokenizer = tokenizer
        self._tokens = 0
        self._offset_chars = 0
        self._text_event: TextEvent | None = None

    def whole(self, deltas: list[Delta]) -> Json:
        return self._envelope.whole(self._choice(deltas), deltas[-1], len(deltas))

    def events(self, delta: Delta) -> bytes:
        self._tokens += 1
        if delta.finish_reason or self._tokenizer:
            return self._envelope.events(self._choice([delta]), delta, self._tokens)
        if not self._text_event:
            self._text_event = self._envelope.text_event(self._choice([delta]) | {"text": TEXT}, delta)
        return self._text_event.of(delta.text) if delta.text else b""

    def _choice(self, deltas: list[Delta]) -> Json:
        return {
            "index": 0,
            "text": "".join(delta.text for delta in deltas),
            "logprobs": self._logprobs(deltas),
            "finish_reason": finish_reason(deltas[-1]),
        }

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        if not self._tokenizer:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for position in positions(deltas, self._tokenizer):
            top: dict[str, float] = {}
            for scored in [*position.top, position.chosen]:
                top.setdefault(scored.token, scored.logprob)  # of tokens with one text, the likeliest
            columns["tokens"].append(position.chosen.token)
            columns["token_logprobs"].append(position.chosen.logprob)
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offset_chars)
            self._offset_chars += len(position.chosen.token)
        return columns
