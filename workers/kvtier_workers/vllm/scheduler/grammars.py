"""A worker's grammars, enforced in vLLM's scheduler by the same code as in our own engine.

vLLM's backend knows one end token and no stop tokens, and takes a control token such as [THINK] for text. So a request
comes with a placeholder for vLLM to compile, and its real grammar is put in that one's place.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from kvtier_workers.bridge.grammar import Grammar, GrammarError, Grammars

GRAMMAR = "kvtier_grammar"  # among a request's extra arguments
PLACEHOLDER = 'start: "?"'


class WorkerGrammars:
    def __init__(self, model_config: Any) -> None:
        self._model_config = model_config
        self._compiler = ThreadPoolExecutor(1, "kvtier-grammars")  # vLLM's steps go on meanwhile

    def install(self, request: Any) -> None:
        if request.structured_output_request and (grammar := (request.sampling_params.extra_args or {}).get(GRAMMAR)):
            ends = sorted(request.sampling_params.all_stop_token_ids)
            request.structured_output_request.grammar = self._compiler.submit(self._compile, grammar, ends)

    def _compile(self, grammar: str, ends: list[int]) -> "_VllmGrammar":
        return _VllmGrammar(self._grammars.compile(grammar, ends))

    @functools.cached_property
    def _grammars(self) -> Grammars:
        from kvtier_workers.engine.model.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(Path(self._model_config.model))
        return Grammars(tokenizer.backend_tokenizer.to_str(), self._model_config.get_vocab_size())


class _VllmGrammar(StructuredOutputGrammar):
    """vLLM applies `min_tokens` itself, and as we do: an end token is allowed early only if nothing else is."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._consumed = 0
        self._failed_at: int | None = None  # the place of a token that had no mask

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        row = bitmask[batch_index].numpy().view(np.uint8)
        if self._failed_at == self._consumed:  # that was after a draft which vLLM has since dropped
            self._failed_at = None
        try:
            allowed = self._grammar.allowed()
        except GrammarError:  # vLLM has to sample something, and fails the request when that is not accepted
            self._failed_at, allowed = self._consumed, np.ones(len(row) * 8, np.bool_)
        bits = np.packbits(allowed, bitorder="little")[: len(row)]
        row[: len(bits)], row[len(bits) :] = bits, 0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._failed_at is not None and self._consumed <= self._failed_at < self._consumed + len(tokens):
            return False
        for token in tokens:
            self._grammar.consume(token)
        self._consumed += len(tokens)
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """For a draft, which vLLM pads with -1."""
        return tokens[: self._grammar.count_valid(tokens[: tokens.index(-1)] if -1 in tokens else tokens)]

    def rollback(self, num_tokens: int) -> None:
        self._grammar.take_back(num_tokens)
        self._consumed -= num_tokens

    def is_terminated(self) -> bool:
        return self._grammar.ended

    def reset(self) -> None:
        self.rollback(self._consumed)
