"""A router and workers on this machine, for `kvtier up`, the demo and the benchmarks."""

import contextlib
import http.client
import re
import signal
import ssl
import threading
import time
from collections.abc import Callable, Container, Iterator
from typing import Self

from pydantic import BaseModel

from kvtier.config.settings import ServerSettings
from kvtier.core.errors import SetupError
from kvtier.runtime.addresses import bind_address, free_port, join_address
from kvtier.runtime.datadir import locked, read_secret
from kvtier_router.admin.access import load_access
from kvtier_router.settings import FrontendSettings, RouterSettings
from kvtier_tools.server_process import ServerProcess
from kvtier_tools.settings import UpSettings
from kvtier_workers.model_support import find_supported_model
from kvtier_workers.service.drain_file import DrainFile
from kvtier_workers.settings import EngineSettings, WorkerSettings
from kvtier_workers.templates import given_templates

LOOPBACK = "127.0.0.1"
_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}
_STOP_S = 150.0  # above a worker's own limit for flushing
_READY_S = 3600.0
_POLL_S = 0.05


class LocalCluster:
    """A router and its workers, as child processes.

    Entering starts them and waits until every worker serves or is drained. Leaving stops them, with the disk tiers
    flushed. It can be entered again, which is a restart on the same data folder.
    """

    def __init__(self, settings: UpSettings, on_line: Callable[[str], None]) -> None:
        self._settings = settings
        self._on_line = on_line
        self._exit = contextlib.ExitStack()
        self._worker_settings: list[WorkerSettings] = []
        self.router: ServerProcess | None = None
        self.workers: list[ServerProcess] = []
        self.worker_addresses: list[str] = []
        self.peer_addresses: list[str] = []

    def __enter__(self) -> Self:
        self.router, self.workers, self._worker_settings = None, [], []
        with contextlib.ExitStack() as stack:
            stack.enter_context(locked(self._settings.data_dir))
            stack.callback(self._stop)
            self._start()
            self.wait_ready()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def wait_ready(self) -> None:
        assert self.router
        failures = [process.failure for process in (self.router, *self.workers)]
        wait_until(self.is_ready, failures, "the workers are not ready", _READY_S)

    def is_ready(self) -> bool:
        """A worker that an operator has left drained counts, or nobody could reach the cluster to undrain it."""
        status, text = _get(self.http_address, "/readyz", tls=bool(self._settings.tls_cert))
        if counts := re.search(rb"serving: (\d+); draining: (\d+)", text):
            drained = sum(DrainFile(worker.data_dir).is_drained for worker in self._worker_settings)
            return int(counts[1]) + min(int(counts[2]), drained) >= len(self.workers)
        return status == http.HTTPStatus.OK

    def restart_worker(self, index: int) -> None:
        """Stop it if it still runs, and start it again. It is not yet ready on return."""
        self.workers[index].terminate()
        self.workers[index].wait(_STOP_S)
        self.workers[index] = self._start_worker(index)

    def _start(self) -> None:
        """Whatever can be wrong is checked before the first process starts, the slow download last."""
        settings = self._settings
        ip = bind_address(settings.bind)
        if settings.grpc_port == settings.http_port != 0:
            raise SetupError(f"--grpc-port and --http-port are both {settings.grpc_port}; they must differ")
        token_file = settings.worker_token_path()
        read_secret(token_file)
        shared = _part(settings, ServerSettings) | {"worker_token_file": token_file}
        router = RouterSettings.model_validate(shared | _part(settings, FrontendSettings))
        load_access(router, ip)
        router.identity()
        router.worker_identity()
        given_templates(settings.chat_template, settings.response_template)
        ports = {free_port(ip, settings.grpc_port, "--grpc-port"): None}
        while len(ports) < 2:
            ports[free_port(ip, settings.http_port, "--http-port")] = None
        engine = _part(settings, EngineSettings) | {
            "model": str(find_supported_model(settings.model, settings.revision)),
            "served_model_name": settings.served_model_name or settings.model,
        }
        grpc_port, http_port = ports
        own_ports = free_ports(2 * settings.workers, taken=ports)
        worker_ports, peer_ports = own_ports[::2], own_ports[1::2]
        self.grpc_address, self.http_address = (join_address(_WILDCARDS.get(ip, ip), p) for p in (grpc_port, http_port))

        for index, port in enumerate(worker_ports):
            name = f"worker-{index}"
            own = {"name": name, "bind": LOOPBACK, "grpc_port": port, "data_dir": settings.data_dir / name}
            own["disk_dirs"] = [folder / name for folder in settings.disk_dirs]
            own["peer_port"] = peer_ports[index]
            share = {"local_workers": settings.workers, "local_index": index}
            self._worker_settings.append(WorkerSettings.model_validate(shared | engine | own | share))
            self.workers.append(self._start_worker(index))
        self.worker_addresses = [join_address(LOOPBACK, port) for port in worker_ports]
        self.peer_addresses = [join_address(LOOPBACK, port) for port in peer_ports]
        wiring = {"grpc_port": grpc_port, "http_port": http_port, "worker_addresses": self.worker_addresses}
        wiring["wait_for_unlisted"] = False  # this router has recorded every purge in the same data folder
        router = router.model_copy(update=wiring | {"min_workers": settings.workers})
        self.router = ServerProcess("the router", "router", router, self._on_line)

    def _start_worker(self, index: int) -> ServerProcess:
        return ServerProcess(f"worker-{index}", "worker", self._worker_settings[index], self._on_line)

    def _stop(self) -> None:
        """The router first, so that running requests end before their workers do."""
        if self.router:
            with _on_signal(self.router.kill):  # its workers still flush
                self.router.ask_to_stop()
                self.router.wait(self._settings.drain_s + _STOP_S)
        for worker in self.workers:
            worker.terminate()
        for worker in self.workers:
            worker.wait(_STOP_S)


@contextlib.contextmanager
def _on_signal(action: Callable[[], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda *_: action()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def free_ports(count: int, taken: Container[int] = ()) -> list[int]:
    """Ports on loopback that all differ."""
    ports: set[int] = set()
    while len(ports) < count:
        if (port := free_port(LOOPBACK)) not in taken:
            ports.add(port)
    return list(ports)


def get_page(address: str, path: str, *, tls: bool = False) -> bytes | None:
    """From a child of ours, or None unless it answers with 200. It blocks, so it works inside an event loop too."""
    status, text = _get(address, path, tls=tls)
    return text if status == http.HTTPStatus.OK else None


def _get(address: str, path: str, *, tls: bool) -> tuple[int | None, bytes]:
    connection = http.client.HTTPConnection(address, timeout=5)
    if tls:  # its certificate need not name loopback, and we send no secret
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(address, timeout=5, context=unverified)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
    return None, b""


def wait_until(
    ready: Callable[[], bool], failures: list[Callable[[], str | None]], problem: str, timeout_s: float = 120.0
) -> None:
    """Each of `failures` says why a process has stopped, if it has. That ends the wait."""
    deadline = time.monotonic() + timeout_s
    while not ready():
        for failure in failures:
            if reason := failure():
                raise SetupError(reason)
        if time.monotonic() > deadline:
            raise SetupError(f"{problem} after {timeout_s:.0f} s")
        time.sleep(_POLL_S)


def _part(settings: UpSettings, kind: type[BaseModel]) -> dict[str, object]:
    return {name: getattr(settings, name) for name in kind.model_fields}
