"""The processes of `kvtier bench router`: mock workers, and each router in front of them. All listen on loopback."""

import contextlib
import http.client
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.addresses import free_port, join_address
from kvtier.runtime.children import module_command
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.settings import RouterSettings
from kvtier_tools.bench.cpu_time import cpu_s
from kvtier_tools.scratch import show_problems
from kvtier_tools.server_process import ServerProcess

_LOOPBACK = "127.0.0.1"
_READY_S = 120.0
_ANSWER_S = 120.0
_STOP_S = 10.0


@dataclass(frozen=True)
class Contender:
    name: str
    pid: int
    port: int

    def cpu_s(self) -> float:
        """User and system time so far, of all its threads and child processes."""
        process = psutil.Process(self.pid)
        return sum(map(cpu_s, [process, *process.children(recursive=True)]))

    def post(self, bodies: list[bytes]) -> list[dict[str, Any]]:
        """One chat after the other, on one connection."""
        answers = []
        with contextlib.closing(http.client.HTTPConnection(_LOOPBACK, self.port, timeout=_ANSWER_S)) as connection:
            for body in bodies:
                try:
                    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
                    response = connection.getresponse()
                    answer = response.read().decode(errors="replace")
                except (OSError, http.client.HTTPException) as error:
                    raise SetupError(f"{self.name} did not answer a chat: {one_line(error)}") from None
                if response.status != http.HTTPStatus.OK:
                    raise SetupError(f"{self.name} answered a chat with {response.status}: {one_line(answer)[:300]}")
                answers.append(json.loads(answer))
        return answers


@contextlib.contextmanager
def mock_workers(folder: Path, files: pb.GetTokenizerResponse, count: int) -> Iterator[dict[str, list[int]]]:
    """Their ports, under `grpc` and `http`."""
    path = folder / "tokenizer.pb"
    path.write_bytes(files.SerializeToString())
    command = module_command("kvtier_tools.bench.router.mock_workers", path, count)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise SetupError("the mock workers did not start")
            yield json.loads(line)
        finally:
            process.kill()


@contextlib.contextmanager
def kvtier_router(folder: Path, worker_ports: list[int]) -> Iterator[Contender]:
    port = free_port(_LOOPBACK)
    settings = RouterSettings.model_validate(
        {
            "data_dir": folder,
            "grpc_port": 0,
            "http_port": port,
            "worker_addresses": [join_address(_LOOPBACK, worker) for worker in worker_ports],
            "min_workers": len(worker_ports),
        }
    )
    process = ServerProcess("the router", "router", settings, show_problems)
    try:
        _wait("the router", lambda: _get(port, "/readyz") is not None, process.failure)
        yield Contender("kvtier", process.pid, port)
    finally:
        process.terminate()
        process.wait(_STOP_S)


@contextlib.contextmanager
def smg_router(executable: Path, folder: Path, worker_ports: list[int]) -> Iterator[Contender]:
    """With its defaults, except that it logs no requests, as ours does not, and downloads no tokenizer."""
    ports: set[int] = set()
    while len(ports) < 2:
        ports.add(free_port(_LOOPBACK))
    port, metrics_port = ports
    command = [
        *(str(executable.absolute()), "launch", "--policy", "cache_aware", "--log-level", "warn"),
        *("--host", _LOOPBACK, "--port", str(port), "--disable-tokenizer-autoload"),
        *("--prometheus-host", _LOOPBACK, "--prometheus-port", str(metrics_port)),
        *("--worker-urls", *(f"http://{_LOOPBACK}:{worker}" for worker in worker_ports)),
    ]
    log_path = folder / "smg.log"
    environment = os.environ | {"NO_PROXY": _LOOPBACK, "no_proxy": _LOOPBACK}
    with log_path.open("wb") as log:
        try:
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise SetupError(f"--smg {executable} cannot be run: {error.strerror}") from None

    def ready() -> bool:
        page = _get(port, "/readiness")
        return page is not None and json.loads(page).get("healthy_workers") == len(worker_ports)

    def failure() -> str | None:
        if process.poll() is None:
            return None
        return f"smg has stopped: {one_line(log_path.read_text(errors='replace')[-300:])}"

    try:
        _wait("smg", ready, failure)
        yield Contender("smg", process.pid, port)
    finally:
        process.kill()  # it has nothing to flush
        process.wait()


def _wait(name: str, ready: Callable[[], bool], failure: Callable[[], str | None]) -> None:
    deadline = time.monotonic() + _READY_S
    while not ready():
        if reason := failure():
            raise SetupError(reason)
        if time.monotonic() > deadline:
            raise SetupError(f"{name} is not ready after {_READY_S:.0f} s")
        time.sleep(0.1)


def _get(port: int, path: str) -> bytes | None:
    with contextlib.closing(http.client.HTTPConnection(_LOOPBACK, port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read() if response.status == http.HTTPStatus.OK else None
        except (OSError, http.client.HTTPException):
            return None
