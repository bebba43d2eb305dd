"""A worker as an actor. The actor's process is the worker's service, and starts its other processes as ever."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
import uvloop

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.addresses import join_address
from kvtier.runtime.logs import start_logging
from kvtier.runtime.resources import usable_cores
from kvtier_tools.probes.process import worker_memory_bytes
from kvtier_tools.scale.node import NodeResources
from kvtier_tools.scale.simulated import simulated_engine
from kvtier_tools.simulator.hardware import Hardware
from kvtier_workers.checkpoint import find_model
from kvtier_workers.service.engines import start_own_engine
from kvtier_workers.service.worker import open_worker
from kvtier_workers.settings import EngineSettings, WorkerSettings

_CONNECT_S = 5.0


@dataclass(frozen=True)
class Placement:
    """Where a worker will serve."""

    address: str
    node: str


@dataclass(frozen=True)
class NodeShare:
    """A worker's part of its node."""

    gpus: float
    workers: int  # on the node
    index: int

    def settings(self, threads: int | None) -> dict[str, Any]:
        """Ray shows it only its own GPU. It takes its part of that alone, so its pool is the same in every fleet."""
        if not self.gpus:
            return {"device": "cpu", "local_workers": self.workers, "local_index": self.index}
        threads = threads or max(1, usable_cores() // self.workers)
        return {
            "device": "cuda:0",
            "local_workers": int(1 / self.gpus),
            "machine_workers": self.workers,
            "threads": threads,
        }


class WorkerActor:
    """A worker. It has its address from the start, so that routers can know of one that joins later.

    With `hardware`, the model's time is simulated.
    """

    def __init__(self, name: str, engine: EngineSettings, hardware: Hardware | None, token: str) -> None:
        self._name = name
        self._engine = engine
        self._hardware = hardware
        self._token = token
        self._problem: str | None = None
        self._loop = uvloop.new_event_loop()
        self._stop = asyncio.Event()

    def reserve(self) -> Placement:
        ip = ray.util.get_node_ip_address()
        try:
            self._node = NodeResources(ip)
            self._disks = [NodeResources(ip, folder) for folder in self._engine.disk_dirs]
        except OSError as error:
            raise SetupError(f"{self._name} cannot make the folder {error.filename}: {error.strerror}") from None
        self._port = self._node.reserve_port()
        return Placement(join_address(ip, self._port), ray.get_runtime_context().get_node_id())

    def start(self, share: NodeShare) -> None:
        """It does not serve yet on return."""
        own = {
            "name": self._name,
            "bind": self._node.ip,
            "grpc_port": self._port,
            "data_dir": self._node.folder,
            "disk_dirs": [disk.folder for disk in self._disks],
            "worker_token_file": self._node.write("worker-token", self._token),
            **share.settings(self._engine.threads),
        }
        start_logging(self._name)
        logging.disable(logging.INFO)
        self._thread = threading.Thread(target=self._serve, args=[dict(self._engine) | own], daemon=True)
        self._thread.start()

    def listens(self) -> bool:
        """It does once its model is loaded."""
        with contextlib.suppress(OSError), socket.create_connection((self._node.ip, self._port), _CONNECT_S):
            return True
        return False

    def problem(self) -> str | None:
        """Why it has stopped of itself, if so."""
        return self._problem

    def memory_bytes(self) -> int | None:
        with contextlib.suppress(OSError, psutil.Error):  # a part of it has just ended
            return worker_memory_bytes(os.getpid())
        return None

    def mute_logs(self) -> None:
        logging.disable()

    def die(self) -> None:
        """Unlike `ray.kill`, which ends its other processes first and so lets it say goodbye."""
        os.kill(os.getpid(), signal.SIGKILL)

    def drain(self) -> None:
        """As on SIGTERM: it finishes its requests, hands blocks to its peers and stops."""
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        ray.actor.exit_actor()

    def _serve(self, values: dict[str, Any]) -> None:
        try:
            settings = WorkerSettings.model_validate(values)
            with open_worker(
                settings, simulated_engine(self._hardware) if self._hardware else start_own_engine
            ) as worker:
                model = Path() if self._hardware else find_model(settings.model, settings.revision)
                self._loop.run_until_complete(self._until_stopped(worker.run(model)))
        except Exception as error:
            self._problem = one_line(error)
            if not isinstance(error, SetupError):
                raise

    async def _until_stopped(self, serving: Coroutine[Any, Any, None]) -> None:
        task, stop = asyncio.create_task(serving), asyncio.create_task(self._stop.wait())
        stop.add_done_callback(lambda _: task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task
