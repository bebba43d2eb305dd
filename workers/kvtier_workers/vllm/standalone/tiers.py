"""The tiers of a vLLM that has no worker around it: `python -m kvtier_workers.vllm.standalone.tiers LINK_FD`.

They end with the link, however vLLM ends, and first write what the host pool has taken to disk.
"""

import asyncio
import contextlib
import logging
import signal
import socket
import sys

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

log = logging.getLogger(__name__)

_NAME = "kvtier"
_TICK_S = 0.1


async def serve(link_fd: int) -> None:
    streams = await asyncio.open_connection(sock=socket.socket(fileno=link_fd))
    link = AsyncLink(*streams, m.Start | m.CacheSpec | vm.ToStore | vm.Clear)
    start, model = await link.receive()
    settings = WorkerSettings.model_validate_json(start.settings_json)
    async with contextlib.AsyncExitStack() as parts:
        try:
            lock_fd = parts.enter_context(locked(settings.data_dir))
            budgets = Budgets.allocate(settings, model, start.host_fd, "{}_cache".format)
            setup = TierSetup(_NAME, settings, model, budgets, start.host_fd, lock_fd)
            tiers, purge_files = await parts.enter_async_context(setup.running(link.send, lambda: None))
        except SetupError as error:
            link.send(m.Failed(str(error)))
            await link.receive()
            return
        log.info("%s; %s", model.description, budgets)
        link.send(m.Attach(budgets.host_slots))
        tasks = {asyncio.create_task(_tick(tiers))}
        while messages := await link.receive():
            for message in messages:
                if isinstance(message, vm.Clear):
                    tasks.add(task := asyncio.create_task(_clear(tiers, purge_files, link)))
                    task.add_done_callback(tasks.discard)
                elif isinstance(message, m.Ping):
                    link.send(message)
                else:
                    tiers.hear(message, link.send)
            tiers.advance()
        async with bounded_flush():
            await tiers.flush()
        for task in list(tasks):
            task.cancel()


async def _tick(tiers: Tiers) -> None:
    while True:
        tiers.advance()
        tiers.catalog.take_adverts()  # nobody watches
        await asyncio.sleep(_TICK_S)


async def _clear(tiers: Tiers, purge_files: PurgeFiles, link: AsyncLink) -> None:
    purged = await tiers.run(tiers.purger.purge(EVERYTHING))
    if purged.problem:
        log.warning("a purge is not confirmed: %s", purged.problem)
    await purge_files.saved()
    link.send(vm.Clear())


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # init systems signal every process at once
        signal.signal(number, signal.SIG_IGN)
    start_logging(_NAME)
    uvloop.run(serve(int(sys.argv[1])))
