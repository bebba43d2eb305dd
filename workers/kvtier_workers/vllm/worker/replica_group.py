"""Runs a worker for each data-parallel replica, as `python -m kvtier_workers.vllm.worker.replica_group NAME LINK_FD`.

They stop together: on a signal, or when one cannot go on.
"""

import asyncio
import contextlib
import logging
import math
import os
import signal
import sys

from kvtier.core.errors import SetupError
from kvtier.core.message import Message
from kvtier.runtime.addresses import free_port
from kvtier.runtime.children import Child, when_parent_dies
from kvtier.runtime.link import Link
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm.old_stores import lay_out_alike
from kvtier_workers.vllm.worker.replicas import replica_devices, replica_settings
from kvtier_workers.vllm.worker.restarts import GroupLostError, Restarts

log = logging.getLogger(__name__)

_MODULE = "kvtier_workers.vllm.worker.replica_group"
_DEVICES = "CUDA_VISIBLE_DEVICES"


class _Run(Message, frozen=True):
    settings_json: str
    devices: str


class _Ended(Message, frozen=True):
    reason: str
    all_may_restart: bool = False


class _Replica(Child):
    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)


async def run_replicas(settings: WorkerSettings) -> None:
    """Until cancelled."""
    restarts = Restarts()
    while True:
        index, ended = await _run_until_one_ends(settings)
        if not ended.all_may_restart:
            raise SetupError(f"replica {index}: {ended.reason}")
        restarts.allow(f"of replica {index} {ended.reason}")


async def _run_until_one_ends(settings: WorkerSettings) -> tuple[int, _Ended]:
    plans = replica_settings(settings, free_port("127.0.0.1"))
    devices = replica_devices(settings, os.environ.get(_DEVICES))
    lay_out_alike(plans[0], plans[1:])
    replicas: list[_Replica] = []
    hearing: list[asyncio.Task[list[_Ended]]] = []

    def signal_all(number: int) -> None:
        for replica in replicas:
            replica.send_signal(number)

    if settings.grpc_port:
        log.info("starting a worker for each replica; give routers the ports %d to %d", *_port_range(plans))
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, signal_all, signal.SIGUSR1)
    try:
        for index, plan in enumerate(plans):
            replicas.append(replica := await _Replica.start(_MODULE, f"replica-{index}", _Ended, []))
            replica.link.send(_Run(plan.model_dump_json(exclude_unset=True), devices[index]))
            hearing.append(asyncio.create_task(replica.link.receive()))
        await asyncio.wait(hearing, return_when=asyncio.FIRST_COMPLETED)
        index = next(index for index, task in enumerate(hearing) if task.done())
        return index, (hearing[index].result() or [_Ended(f"it {await replicas[index].end(5)}")])[0]
    finally:
        signal_all(signal.SIGTERM)
        # Each bounds its own stop. A signal that comes meanwhile must not leave them without a parent.
        stopping = asyncio.gather(*[replica.end(math.inf) for replica in replicas])
        try:
            await asyncio.shield(stopping)
        finally:
            await stopping


def _port_range(plans: list[WorkerSettings]) -> tuple[int, int]:
    return plans[0].grpc_port, plans[-1].grpc_port


def _run_replica(link: Link) -> None:
    from kvtier_workers.vllm.worker.service import run_vllm_worker

    (run,) = link.receive()
    os.environ[_DEVICES] = run.devices
    try:
        run_vllm_worker(WorkerSettings.model_validate_json(run.settings_json))
    except GroupLostError as lost:
        link.send(_Ended(lost.how, all_may_restart=True))
    except SetupError as error:
        link.send(_Ended(str(error)))


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    when_parent_dies(lambda: os.kill(os.getpid(), signal.SIGTERM))
    with contextlib.suppress(KeyboardInterrupt, EOFError):
        _run_replica(Link(int(sys.argv[2]), _Run))
