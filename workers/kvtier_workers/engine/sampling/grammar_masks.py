"""Which tokens a sequence's grammar allows next. llguidance's limits bound the work for each grammar and each token."""

import functools
import json
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvtier.core.errors import one_line
from kvtier_workers.engine.sequence import Sequence
from kvtier_workers.messages import SamplingError

_LIMITS = LLParserLimits(verbose_errors=False)  # verbose errors quote the answer so far
_Flags = npt.NDArray[np.bool_]  # each row has a mask of its own, and numpy's calls cost less than torch's


@dataclass(frozen=True)
class _Vocabulary:
    tokenizer: LLTokenizer
    is_text: _Flags  # for each of the model's tokens: neither special, nor an end, nor unknown to the tokenizer


@dataclass
class _State:
    matcher: LLMatcher
    consumed: int  # tokens of the sequence, with its prompt
    ended: bool = False


class GrammarMasks:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(token for token in eos_token_ids if 0 <= token < vocab_size)

    def allowed(self, sequence: Sequence) -> torch.Tensor | SamplingError:
        """A flag for each of the model's tokens, on the CPU. The end tokens are set once the answer is valid."""
        vocabulary = self._vocabulary
        if isinstance(vocabulary, SamplingError):
            return vocabulary
        state = self._advance(sequence, vocabulary)
        allowed = np.zeros_like(vocabulary.is_text) if state.ended else self._text_tokens(state.matcher, vocabulary)
        if state.matcher.is_error():
            reason = one_line(state.matcher.get_error())[:300]
            return SamplingError(f"the grammar cannot be enforced: {reason}", bad_request=True)
        allowed[self._eos_token_ids] = state.ended or state.matcher.is_accepting()
        if not allowed.any():
            return SamplingError("the grammar allows no token of this model here", bad_request=True)
        return torch.frombuffer(allowed, dtype=torch.bool)

    def _advance(self, sequence: Sequence, vocabulary: _Vocabulary) -> _State:
        state = sequence.grammar_state
        if not isinstance(state, _State):
            matcher = LLMatcher(vocabulary.tokenizer, sequence.grammar, log_level=0, limits=_LIMITS)
            state = sequence.grammar_state = _State(matcher, sequence.answer_start)
        for token in sequence.tokens[state.consumed :]:
            if token in self._eos_token_ids:
                state.ended = True  # a sequence that ignores it gets only more of them
            else:
                state.matcher.consume_token(token)
        state.consumed = len(sequence.tokens)
        return state

    def _text_tokens(self, matcher: LLMatcher, vocabulary: _Vocabulary) -> _Flags:
        bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        allowed: _Flags = (bias[: self._vocab_size] != 0) & vocabulary.is_text
        if not allowed.any() and not matcher.is_stopped():
            # Where fixed text reads like a special token, llguidance offers only that token. Spell the text instead.
            for token in vocabulary.tokenizer.greedy_tokenize(matcher.compute_ff_bytes().decode(errors="ignore"))[:1]:
                if token < self._vocab_size:
                    allowed[token] = vocabulary.is_text[token]
        return allowed

    @functools.cached_property
    def _vocabulary(self) -> _Vocabulary | SamplingError:
        """Built for the first grammar, so that a worker that sees none spends neither time nor memory on it."""
        if not self._eos_token_ids:
            return SamplingError(
                "this model has no end-of-sequence token, which structured output needs", bad_request=True
            )
        try:
            spec = json.loads(self._tokenizer_json) | {"padding": None, "truncation": None}
            sizes = [self._vocab_size, len(spec["model"]["vocab"]), *(t["id"] + 1 for t in spec["added_tokens"])]
            tokenizer = LLTokenizer(json.dumps(spec), n_vocab=max(sizes), eos_token=self._eos_token_ids[0])
        except Exception as error:
            reason = one_line(error)[:300]
            return SamplingError(
                f"this model's tokenizer does not support structured output: {reason}", bad_request=True
            )
        is_text = np.array([not tokenizer.is_special_token(token) for token in range(self._vocab_size)])
        is_text[self._eos_token_ids] = False
        return _Vocabulary(tokenizer, is_text)
