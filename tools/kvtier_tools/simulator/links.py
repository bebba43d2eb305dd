"""Stand-ins for what moves bytes: the copier and the disk process. They only take time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvtier.disk_process import messages as m
from kvtier_tools.simulator.clock import Clock
from kvtier_tools.simulator.hardware import Hardware, LinkSpeed


class Pipe:
    """One direction of a link. Transfers take turns, and their latencies overlap."""

    def __init__(self, clock: Clock, link: LinkSpeed, block_bytes: int) -> None:
        self._clock = clock
        self._latency_s = link.latency_s
        self._block_s = block_bytes / link.bytes_per_s
        self._free_at = 0.0
        self.moved_blocks = 0

    def move(self, blocks: int) -> float:
        """When they will have arrived."""
        self.moved_blocks += blocks
        self._free_at = max(self._free_at, self._clock.now) + blocks * self._block_s
        return self._free_at + self._latency_s


@dataclass(frozen=True, slots=True)
class _Copy:
    clock: Clock
    done_at: float

    def query(self) -> bool:
        return self.clock.now >= self.done_at


class Copier:
    def __init__(self, clock: Clock, hardware: Hardware, block_bytes: int) -> None:
        self._clock = clock
        self._up = Pipe(clock, hardware.host_read, block_bytes)
        self.writes = Pipe(clock, hardware.host_write, block_bytes)
        self._ends: list[float] = []

    def to_device(self, host_slots: list[int], device_slots: list[int]) -> _Copy:
        return self._start(self._up, len(host_slots))

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> _Copy:
        return self._start(self.writes, len(host_slots))

    def next_end_at(self) -> float:
        """Now, if no copy is under way."""
        return min((end for end in self._ends if end > self._clock.now), default=self._clock.now)

    def _start(self, pipe: Pipe, blocks: int) -> _Copy:
        self._ends = [*(end for end in self._ends if end > self._clock.now), pipe.move(blocks)]
        return _Copy(self._clock, self._ends[-1])


class Disk:
    """Every record has the size 1."""

    def __init__(self, clock: Clock, hardware: Hardware, block_bytes: int, reply: Callable[[m.FromDisk], None]) -> None:
        self._clock = clock
        self._reads = Pipe(clock, hardware.disk_read, block_bytes)
        self.writes = Pipe(clock, hardware.disk_write, block_bytes)
        self._reply = reply

    def send(self, message: m.ToDisk) -> None:
        if isinstance(message, m.Read):
            self._clock.at(self._reads.move(1), partial(self._reply, m.ReadDone(message.slot, True)))
        elif isinstance(message, m.Write):
            self._clock.at(self.writes.move(1), partial(self._reply, m.WriteDone(message.block.key, 1)))
