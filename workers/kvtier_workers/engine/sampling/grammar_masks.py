"""Which tokens a sequence's grammar allows next."""

from dataclasses import dataclass

import torch

from kvtier_workers.bridge.grammar import Grammar, GrammarError, Grammars
from kvtier_workers.engine.sequence import Sequence
from kvtier_workers.messages import SamplingError


@dataclass
class _State:
    grammar: Grammar
    consumed: int  # tokens of the sequence, with its prompt


class GrammarMasks:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._grammars = Grammars(tokenizer_json, vocab_size)
        self._eos_token_ids = eos_token_ids

    def allowed(self, sequence: Sequence) -> torch.Tensor | SamplingError:
        """A flag for each of the model's tokens, on the CPU. It takes account of stop tokens and `min_tokens`."""
        try:
            return torch.frombuffer(self._advance(sequence).allowed(may_end=sequence.may_end), dtype=torch.bool)
        except GrammarError as error:
            return SamplingError(str(error), bad_request=True)

    def _advance(self, sequence: Sequence) -> Grammar:
        state = sequence.grammar_state
        if not isinstance(state, _State):
            ends = self._eos_token_ids.union(sequence.sampling.stop_token_ids)
            state = sequence.grammar_state = _State(
                self._grammars.compile(sequence.grammar, ends), sequence.answer_start
            )
        for token in sequence.tokens[state.consumed :]:
            state.grammar.consume(token)
        state.consumed = len(sequence.tokens)
        return state.grammar
