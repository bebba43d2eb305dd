"""A supervised part of the worker, and the link to it."""

import asyncio
import socket
import subprocess
import time
from typing import Any, Self

from kvtier.runtime.lifeline import module_command
from kvtier.runtime.link import AsyncLink


class Child:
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
