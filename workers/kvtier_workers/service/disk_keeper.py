"""Keeps the disk process running. While it is away the disk tier is empty, and requests go on without it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from kvtier.errors import SetupError
from kvtier.tiers import disk_messages as m
from kvtier.tiers.disk_tier import DiskTier
from kvtier_workers.service.child import Child

log = logging.getLogger(__name__)

_SILENCE_S = 60.0
_MAX_RESTARTS = 3
_RESTART_WINDOW_S = 600.0
_OPEN_S = 600.0
_CLOSE_S = 10.0


class DiskKeeper:
    def __init__(self, name: str, settings: m.Open, lock_fd: int, on_change: Callable[[], None]) -> None:
        self._name = name
        self._settings = settings
        self._lock_fd = lock_fd
        self._on_change = on_change
        self._child: Child | None = None
        self._task: asyncio.Task[None] | None = None
        self._heard_at = time.monotonic()
        self._tier: DiskTier

    def send(self, message: m.ToDisk) -> None:
        assert self._child, "a disk tier that is not open sends nothing"
        self._child.link.send(message)

    async def start(self, tier: DiskTier) -> None:
        """Returns once the tier knows what is on disk."""
        self._tier = tier
        await self._open()
        self._task = asyncio.create_task(self._keep())

    def check(self, now: float) -> None:
        """End a process that has work and answers nothing, so that the host slots it holds come back."""
        if not self._tier.busy:
            self._heard_at = now
        elif self._child and now - self._heard_at > _SILENCE_S:
            log.error("the disk process has answered nothing for %.0f s; killing it", _SILENCE_S)
            self._heard_at = now
            self._child.kill()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self._child:
            self._child.link.send(m.Close())
            await self._child.end(_CLOSE_S if self._tier.is_open else 0)

    async def _open(self) -> None:
        fds = [self._settings.host_fd, self._lock_fd]
        self._child = await Child.start("kvtier.tiers.disk_process", self._name, m.FromDisk, fds)
        self._child.link.send(self._settings)
        while not self._tier.is_open:
            watchdog = asyncio.get_running_loop().call_later(_OPEN_S, self._child.kill)
            try:
                alive = await self._relay(self._child)
            finally:
                watchdog.cancel()
            if not alive:
                raise SetupError(
                    f"the disk process {await self._child.end(1)} while opening {self._settings.folders[0]}; "
                    "delete that folder to start with an empty disk tier"
                )

    async def _relay(self, child: Child) -> bool:
        messages = await child.link.receive()
        self._heard_at = time.monotonic()
        for message in messages:
            if isinstance(message, m.Refused):
                raise SetupError(message.reason)
            self._tier.handle(message)
        self._on_change()
        return bool(messages)

    async def _keep(self) -> None:
        restarts: deque[float] = deque(maxlen=_MAX_RESTARTS)
        while self._child:
            while await self._relay(self._child):
                pass
            log.error("the disk process %s", await self._child.end(1))
            self._tier.lost()
            self._on_change()
            try:
                if len(restarts) == _MAX_RESTARTS and time.monotonic() - restarts[0] < _RESTART_WINDOW_S:
                    raise SetupError(f"it was restarted {_MAX_RESTARTS} times in {_RESTART_WINDOW_S:.0f} s")
                restarts.append(time.monotonic())
                await self._open()
                log.info("the disk tier is back, with %d blocks", len(self._tier.directory))
            except (SetupError, OSError) as error:
                log.error("going on without the disk tier: %s", error)
                await self._child.end()
                self._child = None
                self._tier.lost()
