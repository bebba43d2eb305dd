"""Finds the environments on which the disk process hangs, from the messages to and from it. Time is passed in."""

from collections import Counter, OrderedDict

from kvtier.core.keys import Key
from kvtier.disk_process import messages as m


class Watchdog:
    """A slow disk is no hung one, so waiting in a queue does not count: only time at its head."""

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
