"""Which tokens a grammar allows next, in any engine. A call may never return, so only `grammars.process` makes any.

A token is text or a control token. Text matches the grammar's strings, patterns and schemas. A control token is allowed
only where the grammar names it, and an end token also wherever the answer is complete.
"""

import copy
import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvtier.core.errors import one_line
from kvtier.core.named_tokens import named_token_ids

Flags = npt.NDArray[np.bool_]  # one for each of the model's tokens; numpy's calls cost less than torch's

_LIMITS = LLParserLimits(verbose_errors=False)  # verbose errors quote the answer so far
# An added token that is neither a word nor whitespace, such as [THINK]. By itself llguidance knows only <think>'s kind.
_MARKER = re.compile(r"[^\w\s▁].*\w.*[^\w\s▁]")
_OWN_END = {"content": "<|end of a kvtier grammar|>", "special": True} | dict.fromkeys(
    ("single_word", "lstrip", "rstrip", "normalized"), False
)
_KEPT_VOCABULARIES = 4
_SPELLED_CHARS = 32
_CONTROL_PREFIX = b"\xff"  # llguidance's, in forced bytes


class GrammarError(Exception):
    """The grammar cannot be enforced, here or at all."""


@dataclass(frozen=True)
class _Vocabulary:
    tokenizer: LLTokenizer
    is_text: Flags


class Grammar:
    """One answer's way through its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: _Vocabulary, named: set[int], ends: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._named = np.array([token for token in named if not vocabulary.is_text[token]], np.int64)
        self._ends = ends
        self._end_ids = np.array(sorted(ends), np.int64)
        self._past_end = 0  # tokens since the answer ended, with the end token

    @property
    def ended(self) -> bool:
        return bool(self._past_end)

    def copy(self) -> "Grammar":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def consume(self, token: int) -> None:
        if self._past_end or token in self._ends:
            self._past_end += 1
        else:
            self._matcher.consume_token(token)

    def take_back(self, count: int) -> None:
        past_end = min(count, self._past_end)
        self._past_end -= past_end
        if count > past_end:
            self._matcher.rollback(count - past_end)

    def count_valid(self, tokens: list[int]) -> int:
        """How many of them could be consumed in a row, short of an end token."""
        before_end = next((place for place, token in enumerate(tokens) if token in self._ends), len(tokens))
        return self._matcher.validate_tokens(tokens[:before_end]) if before_end and not self.ended else 0

    def allowed(self, *, may_end: bool = True) -> Flags:
        """Without `may_end`, end tokens are allowed only if nothing else is. An ended answer gets only those."""
        allowed = np.zeros_like(self._vocabulary.is_text) if self.ended else self._continuations()
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())
        ends = allowed[self._end_ids] | (self.ended or self._matcher.is_accepting())
        allowed[self._end_ids] = False
        goes_on = allowed.any()
        if not (goes_on or ends.any()):
            raise GrammarError("the grammar allows no token of this model here")
        if may_end or not goes_on:
            allowed[self._end_ids] = ends
        return allowed

    def _continuations(self) -> Flags:
        """Where the grammar leaves no choice, llguidance offers only the token that the tokenizer would make.

        That may be a control token or an end token which merely reads like the fixed text. Then the text is spelled.
        """
        matcher, is_text = self._matcher, self._vocabulary.is_text
        offered = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(is_text)] != 0
        allowed: Flags = offered & is_text
        allowed[self._end_ids] = False
        named = self._named[offered[self._named]]
        if allowed.any() or len(named) > 1 or (len(named) and matcher.validate_tokens(named.tolist())):
            allowed[named] = True
        elif not matcher.is_stopped():
            allowed[self._spelling()] = True
        return allowed

    def _spelling(self) -> list[int]:
        """The longest text token that starts the fixed text, if there is one."""
        tokenizer, is_text = self._vocabulary.tokenizer, self._vocabulary.is_text
        text = self._matcher.compute_ff_bytes().partition(_CONTROL_PREFIX)[0].decode(errors="ignore")[:_SPELLED_CHARS]
        firsts = (token for chars in range(len(text), 0, -1) for token in tokenizer.greedy_tokenize(text[:chars])[:1])
        return next(
            ([token] for token in firsts if token < len(is_text) and is_text[token] and token not in self._ends), []
        )


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._added_tokens: dict[str, int] = {}  # read with the first vocabulary
        self._vocabulary = functools.lru_cache(_KEPT_VOCABULARIES)(self._build_vocabulary)

    def read_tokenizer(self) -> None:
        """Otherwise the first grammar does."""
        self._vocabulary(frozenset())

    def compile(self, grammar: str, end_token_ids: Iterable[int]) -> Grammar:
        if not (ends := frozenset(token for token in end_token_ids if 0 <= token < self._vocab_size)):
            raise GrammarError("this model has no end-of-sequence token, which structured output needs")
        vocabulary = self._usable_vocabulary(frozenset())
        try:
            named = named_token_ids(grammar, self._added_tokens, self._vocab_size)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _unenforceable("it is malformed") from None
        if named and (words := [t for t in named.intersection(self._added_tokens.values()) if vocabulary.is_text[t]]):
            vocabulary = self._usable_vocabulary(frozenset(words))
        matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise _unenforceable(matcher.get_error())
        return Grammar(matcher, vocabulary, named, ends)

    def _usable_vocabulary(self, named: frozenset[int]) -> _Vocabulary:
        if isinstance(vocabulary := self._vocabulary(named), str):
            raise GrammarError(f"this model's tokenizer does not support structured output: {vocabulary}")
        return vocabulary

    def _build_vocabulary(self, named: frozenset[int]) -> _Vocabulary | str:
        """Or why there is none. The `named` added tokens become control tokens, whatever they look like."""
        try:
            spec: dict[str, Any] = json.loads(self._tokenizer_json) | {"padding": None, "truncation": None}
            self._added_tokens = {token["content"]: token["id"] for token in spec["added_tokens"]}
            for token in spec["added_tokens"]:
                token["special"] |= token["id"] in named or bool(_MARKER.fullmatch(token["content"]))
            # llguidance's end token is none of the model's, so that a grammar can name any of those.
            end = max([len(spec["model"]["vocab"]), *(token + 1 for token in self._added_tokens.values())])
            spec["added_tokens"].append(_OWN_END | {"id": end})
            tokenizer = LLTokenizer(json.dumps(spec), n_vocab=max(self._vocab_size, end + 1), eos_token=end)
        except Exception as error:
            return one_line(error)[:300]
        return _Vocabulary(tokenizer, np.array([not tokenizer.is_special_token(t) for t in range(self._vocab_size)]))


def _unenforceable(reason: str) -> GrammarError:
    return GrammarError(f"the grammar cannot be enforced: {one_line(reason)[:300]}")
