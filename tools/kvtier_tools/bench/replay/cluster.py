"""What a replay needs of a cluster: its limit on a request, and a way to each worker alone."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import grpc

from kvtier import Client, RequestError
from kvtier.core.errors import SetupError
from kvtier.runtime.addresses import free_port, join_address
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier_router.fleet.connection import WorkerAccess
from kvtier_router.settings import RouterSettings
from kvtier_tools.bench.replay.player import Target, ask
from kvtier_tools.scratch import show_problems
from kvtier_tools.server_process import ServerProcess

_LOOPBACK = "127.0.0.1"
_NO_TOKEN = 2**31 - 1
_READY_S = 120.0
_STOP_S = 30.0
_POLL_S = 0.1


@contextlib.contextmanager
def router_each(workers: list[str], data_dir: Path) -> Iterator[list[str]]:
    """The addresses of routers that know one worker each. They find the cluster's secrets in its data folder."""
    ports: set[int] = set()
    while len(ports) < len(workers):
        ports.add(free_port(_LOOPBACK))
    with contextlib.ExitStack() as stack:
        routers = {}
        for worker, port in zip(workers, ports, strict=True):
            wiring = {"data_dir": data_dir, "grpc_port": port, "http_port": 0, "worker_addresses": [worker]}
            settings = RouterSettings.model_validate(wiring)
            router = ServerProcess(f"the router of {worker}", "router", settings, show_problems)
            stack.callback(router.wait, _STOP_S)
            stack.callback(router.terminate)
            routers[join_address(_LOOPBACK, port)] = router
        for address, router in routers.items():
            _warm_up(address, router)
        yield list(routers)


def _warm_up(address: str, router: ServerProcess) -> None:
    """Wait for a first answer, which leaves nothing in the cache."""
    deadline = time.monotonic() + _READY_S
    while not (failure := router.failure()):
        try:
            with Client(address, timeout_s=_READY_S) as client:
                client.generate([0], max_tokens=2, cache_mode="off")
                return
        except RequestError as error:
            if time.monotonic() > deadline:
                raise SetupError(f"{router.name} does not answer after {_READY_S:.0f} s: {error}") from None
        time.sleep(_POLL_S)
    raise SetupError(failure)


async def worker_hello(address: str, token: str) -> pb.Hello:
    async with WorkerAccess(token).channel(address) as channel:
        metadata = [("authorization", f"Bearer {token}")]
        call = WorkerStub(channel).Watch(pb.WatchRequest(), metadata=metadata, timeout=_READY_S)
        try:
            hello: pb.Hello = (await call.read()).hello
        except grpc.aio.AioRpcError as error:
            raise SetupError(f"the worker at {address} does not answer: {error.details()}") from None
        return hello


async def context_behind(target: Target, wanted_tokens: int) -> int:
    """The model's context length, if that is less. A router tells it only in a refusal.

    The prompt is of an id that no model has, so it is refused in any case and costs the workers nothing.
    """
    (router,) = target.routers
    async with target.client(router) as client:
        error = (await ask(client, [_NO_TOKEN] * wanted_tokens, 1, model=target.model)).error or ""
    if limit := re.search(r"context length is (\d+)", error):
        return int(limit[1])
    if "outside the vocabulary" in error:
        return wanted_tokens
    if "failed to connect" in error:
        raise SetupError(f"no router answers at {router}; check --router, and that both sides or neither use TLS")
    raise SetupError(f"the router at {router} takes no requests: {error}")
