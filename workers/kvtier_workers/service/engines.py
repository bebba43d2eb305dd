"""What the service needs of an engine. They speak `kvtier_workers.messages`."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from kvtier.runtime.children import Child
from kvtier.runtime.link import AsyncLink
from kvtier_workers import messages as m


class EngineHandle(Protocol):
    link: AsyncLink

    def kill(self) -> None: ...

    async def end(self, patience_s: float = 0.0) -> str:
        """Make sure that it is gone, and say how it went."""


StartEngine = Callable[[str, int], Awaitable[EngineHandle]]  # from the worker's name and the host pool's file


async def start_own_engine(name: str, host_fd: int) -> EngineHandle:
    return await Child.start("kvtier_workers.engine.process", name, m.FromEngine | m.Ping, [host_fd])
