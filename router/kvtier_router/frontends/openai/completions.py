"""OpenAI's `/v1/completions`."""

import itertools
from typing import Any

from kvtier.core.keys import TOKEN_BYTES, unpack_tokens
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
from kvtier_router.tenancy.tally import pack_counted
from kvtier_router.text.json_input import typed
from kvtier_router.text.stream import TAIL_BYTES, Detokenizer

_DEFAULT_MAX_TOKENS = 16
_MAX_CHOICES = 2048
_MAX_LOGPROBS = 20
_TOKEN_CHARS = 4
_ENTRY_BYTES = 96  # a log-probability as the worker sent it, and twice as JSON
_BUILDING_ENTRY_BYTES = 100  # in Python's objects, for one choice at a time


class _Parameters(ChoicesParameters, kw_only=True):
    prompt: str | list[Any]
    logprobs: Int64 | None = None
    echo: bool = False
    best_of: Int64 | None = None
    add_special_tokens: bool = True

    def echo_bytes(self, prompts: list[str] | list[bytes]) -> int:
        if not self.echo:
            return 0
        entries = 0 if self.logprobs is None else 2 + min(max(self.logprobs, 0), _MAX_LOGPROBS)
        tokens = [len(prompt) // (_TOKEN_CHARS if isinstance(prompt, str) else TOKEN_BYTES) for prompt in prompts]
        building_bytes = max(tokens) * entries * _BUILDING_ENTRY_BYTES
        return self.n * sum(tokens) * (3 * _TOKEN_CHARS + entries * _ENTRY_BYTES) + building_bytes


def read_completion(body: Json) -> Exchange:
    given = _Parameters.of(body)
    if (choices := given.n * _count(given.prompt)) > _MAX_CHOICES:
        raise invalid(f"prompt and n ask for {choices} choices; the limit is {_MAX_CHOICES}")
    prompts, given.prompt = _prompts(given.prompt), ""  # `given` lives as long as the answer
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
    return Exchange(requests, answer, given.stream, given.n, scores_prompt, given.echo_bytes(prompts))


def _count(prompt: str | list[Any]) -> int:
    return len(prompt) if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else 1


def _prompts(prompt: str | list[Any]) -> list[str] | list[bytes]:
    if isinstance(prompt, str):
        return [prompt]
    if prompt and isinstance(prompt[0], str):
        return typed(prompt, list[str], "prompt")
    batch = prompt if prompt and isinstance(prompt[0], list) else [prompt]
    return [pack_counted(ids) for ids in typed(batch, list[list[TokenId]], "prompt")]


class _Completion:
    def __init__(self, given: _Parameters, choice: Choice, prompt: str | bytes) -> None:
        self._given = given
        self._choice = choice
        self._unechoed = prompt if given.echo else None
        self._answer: Detokenizer | None = None
        self._offset_chars = 0  # of the answer's next token

    def whole(self, deltas: list[Delta]) -> Json:
        prompt, self._unechoed = self._unechoed, None
        reason = finish_reason(deltas[-1])
        if self._given.max_tokens == 0:
            deltas, reason = [], "length"
        text = "".join([delta.text for delta in deltas])
        echoed = self._choice.tokenizer.decode_all(unpack_tokens(prompt)) if isinstance(prompt, bytes) else prompt or ""
        self._offset_chars += len(echoed)
        logprobs = None if self._given.logprobs is None else self._logprobs(prompt, deltas)
        return {"text": echoed + text, "logprobs": logprobs, "finish_reason": reason}

    def change(self, delta: Delta) -> Json | None:
        is_empty = not (delta.pieces or delta.finish_reason) and self._unechoed is None and delta.logprobs is None
        return None if is_empty else self.whole([delta])

    def repeated(self, kind: type) -> Json | None:
        return {"text": TEXT, "logprobs": None, "finish_reason": None} if self._given.logprobs is None else None

    def _logprobs(self, prompt: str | bytes | None, deltas: list[Delta]) -> Json:
        """With `echo`, the end token has an entry too, for evaluations take the last one to be the answer's."""
        tokenizer, packed = self._choice.tokenizer, self._choice.packed_prompt
        positions: list[tuple[int, pb.TokenLogprobs | None, int]] = []
        if prompt is not None:
            tokens = unpack_tokens(packed)
            bos_tokens = min(tokenizer.bos_tokens, len(tokens) - 1) if isinstance(prompt, str) else 0
            offsets = self._prompt_offsets(tokens, bos_tokens)
            positions += zip(tokens, [None, *self._choice.prompt_logprobs], offsets, strict=True)
        self._answer = self._answer or Detokenizer(tokenizer.decode, unpack_tokens(packed[-TAIL_BYTES:]))
        for delta in deltas:
            if self._given.echo or not delta.is_end_token:
                positions.append((delta.token_id, delta.logprobs, self._offset_chars))
                self._offset_chars += len(self._answer.add(delta.token_id))
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprobs, offset_chars in positions:
            text, logprob, top = token_text(tokenizer, token_id), None, None
            if logprobs is not None:
                chosen, *likeliest = scored(tokenizer, token_id, logprobs)
                logprob, top = chosen.logprob, dict[str, float]()
                for each in [*likeliest, chosen]:
                    top.setdefault(each.token, each.logprob)  # of tokens with one text, the likeliest
            for column, value in zip(columns.values(), (text, logprob, top, offset_chars), strict=True):
                column.append(value)
        return columns

    def _prompt_offsets(self, tokens: list[int], bos_tokens: int) -> list[int]:
        """Tokens that the tokenizer added take no room, and the parts of a character all start where it does."""
        detokenizer = Detokenizer(self._choice.tokenizer.decode_all)
        ends = itertools.accumulate((len(detokenizer.add(token)) for token in tokens[bos_tokens:-1]), initial=0)
        return [0] * bos_tokens + [min(chars, self._offset_chars) for chars in ends]
