"""Keeps the disk process running. While it is away the disk tier is empty, and requests go on without it."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator

from kvtier.core.errors import SetupError
from kvtier.core.incidents import Incident, Incidents
from kvtier.disk_process import messages as m
from kvtier.runtime.children import Child
from kvtier.runtime.host_memory import create_host_file
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier.store.disk.recovery import DiskWatchdog, Recovery
from kvtier.store.disk.tier import DiskTier

log = logging.getLogger(__name__)

_HUNG_S = 30.0
_OPENING_FACTOR = 4  # a start reads a whole index before it says anything
_PATIENT_DELAY_S = 1.0  # a worker's start waits for the disk tier while restarts come this quickly
_CLOSE_S = 10.0
_TRACKER_BYTES = 4096


class DiskSupervisor:
    def __init__(
        self,
        name: str,
        settings: m.Open,
        lock_fd: int,
        on_change: Callable[[], None],
        incidents: Incidents,
        hung_s: float = _HUNG_S,
    ) -> None:
        self._name = name
        self._settings = settings
        self._lock_fd = lock_fd
        self._on_change = on_change
        self._incidents = incidents
        self._hung_s = hung_s
        self._recovery = Recovery()
        self._watchdog = DiskWatchdog(hung_s)
        self._child: Child | None = None
        self._task: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._slicer = TimeSlicer()
        self._tier: DiskTier

    def send(self, message: m.ToDisk) -> None:
        if self._child:
            self._watchdog.sent(message, time.monotonic())
            self._child.link.send(message)

    async def start(self, tier: DiskTier) -> None:
        """Returns once the tier knows what is on disk, or the worker had better serve without it."""
        self._tier = tier
        tier.to_encrypt = [1] if self._settings.secrets else []  # until the disk process can tell
        self._task = asyncio.create_task(self._supervise())
        self._task.add_done_callback(lambda _: self._started.set())
        await self._started.wait()
        self.check()

    def check(self) -> None:
        """Raise whatever has ended the supervision."""
        if self._task and self._task.done() and not self._task.cancelled():
            self._task.result()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self._child:
            self._child.link.send(m.Close())
            with contextlib.suppress(TimeoutError):  # a process that waits for a dead drive cannot be killed
                async with asyncio.timeout(2 * _CLOSE_S):
                    await self._child.end(_CLOSE_S if self._tier.is_open else 0)

    async def _supervise(self) -> None:
        while True:
            tracker_fd = create_host_file()
            try:
                os.ftruncate(tracker_fd, _TRACKER_BYTES)
                await self._run_once(tracker_fd)
            except OSError as error:
                self._incidents.note(Incident.DISK_CRASHED, f"cannot start the disk process: {error}")
                self._recovery.died(1, [], time.monotonic())
            finally:
                os.close(tracker_fd)
            if self._recovery.delay_s > _PATIENT_DELAY_S:
                self._started.set()
            await asyncio.sleep(self._recovery.delay_s)

    async def _run_once(self, tracker_fd: int) -> None:
        recovery = self._recovery
        fds = [self._settings.host_fd, self._lock_fd, tracker_fd]
        child = self._child = await Child.start("kvtier.disk_process.process", self._name, m.FromDisk, fds)
        self._watchdog = DiskWatchdog(self._hung_s)
        child.link.send(m.Start(self._settings, tracker_fd, recovery.careful, recovery.damaged, recovery.left_out))
        hung = await self._relay(child, tracker_fd)
        if hung is not None:
            self._incidents.note(Incident.DISK_HUNG, "the disk process hangs, and is restarted")
            recovery.hung(hung, time.monotonic())
            child.kill()
            self._started.set()
        self._tier.withdraw()
        await self._settle()
        ending = await child.end(1)
        self._child = None
        self._tier.lost()
        self._on_change()
        if hung is None:
            self._incidents.note(Incident.DISK_CRASHED, f"the disk process {ending}, and is restarted")
            recovery.died(child.status, _suspects(tracker_fd), time.monotonic())

    async def _relay(self, child: Child, tracker_fd: int) -> set[int] | None:
        """Until the process is gone, or hangs: then the environments on which it does."""
        heard_at = time.monotonic()
        while True:
            try:
                async with asyncio.timeout(self._hung_s / 10):
                    messages = await child.link.receive()
            except TimeoutError:
                if not self._tier.is_open and time.monotonic() - heard_at > self._hung_s * _OPENING_FACTOR:
                    return _suspects(tracker_fd)
            else:
                if not messages:
                    return None
                await self._handle(messages)
                heard_at = time.monotonic()
            if hung := self._watchdog.hung(time.monotonic()):
                return hung

    async def _handle(self, messages: list[m.FromDisk]) -> None:
        now = time.monotonic()
        for message in messages:
            self._watchdog.heard(message, now)
            self._tier.handle(message)
            match message:
                case m.ReadDone() | m.WriteDone():
                    self._recovery.served()
                case m.Emptied():
                    await self._settle()
                case m.Opened():
                    await self._settle()
                    self._opened()
                case m.Encrypting(records=0):
                    self._log_if_encrypted()
                case m.Refused() if not self._started.is_set():
                    raise SetupError(message.reason)
                case m.Refused():
                    self._incidents.note(Incident.ENVIRONMENT_LEFT_OUT, message.reason)
        self._on_change()

    def _opened(self) -> None:
        self._recovery.opened(time.monotonic())
        log.info("the disk tier holds %d blocks of this model", len(self._tier.directory))
        if left := sum(self._tier.to_encrypt):
            log.info("about %d blocks on disk are being encrypted with the first key", left)
        self._log_if_encrypted()
        self._started.set()

    def _log_if_encrypted(self) -> None:
        if (secrets := self._settings.secrets) and not any(self._tier.to_encrypt):
            advice = "; this worker no longer needs the key file's later lines" if len(secrets) > 1 else ""
            log.info("the disk tier is wholly encrypted with the first key%s", advice)

    async def _settle(self) -> None:
        def steps() -> Iterator[None]:
            self._on_change()
            while self._tier.settle():
                self._on_change()
                yield

        await self._slicer.run(steps())


def _suspects(tracker_fd: int) -> set[int]:
    return {index for index, count in enumerate(os.pread(tracker_fd, _TRACKER_BYTES, 0)) if count}
