"""What a worker remembers beside its blocks: the day's writes, the time, and whether it stopped in order."""

import asyncio
import contextlib
import threading
from pathlib import Path

import msgspec

from kvtier.core.incidents import Incident, Incidents
from kvtier.runtime.datadir import write_whole
from kvtier.store.disk.write_budget import DailyWrites
from kvtier_workers.service.tiers.age_clock import AgeClock, Reading

_SAVE_EVERY_S = 10.0
_CLOSE_S = 5.0


class _State(msgspec.Struct):
    running: bool = False
    day: int = 0
    written_bytes: int = 0
    clock: Reading | None = None


class WorkerStateFile:
    """The file is a convenience. If it cannot be read or written, the worker goes on."""

    def __init__(self, data_dir: Path, writes: DailyWrites, clock: AgeClock, incidents: Incidents) -> None:
        self._path = data_dir / "state.json"
        self._writes = writes
        self._clock = clock
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        saved = _State()
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            saved = msgspec.json.decode(self._path.read_bytes(), type=_State)
        writes.day, writes.written_bytes = saved.day, saved.written_bytes
        if saved.clock:
            clock.resume(saved.clock)
        if saved.running:
            incidents.note(Incident.UNCLEAN_STOP, "the last run was killed; blocks that it had not written are lost")

    def start(self) -> None:
        self._thread.start()

    async def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join, _CLOSE_S)

    def _keep(self) -> None:
        """On a thread that nothing waits long for, because the disk may hang."""
        self._save(running=True)
        while not self._stopping.wait(_SAVE_EVERY_S):
            self._save(running=True)
        self._save(running=False)

    def _save(self, *, running: bool) -> None:
        state = _State(running, self._writes.day, self._writes.written_bytes, self._clock.read())
        with contextlib.suppress(OSError):
            write_whole(self._path, msgspec.json.encode(state))
