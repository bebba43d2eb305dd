"""A supervised part of the worker, and the link to it."""

import asyncio
import contextlib
import socket
from typing import Any, Self

from kvtier.lifeline import module_command
from kvtier.link import AsyncLink


class Child:
    def __init__(self, process: asyncio.subprocess.Process, link: AsyncLink) -> None:
        self._process = process
        self.link = link

    @classmethod
    async def start(cls, module: str, name: str, incoming: Any, fds: list[int]) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *module_command(module, name, theirs.fileno()),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno(), *fds],
            )
        return cls(process, AsyncLink(*await asyncio.open_connection(sock=ours), incoming))

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def end(self, patience_s: float = 0.0) -> str:
        """Make sure that it is gone, and say how it went."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), patience_s)
        self.kill()
        self.link.close()
        status = await self._process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
