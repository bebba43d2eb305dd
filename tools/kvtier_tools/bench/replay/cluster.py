"""What a replay needs of a cluster: its limit on a request, and a way to each worker alone."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import grpc

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier.worker_auth.access import WorkerAccess
from kvtier_tools.bench.local import on_loopback, router_for
from kvtier_tools.bench.replay.player import Target, ask

_NO_TOKEN = 2**31 - 1
_ANSWER_S = 120.0


@contextlib.contextmanager
def router_each(workers: list[str], data_dir: Path) -> Iterator[list[str]]:
    """The addresses of routers that know one worker each. They find the cluster's secrets in its data folder."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(router_for([worker], data_dir)) for worker in workers]
        routers = [on_loopback(settings.grpc_port) for settings, _ in started]
        for router in routers:
            with Client(router, timeout_s=_ANSWER_S) as client:
                client.generate([0], max_tokens=2, cache_mode="off")  # it warms up, and leaves nothing in the cache
        yield routers


async def worker_hello(address: str, token: str) -> pb.Hello:
    async with WorkerAccess(token).channel(address) as channel:
        call = WorkerStub(channel).Watch(pb.WatchRequest(), timeout=_ANSWER_S)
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
