"""A worker's engine process, with vLLM: `python -m kvtier_workers.vllm.worker.process NAME LINK_FD`."""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import uvloop

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.children import obey_parent
from kvtier.runtime.link import AsyncLink
from kvtier.runtime.logs import start_logging
from kvtier_workers import messages as m
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm.versions import check_vllm
from kvtier_workers.vllm.worker.group import kill_group

log = logging.getLogger(__name__)

_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would keep our link open after our death
}
_SHUTDOWN_S = 5.0


async def serve(service: AsyncLink, folder: Path) -> bool:
    """Whether it ended because the service said so."""
    start = await _expect(service, m.Start)
    settings = WorkerSettings.model_validate_json(start.settings_json)
    try:
        check_vllm()
        from kvtier_workers.vllm.worker.launch import Launch
        from kvtier_workers.vllm.worker.relay import EngineRelay
    except ImportError as error:
        raise SetupError(f"this vLLM is incompatible, or not wholly installed: {one_line(error)[:300]}") from None
    launch = Launch(settings, Path(start.model_folder), str(folder / "link"), f"/proc/{os.getpid()}/fd/{start.host_fd}")
    engine, scheduler, model = await _start_vllm(launch, folder)
    shutil.rmtree(folder)
    await launch.load_adapters(engine)
    service.send(launch.describe(model))
    attach = await _expect(service, m.Attach)
    if stopped := await EngineRelay(engine, launch.loras, service, scheduler, launch.images).run(
        attach, model.context_tokens
    ):
        service.flush()
        engine.shutdown(_SHUTDOWN_S)
    return stopped


async def _start_vllm(launch: Any, folder: Path) -> tuple[Any, AsyncLink, m.CacheSpec]:
    """The scheduler half calls while vLLM starts, and says what it has loaded, or why it refuses."""
    with socket.create_server(str(folder / "link"), family=socket.AF_UNIX) as listener:
        engine, problem = None, "it never started the connector"
        try:
            engine = launch.start()
        except Exception as error:  # its core has logged the cause
            problem = one_line(error)[:300]
        listener.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            scheduler = AsyncLink(*await asyncio.open_connection(sock=listener.accept()[0]), vm.FromScheduler)
            match await scheduler.receive():
                case [m.Failed(reason), *_]:
                    raise SetupError(reason)
                case [m.CacheSpec() as model] if engine:
                    return engine, scheduler, model
    raise SetupError(f"vLLM did not start, and its log above says why: {problem}")


async def _expect(service: AsyncLink, kind: type[Any]) -> Any:
    while messages := await service.receive():
        for message in messages:
            if isinstance(message, kind):
                return message
    raise EOFError


async def main(link_fd: int, folder: Path) -> None:
    streams = await asyncio.open_connection(sock=socket.socket(fileno=link_fd))
    service = AsyncLink(*streams, m.ToEngine | m.Ping | m.Held | vm.ResetDevice)
    status = 1
    try:
        status = 0 if await serve(service, folder) else 1
    except SetupError as error:
        service.send(m.Failed(str(error)))
    except Exception:
        log.exception("the engine process failed")
    service.flush()
    _end(folder, status)


def _end(folder: Path, status: int) -> None:
    """At once, for the service waits for it, and vLLM would take seconds to unwind."""
    shutil.rmtree(folder, ignore_errors=True)
    kill_group(os.getpid())
    os._exit(status)


if __name__ == "__main__":
    os.setsid()
    private = Path(tempfile.mkdtemp(prefix="kvtier-"))
    obey_parent(lambda: _end(private, 1))
    start_logging(f"{sys.argv[1]}/vllm")
    os.environ.update(_VARIABLES)
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    uvloop.run(main(int(sys.argv[2]), private))
