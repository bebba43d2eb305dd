"""Which tokens each sequence's grammar allows next."""

import numpy as np
import torch

from kvtier_workers.engine.sequence import Sequence
from kvtier_workers.grammars.constraints import Constraint, Constraints
from kvtier_workers.messages import SamplingError


class GrammarMasks:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._all = Constraints(lambda: tokenizer_json, vocab_size)
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._constraints: dict[Sequence, Constraint] = {}
        self.are_awaited = False

    def ask(self, sequence: Sequence) -> None:
        if not (constraint := self._constraints.get(sequence)):
            ends = self._eos_token_ids.union(sequence.sampling.stop_token_ids)
            constraint = self._constraints[sequence] = self._all.open(sequence.caller, sequence.grammar, ends)
        new_tokens = sequence.tokens[sequence.answer_start + len(constraint.tokens) :]
        self._all.ask(constraint, new_tokens, may_end=sequence.may_end)

    def forget(self, sequence: Sequence) -> None:
        self._all.close(self._constraints.pop(sequence))

    def poll(self) -> list[tuple[Sequence, SamplingError]]:
        self._all.poll()
        self.are_awaited, failed = False, []
        for sequence, constraint in self._constraints.items():
            draws = sequence.launched > 0 and sequence.next_start >= len(sequence.tokens)
            sequence.awaits_mask = sequence.is_unmasked or (constraint.is_wary and (draws or not constraint.masks))
            self.are_awaited |= sequence.awaits_mask
            if constraint.error:
                failed.append((sequence, constraint.error))
        return failed

    def allowed(self, sequences: dict[int, Sequence], *, for_others: bool) -> dict[int, torch.Tensor]:
        """For each row whose mask comes in time, a flag on the CPU for each token. The others become `is_unmasked`."""
        constraints = {row: self._constraints[sequence] for row, sequence in sequences.items()}
        self._all.wait(list(constraints.values()), for_others=for_others)
        allowed = {}
        for row, constraint in constraints.items():
            if constraint.masks:
                bits = np.frombuffer(constraint.masks[0], np.uint8)
                flags = np.unpackbits(bits, count=self._vocab_size, bitorder="little")
                allowed[row] = torch.frombuffer(flags, dtype=torch.bool)
            else:
                sequences[row].is_unmasked = True
        return allowed
