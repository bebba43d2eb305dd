"""What a request changes in its logits before a token is drawn: `logit_bias`, `min_tokens`, then the penalties.

The counts of a sequence's tokens stay on the device, and a step uploads only the new token. So a token's cost does not
depend on the answer's length, and the number of operators does not depend on a batch's rows.
"""

import math
import weakref
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from kvtier_workers.attention.upload import upload
from kvtier_workers.engine.sequence import Sequence

_IN_PROMPT, _PER_USE = 1, 2  # a count's lowest bit says that the prompt has the token; the rest counts the answer's

_Sparse = tuple[npt.NDArray[np.int64], npt.NDArray[np.float32]]  # places in a flat tensor, and what to add there


@dataclass(slots=True)
class _Line:
    """A sequence's line in the table of counts."""

    index: int
    counted: int = 0  # tokens of the sequence, with its prompt


class Adjustments:
    def __init__(self, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._vocab_size = vocab_size
        self._eos_token_ids = [token for token in eos_token_ids if 0 <= token < vocab_size]
        self._counts = torch.empty(0, vocab_size, dtype=torch.int32)
        self._lines: weakref.WeakKeyDictionary[Sequence, _Line] = weakref.WeakKeyDictionary()
        self._biases: weakref.WeakKeyDictionary[Sequence, _Sparse] = weakref.WeakKeyDictionary()

    def apply(self, logits: torch.Tensor, sequences: dict[int, Sequence]) -> torch.Tensor:
        """A float32 copy, adjusted in those rows. Each sequence must have all its tokens so far."""
        scores = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        _add(scores, [part for row, sequence in sequences.items() for part in self._offsets(row, sequence)])
        if penalized := {row: sequence for row, sequence in sequences.items() if sequence.sampling.has_penalties}:
            lines = self._count(list(penalized.values()), logits.device)
            rows, indices = upload(np.array([list(penalized), lines], np.int64), logits.device)
            samplings = [sequence.sampling for sequence in penalized.values()]
            numbers = [(each.repetition_penalty, each.frequency_penalty, each.presence_penalty) for each in samplings]
            penalties = upload(np.array(numbers, np.float32).T[..., None].copy(), logits.device)
            counts = self._counts.index_select(0, indices)
            scores.index_copy_(0, rows, penalize(scores.index_select(0, rows), counts, penalties))
        return scores

    def _offsets(self, row: int, sequence: Sequence) -> list[_Sparse]:
        sampling, parts = sequence.sampling, []
        if sampling.logit_bias:
            if sequence not in self._biases:
                ids, biases = zip(*sampling.logit_bias, strict=True)
                self._biases[sequence] = np.array(ids, np.int64), np.array(biases, np.float32)
            parts.append(self._biases[sequence])
        if not (sequence.may_end or sequence.grammar):  # a grammar's mask decides, since it may allow nothing else
            ends = np.array([*self._eos_token_ids, *sampling.stop_token_ids], np.int64)
            parts.append((ends, np.full(len(ends), -math.inf, np.float32)))
        return [(ids + row * self._vocab_size, amounts) for ids, amounts in parts]

    def _count(self, sequences: list[Sequence], device: torch.device) -> list[int]:
        """Bring their lines up to date, and say which they are."""
        if new := [sequence for sequence in sequences if sequence not in self._lines]:
            self._give_lines(new, sequences, device)
        lines = [self._lines[sequence] for sequence in sequences]
        parts: list[_Sparse] = []
        used: list[int] = []
        for sequence, line in zip(sequences, lines, strict=True):
            start = line.index * self._vocab_size
            if not line.counted:
                line.counted = sequence.answer_start
                if sequence.sampling.repetition_penalty != 1:
                    ids = np.unique(np.array(sequence.tokens[: line.counted], np.int64))
                    parts.append((ids + start, np.full(len(ids), _IN_PROMPT, np.float32)))
            used += [start + token for token in sequence.tokens[line.counted :]]
            line.counted = len(sequence.tokens)
        _add(self._counts, [*parts, (np.array(used, np.int64), np.full(len(used), _PER_USE, np.float32))])
        return [line.index for line in lines]

    def _give_lines(self, new: list[Sequence], batch: list[Sequence], device: torch.device) -> None:
        """The table has as many lines as the largest batch. A sequence that loses its line is counted again."""
        if len(batch) > len(self._counts):
            grown = torch.empty(1 << (len(batch) - 1).bit_length(), self._vocab_size, dtype=torch.int32, device=device)
            if len(self._counts):
                grown[: len(self._counts)] = self._counts
            self._counts = grown
        for absent in set(self._lines).difference(batch):
            del self._lines[absent]
        free = sorted(set(range(len(self._counts))) - {line.index for line in self._lines.values()})[: len(new)]
        self._lines.update(zip(new, map(_Line, free), strict=True))
        self._counts.index_fill_(0, upload(np.array(free, np.int64), device), 0)


def penalize(scores: torch.Tensor, counts: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    """It overwrites `scores` and `counts`. `penalties` is [repetition, frequency or presence, row, 1]."""
    repetition, frequency, presence = penalties
    factors = torch.where(scores > 0, repetition.reciprocal(), repetition).masked_fill_(counts == 0, 1.0)
    uses = counts.bitwise_right_shift_(1).float()
    return scores.mul_(factors).addcmul_(uses, frequency, value=-1).addcmul_(uses.clamp_(max=1), presence, value=-1)


def _add(target: torch.Tensor, parts: list[_Sparse]) -> None:
    if any(len(places) for places, _ in parts):
        places, amounts = (upload(np.concatenate(each), target.device) for each in zip(*parts, strict=True))
        target.view(-1).index_add_(0, places, amounts.to(target.dtype))
