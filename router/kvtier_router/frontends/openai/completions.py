"""OpenAI's `/v1/completions`."""

from typing import Any

from kvtier.core.keys import unpack_tokens
from kvtier.runtime.refusal import invalid
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Choice, Delta
from kvtier_router.frontends.exchange import Exchange
from kvtier_router.frontends.openai.choices import ChoicesAnswer, finish_reason
from kvtier_router.frontends.openai.logprobs import scored, token_text
from kvtier_router.frontends.openai.parameters import ChoicesParameters
from kvtier_router.frontends.parameters import Int64, TokenId
from kvtier_router.frontends.sse import TEXT
from kvtier_router.request import Json
from kvtier_router.text.json_input import typed

_DEFAULT_MAX_TOKENS = 16
_MAX_CHOICES = 2048


class _Parameters(ChoicesParameters, kw_only=True):
    prompt: str | list[Any]
    logprobs: Int64 | None = None
    echo: bool = False
    best_of: Int64 | None = None
    add_special_tokens: bool = True


def read_completion(body: Json) -> Exchange:
    given = _Parameters.of(body)
    prompts = _prompts(given.prompt)
    if len(prompts) * given.n > _MAX_CHOICES:
        raise invalid(f"prompt and n ask for {len(prompts) * given.n} choices; the limit is {_MAX_CHOICES}")
    if given.best_of not in (None, 1, given.n):
        raise invalid("the parameter 'best_of' is supported only as the same number as n; leave it out")
    if not given.add_special_tokens and isinstance(prompts[0], str):
        raise invalid("the parameter 'add_special_tokens' is supported only as True; send token ids instead")
    max_tokens = _DEFAULT_MAX_TOKENS if given.max_tokens is None else given.max_tokens or int(given.echo)
    scores_prompt = given.echo and given.logprobs is not None
    requests = [
        given.openai_request(prompt, given.sampling(max_tokens, given.logprobs, prompt_logprobs=scores_prompt), [])
        for prompt in prompts
    ]

    def writer(choice: Choice) -> _Completion:
        return _Completion(given, choice, prompts[choice.index // given.n])

    answer = ChoicesAnswer("cmpl-", "text_completion", given, len(prompts), writer)
    return Exchange(requests, answer, given.stream, given.n, is_large=scores_prompt)


def _prompts(prompt: str | list[Any]) -> list[str] | list[list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if prompt and isinstance(prompt[0], str):
        return typed(prompt, list[str], "prompt")
    return typed(prompt if prompt and isinstance(prompt[0], list) else [prompt], list[list[TokenId]], "prompt")


class _Completion:
    def __init__(self, given: _Parameters, choice: Choice, prompt: str | list[int]) -> None:
        self._given = given
        self._choice = choice
        self._unechoed = prompt if given.echo else None
        self._offset_chars = 0

    def whole(self, deltas: list[Delta]) -> Json:
        prompt, self._unechoed = self._unechoed, None
        reason = finish_reason(deltas[-1])
        if self._given.max_tokens == 0:
            deltas, reason = [], "length"
        text = "".join([delta.text for delta in deltas])
        if prompt is not None:
            text = (prompt if isinstance(prompt, str) else self._choice.tokenizer.decode_all(prompt)) + text
        return {
            "text": text,
            "logprobs": self._logprobs(deltas, with_prompt=prompt is not None),
            "finish_reason": reason,
        }

    def change(self, delta: Delta) -> Json | None:
        is_empty = not (delta.pieces or delta.finish_reason) and self._unechoed is None and delta.logprobs is None
        return None if is_empty else self.whole([delta])

    def repeated(self, kind: type) -> Json | None:
        return {"text": TEXT, "logprobs": None, "finish_reason": None} if self._given.logprobs is None else None

    def _logprobs(self, deltas: list[Delta], *, with_prompt: bool) -> Json | None:
        """With `echo`, the end token has an entry too, for evaluations take the last one to be the answer's."""
        if self._given.logprobs is None:
            return None
        positions: list[tuple[int, pb.TokenLogprobs | None]] = []
        if with_prompt:
            tokens = unpack_tokens(self._choice.packed_prompt)
            positions += zip(tokens, [None, *self._choice.prompt_logprobs], strict=True)
        positions += [
            (delta.token_id, delta.logprobs) for delta in deltas if self._given.echo or not delta.is_end_token
        ]
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprobs in positions:
            text, logprob, top = token_text(self._choice.tokenizer, token_id), None, None
            if logprobs is not None:
                chosen, *likeliest = scored(self._choice.tokenizer, token_id, logprobs)
                logprob, top = chosen.logprob, dict[str, float]()
                for each in [*likeliest, chosen]:
                    top.setdefault(each.token, each.logprob)  # of tokens with one text, the likeliest
            for column, value in zip(columns.values(), (text, logprob, top, self._offset_chars), strict=True):
                column.append(value)
            self._offset_chars += len(text)
        return columns
