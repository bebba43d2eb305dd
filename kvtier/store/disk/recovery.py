"""Noticing that the disk process hangs, and what to change so that it does not die or hang again. No I/O, no clock."""

import math
import signal
from collections import Counter, OrderedDict
from collections.abc import Collection

from kvtier.core.backoff import Backoff
from kvtier.core.keys import Key
from kvtier.disk_process import messages as m

_FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_MEMORY_S = 600.0
_FIRST_DELAY_S = 0.05
_MAX_DELAY_S = 300.0


class Recovery:
    def __init__(self) -> None:
        self.damaged: list[int] = []  # to be emptied
        self.left_out: list[int] = []  # until the worker restarts
        self.careful = False
        self._hung_at: dict[int, float] = {}
        self._unclear_at = -math.inf
        self._backoff = Backoff(2 * _FIRST_DELAY_S, _MAX_DELAY_S)
        self._opened_at = math.inf
        self._served = False

    @property
    def delay_s(self) -> float:
        return self._backoff.delay_s or _FIRST_DELAY_S

    def opened(self, now: float) -> None:
        self.damaged = []
        self._opened_at = now

    def served(self) -> None:
        self._served = True

    def died(self, status: int, suspects: Collection[int], now: float) -> None:
        """`suspects` are the environments in which it was working."""
        self._forgive(now, killed=status == -signal.SIGKILL)
        self.careful = False
        if -status not in _FAULT_SIGNALS or not suspects:
            self._backoff.fail()
        elif len(suspects) > 1:
            self.careful, self._unclear_at = now - self._unclear_at < _MEMORY_S, now
        else:
            (culprit,) = suspects
            (self.left_out if culprit in self.damaged else self.damaged).append(culprit)

    def hung(self, environments: Collection[int], now: float) -> None:
        """A hang may be the drive's and pass, so no file is deleted for it."""
        self._forgive(now, killed=False)
        self._backoff.fail()
        for environment in environments:
            if now - self._hung_at.get(environment, -math.inf) < _MEMORY_S:
                self.left_out.append(environment)
            self._hung_at[environment] = now

    def _forgive(self, now: float, *, killed: bool) -> None:
        """A process that ran for long, or that worked until someone killed it, was not in a loop."""
        if now - self._opened_at > _MEMORY_S or (killed and self._served):
            self._backoff.reset()
        self._opened_at, self._served = math.inf, False


class DiskWatchdog:
    """Finds the environments that hang. A slow disk is not a hung one, so only time at the head of a queue counts."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._reads: OrderedDict[int, int] = OrderedDict()  # slot to environment, in the order in which they start
        self._first_read_since = 0.0
        self._writes: dict[Key, int] = {}
        self._write_counts: Counter[int] = Counter()
        self._changed_at: dict[int, float] = {}

    def sent(self, message: m.ToDisk, now: float) -> None:
        if isinstance(message, m.Read):
            if not self._reads:
                self._first_read_since = now
            self._reads[message.slot] = message.environment
        elif isinstance(message, m.Write | m.Sync):
            if not self._write_counts[message.environment]:
                self._changed_at[message.environment] = now
            self._write_counts[message.environment] += 1
            if isinstance(message, m.Write):
                self._writes[message.block.key] = message.environment

    def heard(self, message: m.FromDisk, now: float) -> None:
        if isinstance(message, m.ReadDone):
            if message.slot == next(iter(self._reads)):
                self._first_read_since = now
            del self._reads[message.slot]
        elif isinstance(message, m.WriteDone):
            self._write_counts[self._writes.pop(message.key)] -= 1
        elif isinstance(message, m.Synced):
            self._write_counts[message.environment] -= 1
        elif isinstance(message, m.Alive):
            self._changed_at[message.environment] = now

    def hung(self, now: float) -> set[int]:
        long_ago = now - self._limit_s
        hung = {index for index, count in self._write_counts.items() if count and self._changed_at[index] < long_ago}
        if self._reads and self._first_read_since < long_ago:
            hung.add(next(iter(self._reads.values())))
        return hung
