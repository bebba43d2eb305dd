"""The tiers of a vLLM that has no worker around it.

    python -m kvtier_workers.vllm.standalone.tiers LINK_FD [LISTENER_FD REPLICAS]

One replica starts them, and the others call at the listener. They end with the last link, however vLLM ends, and
first write what the host pool has taken to disk.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from kvtier.core.errors import SetupError
from kvtier.core.purge_target import EVERYTHING
from kvtier.runtime.datadir import locked
from kvtier.runtime.link import AsyncLink
from kvtier.runtime.logs import start_logging
from kvtier_workers import messages as m
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.service.tiers.purge_files import PurgeFiles
from kvtier_workers.service.tiers.setup import TierSetup
from kvtier_workers.service.tiers.stopping import bounded_flush
from kvtier_workers.service.tiers.tiers import Tiers
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm.local_sockets import is_own_user
from kvtier_workers.vllm.preflight import mark_stopping
from kvtier_workers.vllm.standalone.pool_lock import outlast_copies
from kvtier_workers.vllm.standalone.replicas import Replica, Replicas

log = logging.getLogger(__name__)

_NAME = "kvtier"
_TICK_S = 0.1
_INCOMING = m.Start | m.CacheSpec | vm.ToStore | vm.Clear | m.Stop


class _Server:
    def __init__(self, model: m.CacheSpec, host_fd: int, replica_count: int) -> None:
        self._model = model
        self._host_fd = host_fd
        self._replica_count = replica_count
        self._replicas = Replicas(lambda message, reply: self._tiers.hear(message, reply), shared=replica_count > 1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._links: list[AsyncLink] = []  # their ends tell the replicas that all is written
        self._ended = asyncio.Event()
        self._tiers: Tiers
        self._purge_files: PurgeFiles
        self._data_dir: Path

    async def start(self, settings: WorkerSettings, parts: contextlib.AsyncExitStack) -> None:
        self._data_dir = settings.data_dir
        lock_fd = parts.enter_context(locked(settings.data_dir))
        model = msgspec.structs.replace(self._model, device_blocks=self._model.device_blocks * self._replica_count)
        budgets = Budgets.allocate(settings, model, self._host_fd, "{}_cache".format)
        log.info("%s; %s", model.description, budgets)
        if self._replica_count > 1:
            outlast_copies(self._host_fd)
            budgets = replace(budgets, device_blocks=0)  # no tier may count on what one replica's device holds
        setup = TierSetup(_NAME, settings, model, budgets, self._host_fd, lock_fd)
        running = setup.running(self._replicas.from_store, lambda: None)
        self._tiers, self._purge_files = await parts.enter_async_context(running)

    async def run(self, link: AsyncLink, early: list[Any], listener: socket.socket | None) -> None:
        self._begin(self._tick())
        self._begin(self._serve(link, early))
        if listener:
            server = await asyncio.start_unix_server(self._welcome, sock=listener)
        await self._ended.wait()
        mark_stopping(self._data_dir)
        if listener:
            server.close()
        async with bounded_flush():
            await self._tiers.flush()
        for task in list(self._tasks):
            task.cancel()

    def _begin(self, job: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("the tiers have failed", exc_info=task.exception())
            os._exit(1)

    def _welcome(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if is_own_user(writer.get_extra_info("socket")):
            self._begin(self._admit(AsyncLink(reader, writer, _INCOMING)))
        else:
            writer.close()

    async def _admit(self, link: AsyncLink) -> None:
        match await link.receive():
            case [m.CacheSpec() as model, *messages] if model.namespace == self._model.namespace:
                link.send(vm.Joined(os.getpid(), self._host_fd))
                await self._serve(link, messages)
            case [m.CacheSpec(), *_]:
                reason = "the replicas lay out their KV differently, as on unlike GPUs; run a vLLM for each kind"
                link.send(m.Failed(reason))
                await link.receive()
                link.close()

    async def _serve(self, link: AsyncLink, messages: list[Any]) -> None:
        self._links.append(link)
        link.send(m.Attach(self._tiers.budgets.host_slots))
        replica = self._replicas.join(link.send)
        while self._hear(replica, messages) and (messages := await link.receive()):
            pass
        self._replicas.leave(replica)
        if self._replicas and not replica.busy:
            link.send(vm.Stopped())
        else:  # the slots that it holds would never come back, so any others start the tiers again
            self._ended.set()

    def _hear(self, replica: Replica, messages: list[Any]) -> bool:
        """Whether the replica goes on."""
        for message in messages:
            if isinstance(message, m.Stop):
                return False
            if isinstance(message, vm.Clear):
                self._begin(self._clear(replica))
            elif isinstance(message, m.Ping):
                replica.send(message)
            else:
                self._replicas.from_replica(replica, message)
        self._tiers.advance()
        return True

    async def _tick(self) -> None:
        while True:
            self._tiers.advance()
            self._tiers.catalog.take_adverts()  # nobody watches
            await asyncio.sleep(_TICK_S)

    async def _clear(self, replica: Replica) -> None:
        """Replicas of an MoE model step together, so the one that asks must not wait for another's copies."""
        steps = self._tiers.purger.purge(EVERYTHING)
        if answers_early := self._replicas.others_busy(replica):
            await self._purge_files.saved()
            replica.send(vm.Clear())
        if problem := (await self._tiers.run(steps)).problem:
            log.warning("a purge is not confirmed: %s", problem)
        if not answers_early:
            await self._purge_files.saved()
            replica.send(vm.Clear())


async def serve(link_fd: int, listener_fd: int | None = None, replica_count: int = 1) -> None:
    link = AsyncLink(*await asyncio.open_connection(sock=socket.socket(fileno=link_fd)), _INCOMING)
    listener = None if listener_fd is None else socket.socket(fileno=listener_fd)
    start, model, *early = await link.receive()
    server = _Server(model, start.host_fd, replica_count)
    async with contextlib.AsyncExitStack() as parts:
        try:
            await server.start(WorkerSettings.model_validate_json(start.settings_json), parts)
        except SetupError as error:
            link.send(m.Failed(str(error)))
            await link.receive()
            return
        await server.run(link, early, listener)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # init systems signal every process at once
        signal.signal(number, signal.SIG_IGN)
    start_logging(_NAME)
    uvloop.run(serve(*map(int, sys.argv[1:])))
