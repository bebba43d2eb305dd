"""A decode step's inputs, in device memory that never moves, so that a graph can read them.

A batch is padded up to a bucket's size. A padding row has length 0, so it reads no KV. It cannot be told to write
none, so it repeats row 0's write: the same bytes to the same place.
"""

import numpy as np
import torch

from kvtier_workers.attention.batch import DecodeTables, Span, StaticBackend
from kvtier_workers.attention.plugin import by_token

_FIELDS = 7  # for each row: token id, position, table start, length; the row whose KV it writes, its slot and offset


class DecodeInputs:
    """A step uploads a few numbers for each row, and only what has changed in the block tables."""

    def __init__(self, rows: int, table_blocks: int, block_size: int, device: torch.device) -> None:
        self._table_blocks = table_blocks
        self._block_size = block_size
        self.fields = torch.zeros(_FIELDS, rows, dtype=torch.int64, device=device)
        self.slots = torch.zeros(rows * table_blocks, dtype=torch.int32, device=device)
        self._uploaded: list[list[int]] = [[] for _ in range(rows)]  # how each line of `slots` begins
        self._lines: dict[int, int] = {}

    def load(self, token_ids: list[int], spans: list[Span]) -> None:
        """Every row is rewritten, so none is left with the slot of a request that has ended."""
        rows = []
        places: list[int] = []
        slots: list[int] = []
        for row, (token_id, span, line) in enumerate(zip(token_ids, spans, self._assign_lines(spans), strict=True)):
            block, offset = divmod(span.start, self._block_size)
            table, uploaded, start = span.slots[: block + 1], self._uploaded[line], line * self._table_blocks
            if table != uploaded:
                same = len(uploaded) if table[: len(uploaded)] == uploaded else 0
                places += range(start + same, start + len(table))
                slots += table[same:]
                self._uploaded[line] = table
            rows.append((token_id, span.start, start, span.end, row, table[block], offset))
        fields = np.zeros(self.fields.shape, np.int64)
        fields[:, : len(rows)] = np.array(rows).T
        fields[-2:, len(rows) :] = fields[-2:, :1]
        self.fields.copy_(torch.from_numpy(fields))
        if places:
            changes = torch.from_numpy(np.array([places, slots], np.int64)).to(self.slots.device)
            self.slots.index_copy_(0, changes[0], changes[1].int())

    def _assign_lines(self, spans: list[Span]) -> list[int]:
        """A sequence keeps its line while others come and go. Its list's identity is a hint: `load` compares slots."""
        kept = [self._lines.pop(id(span.slots), None) for span in spans]
        taken = set(kept)
        free = (line for line in range(len(self._uploaded)) if line not in taken)
        lines = [next(free) if line is None else line for line in kept]
        self._lines = {id(span.slots): line for span, line in zip(spans, lines, strict=True)}
        return lines


class StaticStep:
    """The first `rows` rows of the inputs, whatever they hold when the device gets to them."""

    def __init__(self, pool: torch.Tensor, inputs: DecodeInputs, rows: int, heads: int, backend: StaticBackend) -> None:
        self.token_ids, self.positions, starts, lengths, self._sources, *places = inputs.fields[:, :rows]
        self._places = tuple(places)
        self._by_token = by_token(pool)
        self.attend = backend(pool, DecodeTables(inputs.slots, starts, lengths), heads)

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        self._by_token[layer].index_put_(self._places, torch.cat((key, value)).permute(2, 0, 1, 3)[self._sources])
