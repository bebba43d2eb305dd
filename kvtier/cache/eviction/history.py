"""Which chains one tenant has used, whether or not the tier still has them. It costs four bytes a block.

Blocks that were last used together, and are of one kind, form a run. A request takes what it reuses out of the old
runs, and makes new ones.
"""

from bisect import bisect_left
from collections import OrderedDict

from msgspec import Struct
from msgspec.structs import replace

from kvtier.cache.eviction.survival import Kind, Survival
from kvtier.core.keys import Key

_MARK_BYTES = 4  # of each key; a collision only miscounts one run
_RUN_BYTES = 320  # a run's objects and its place in the table
_MAX_RETURNS = 16


class Run(Struct, frozen=True, gc=False):
    marks: bytes
    kind: Kind
    returns: int  # how often these blocks, or the conversation that they continue, have come back
    epoch: int
    is_tip: bool  # a request that goes on from here is the next turn of a conversation

    @property
    def blocks(self) -> int:
        return len(self.marks) // _MARK_BYTES


class UsageHistory:
    def __init__(self, survival: Survival) -> None:
        self._survival = survival
        self._runs: OrderedDict[bytes, Run] = OrderedDict()  # by first mark, oldest first
        self.size_bytes = 0

    def use(self, keys: list[Key]) -> list[Run]:
        """Count what this chain reuses, and return the runs that it now consists of."""
        marks = b"".join([key[:_MARK_BYTES] for key in keys])
        parts: list[tuple[int, int]] = []  # the end in `marks`, and returns
        known = turn = 0
        while run := self._runs.get(marks[known : known + _MARK_BYTES]):
            known += (shared := self._reuse(run, marks, known))
            returns = min(run.returns + 1, _MAX_RETURNS)
            # A template may render the end of the last turn anew, so most of it is enough.
            turn = returns if run.is_tip and 2 * shared > len(run.marks) else 0
            if parts and parts[-1][1].bit_length() == returns.bit_length():
                parts.pop()
            parts.append((known, returns))
        if new_blocks := (len(marks) - known) // _MARK_BYTES:
            parts.append((len(marks), turn))
        runs, start = [], 0
        for end, returns in parts:
            kind = Kind(returns.bit_length(), end > known, new_blocks.bit_length())
            is_tip = end == len(marks) and bool(new_blocks or turn)
            runs.append(run := Run(marks[start:end], kind, returns, self._survival.epoch, is_tip))
            self._survival.begin(kind, run.blocks)
            self._add(run)
            start = end
        return runs

    def forget_oldest(self) -> None:
        self._end(next(iter(self._runs.values())))

    def _reuse(self, run: Run, marks: bytes, start: int) -> int:
        """Take from a run what it shares with `marks` from `start` on, and say how many bytes that is."""
        ends = range(_MARK_BYTES, len(run.marks) + 1, _MARK_BYTES)
        blocks = bisect_left(ends, True, key=lambda end: not marks.startswith(run.marks[:end], start))
        self._survival.end(run.kind, run.epoch, blocks, reused=True)
        self._remove(run)
        if rest := run.marks[blocks * _MARK_BYTES :]:
            self._add(replace(run, marks=rest))
        return blocks * _MARK_BYTES

    def _add(self, run: Run) -> None:
        if other := self._runs.get(run.marks[:_MARK_BYTES]):  # its head was forgotten, so it was not found
            self._end(other)
        self._runs[run.marks[:_MARK_BYTES]] = run
        self.size_bytes += _RUN_BYTES + len(run.marks)

    def _end(self, run: Run) -> None:
        self._survival.end(run.kind, run.epoch, run.blocks, reused=False)
        self._remove(run)

    def _remove(self, run: Run) -> None:
        del self._runs[run.marks[:_MARK_BYTES]]
        self.size_bytes -= _RUN_BYTES + len(run.marks)
