"""What the threads of the disk process share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from kvtier.disk_process.crash_tracker import CrashTracker
from kvtier.disk_process.messages import Open
from kvtier.disk_process.packing import Packing
from kvtier.disk_process.record_io import ReadClock
from kvtier.disk_process.reserve import Reserve
from kvtier.format.encrypted import DiskKey


@dataclass(slots=True)
class Drive:
    """One of the folders that the tier is striped over."""

    packing: Packing
    clock: ReadClock


@dataclass(slots=True)
class DiskContext:
    settings: Open
    send: Callable[..., None]
    crash_tracker: CrashTracker
    pool: memoryview
    drives: list[Drive]
    key: DiskKey | None = None  # that new records are encrypted with
    no_reads: threading.Event = field(default_factory=threading.Event)
    reserve: Reserve = field(init=False)

    def __post_init__(self) -> None:
        self.reserve = Reserve(self.settings.reserve_bytes)

    def slot(self, index: int) -> memoryview:
        return self.pool[index * self.settings.block_bytes : (index + 1) * self.settings.block_bytes]

    def drive(self, environment: int) -> Drive:
        return self.drives[environment % len(self.drives)]
