"""A worker whose engine is vLLM. It starts vLLM again when that dies, as a new incarnation. Imports no vLLM."""

import asyncio
import importlib.util
import signal
import sys
from pathlib import Path

from kvtier.core.errors import SetupError, quoted
from kvtier.runtime.children import Child
from kvtier.runtime.grpc_server import run_until_signal
from kvtier.runtime.logs import start_logging
from kvtier_workers import messages as m
from kvtier_workers import random_model
from kvtier_workers.checkpoint import find_model
from kvtier_workers.service.worker import EngineLostError, Worker, open_worker
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm.messages import ResetDevice
from kvtier_workers.vllm.preflight import check_sizes
from kvtier_workers.vllm.worker.arguments import resolve
from kvtier_workers.vllm.worker.group import kill_group
from kvtier_workers.vllm.worker.replica_group import run_replicas
from kvtier_workers.vllm.worker.replicas import replica_count
from kvtier_workers.vllm.worker.restarts import GroupLostError, Restarts

_MORE_MODEL_FILES = ("*.py", "*.tiktoken", "*.txt")


class _Vllm(Child):
    """It leads a process group, so that vLLM's core and ranks go with it, and leave the GPU."""

    def kill(self) -> None:
        super().kill()
        kill_group(self._process.pid)

    async def end(self, patience_s: float = 0.0) -> str:
        was_running = self._process.returncode is None
        how = await super().end(patience_s)
        if was_running:
            self.kill()
        return how


def run_vllm_worker(settings: WorkerSettings) -> None:
    settings = resolve(settings)
    if settings.model.startswith(random_model.PREFIX):
        raise SetupError(
            f"--engine vllm needs weight files, and {quoted(settings.model)} has none; use --engine kvtier"
        )
    if sys.platform != "linux" or not importlib.util.find_spec("vllm"):
        raise SetupError(f"--engine vllm needs Linux, and vLLM in this Python ({sys.executable}); install kvtier there")
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if replica_count(settings) > 1:
        check_sizes(settings)
        start_logging(settings.name or "replicas", settings.log_format)
        find_model(settings.model, settings.revision, _MORE_MODEL_FILES)  # so that it is downloaded once
        run_until_signal(run_replicas(settings))
        return
    with open_worker(settings, _start_vllm) as worker:
        check_sizes(settings)
        start_logging(worker.name, settings.log_format)
        folder = find_model(settings.model, settings.revision, _MORE_MODEL_FILES)
        run_until_signal(_supervise(worker, folder))


async def _start_vllm(name: str, host_fd: int) -> _Vllm:
    vllm = await _Vllm.start(
        "kvtier_workers.vllm.worker.process", name, m.FromEngine | m.Expanded | m.Ping | m.Lookup, [host_fd]
    )
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, vllm.link.send, ResetDevice())
    return vllm


async def _supervise(worker: Worker, folder: Path) -> None:
    restarts = Restarts()
    while True:
        try:
            await worker.run(folder)
        except EngineLostError as lost:
            if worker.in_lock_step:
                raise GroupLostError(lost.how) from None
            restarts.allow(lost.how)
            worker = worker.successor()
