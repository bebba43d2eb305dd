"""A replayed step's inputs, in device memory that never moves, so that a graph can read them.

A batch is padded up to a bucket's tokens. A padding token reads no KV, and has a negative slot so that it writes none.
"""

import functools

import numpy as np
import torch

from kvtier_workers.attention.batch import Attend, Span, token_places
from kvtier_workers.attention.plugin import AttentionStep, by_token
from kvtier_workers.attention.upload import upload, upload_into


class DeviceTables:
    """The block tables of a batch, one to a line. A step uploads only what has changed in them."""

    def __init__(self, lines: int, line_blocks: int, device: torch.device) -> None:
        self._line_blocks = line_blocks
        self.slots = torch.zeros(lines * line_blocks, dtype=torch.int32, device=device)
        self._uploaded: list[list[int]] = [[] for _ in range(lines)]  # how each line of `slots` begins
        self._lines: dict[int, int] = {}

    def load(self, spans: list[Span]) -> list[int]:
        """Where each span's table starts in `slots`."""
        starts, changes = [], []
        for span, line in zip(spans, self._assign_lines(spans), strict=True):
            starts.append(line * self._line_blocks)
            table = span.slots if len(span.slots) <= self._line_blocks else span.slots[: self._line_blocks]
            if table != (uploaded := self._uploaded[line]):
                same = _shared_prefix(table, uploaded)
                uploaded[same:] = new = table[same:]
                changes.append((np.arange(starts[-1] + same, starts[-1] + len(table)), np.array(new, np.int64)))
        if changes:
            places, slots = upload(np.concatenate(changes, axis=1), self.slots.device)
            self.slots.index_copy_(0, places, slots.int())
        return starts

    def _assign_lines(self, spans: list[Span]) -> list[int]:
        """A sequence keeps its line while others come and go. Its list's identity is a hint: `load` compares slots."""
        kept = [self._lines.pop(id(span.slots), None) for span in spans]
        taken = set(kept)
        free = (line for line in range(len(self._uploaded)) if line not in taken)
        lines = [next(free) if line is None else line for line in kept]
        self._lines = {id(span.slots): line for span, line in zip(spans, lines, strict=True)}
        return lines


def _shared_prefix(first: list[int], second: list[int]) -> int:
    """Its length. Comparing lists costs less than converting them to arrays, so this bisects."""
    same, most = 0, min(len(first), len(second))
    end = most  # mostly a table has only grown
    while same < most:
        if first[same:end] == second[same:end]:
            same = end
        else:
            most = end - 1
        end = (same + most + 1) // 2
    return same


class TokenInputs:
    def __init__(self, tokens: int, block_size: int, device: torch.device) -> None:
        self._block_size = block_size
        self.token_ids = torch.zeros(tokens, dtype=torch.int64, device=device)
        self.places = torch.zeros(2, tokens, dtype=torch.int64, device=device)

    def load(self, token_ids: torch.Tensor, spans: list[Span]) -> None:
        """Every place is rewritten, so none is left with the slot of a request that has ended."""
        places = np.zeros(self.places.shape, np.int64)
        places[1] = -1
        places[:, : len(token_ids)] = token_places(spans, self._block_size)
        upload_into(self.places, places)
        self.token_ids[: len(token_ids)] = token_ids


class StaticStep:
    """The first `tokens` of the inputs, whatever they hold when the device gets to them."""

    def __init__(self, pool: torch.Tensor, inputs: TokenInputs, tokens: int, attend: Attend) -> None:
        self.pool = pool
        self.token_ids = inputs.token_ids[:tokens]
        self.positions, self.slots = inputs.places[:, :tokens]
        self.attend = attend

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        sources, places = self._writes
        by_token(self.pool)[layer].index_put_(places, torch.cat((key, value)).permute(2, 0, 1, 3)[sources])

    def of_layer(self, layer: int) -> tuple[AttentionStep, int]:
        return self, layer

    @functools.cached_property
    def _writes(self) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """torch cannot be told to skip padding, so that repeats token 0's write: the same bytes to the same place."""
        sources = torch.arange(len(self.slots), device=self.slots.device) * (self.slots >= 0)
        return sources, (self.slots[sources], self.positions[sources] % self.pool.shape[4])
