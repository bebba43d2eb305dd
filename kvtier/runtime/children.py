"""Child processes, and the links to them.

There are no orphans: a child's stdin is a pipe that its parent never writes to, so it closes when the parent dies.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from kvtier.runtime.link import AsyncLink

# How one of our processes asks another to stop. A signal to the whole group may have caused it, so it is no second one.
STOP_SIGNAL = signal.SIGUSR2


def module_command(module: str, *arguments: object) -> list[str]:
    """The command for a child. `-P` keeps files in the current folder from shadowing installed packages."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def when_parent_dies(action: Callable[[], object]) -> None:
    def wait() -> None:
        while os.read(0, 1):
            pass
        action()

    threading.Thread(target=wait, name="lifeline", daemon=True).start()


def obey_parent(end: Callable[[], object] = lambda: os._exit(1), passing: int = signal.SIGTERM) -> None:
    """Make this process a part of its parent, which alone decides when it stops.

    Terminals and init systems signal a whole group. A part that died then would lose blocks not yet flushed,
    so it passes SIGTERM on instead, as the signal `passing`.
    """
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(parent, passing) if os.getppid() == parent else None)
    when_parent_dies(end)


class Child:
    """A supervised part of a worker."""

    def __init__(self, process: subprocess.Popen[bytes], link: AsyncLink) -> None:
        self._process = process
        self.link = link

    @classmethod
    async def start(cls, module: str, name: str, incoming: Any, fds: list[int]) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            # Not the event loop's subprocess: uvloop forks, which aborts a child of a process with gRPC threads.
            command = module_command(module, name, theirs.fileno())
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno(), *fds])
        return cls(process, AsyncLink(*await asyncio.open_connection(sock=ours), incoming))

    @property
    def status(self) -> int:
        """After `end`: its exit status, or minus the signal that ended it."""
        return self._process.returncode

    def kill(self) -> None:
        self._process.kill()

    async def end(self, patience_s: float = 0.0) -> str:
        """Make sure that it is gone, and say how it went."""
        deadline = time.monotonic() + patience_s
        while (status := self._process.poll()) is None:
            if time.monotonic() >= deadline:
                self.kill()
            await asyncio.sleep(0.01)
        self.link.close()
        assert self._process.stdin
        self._process.stdin.close()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
