"""A load generator as an actor. It is open-loop: a request goes out at its time, however many still run."""

import asyncio
import gc
import itertools
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from kvtier import AsyncClient
from kvtier.core.errors import SetupError
from kvtier.core.keys import unpack_tokens
from kvtier_tools.bench.replay.player import Played, ask
from kvtier_tools.scale.load import Scheduled, TraceLoad
from kvtier_tools.scale.node import NodeResources

TIMEOUT_S = 120.0  # of a request


@dataclass(frozen=True)
class Caller:
    """One of the load's tenants."""

    api_key: str = field(repr=False)
    cache_salt: str | None = None


@dataclass(frozen=True)
class LoadTarget:
    routers: list[str]
    callers: list[Caller]
    model: str | None = None
    tls: bool = False
    authority: str | None = None  # the certificate itself, for its file is on another node


class GeneratorActor:
    """A load generator: of the `generators` that share a load, the one with that `number`."""

    def __init__(self, target: LoadTarget, load: TraceLoad, number: int, generators: int) -> None:
        self._target = target
        self._load = load
        self._share = (number, None, generators)
        self._ended: list[Played] = []

    async def connect(self) -> None:
        """One request through each router, which leaves nothing in the cache."""
        target = self._target
        tls: bool | Path = target.tls
        if target.authority:
            self._node = NodeResources("")
            tls = self._node.write("authority.pem", target.authority)
        # Callers with one key still connect apart: a Kubernetes Service gives a whole connection to one router.
        self._clients = {
            caller: [
                AsyncClient(router, api_key=caller.api_key, timeout_s=TIMEOUT_S, tls=tls) for router in target.routers
            ]
            for caller in target.callers
        }
        for router, client in zip(target.routers, self._clients[target.callers[0]], strict=True):
            if error := (await ask(client, [0], 2, model=target.model, cache_mode="off")).error:
                raise SetupError(f"a load generator gets no answer from the router at {router}: {error}")
        gc.freeze()  # a full collection would make requests late

    async def play(self) -> None:
        started_at, turns = time.perf_counter(), Counter[int]()
        async with asyncio.TaskGroup() as group:
            for scheduled in itertools.islice(self._load.schedule(), *self._share):
                await asyncio.sleep(started_at + scheduled.at_s - time.perf_counter())
                turns[tenant := self._load.tenant(scheduled)] += 1  # each tenant takes the routers in turn
                group.create_task(self._send(scheduled, started_at + scheduled.at_s, tenant + turns[tenant]))

    async def take(self) -> list[Played]:
        """The requests that have ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    async def _send(self, scheduled: Scheduled, due_at: float, turn: int) -> None:
        arrival, caller = self._load.arrival(scheduled), self._target.callers[self._load.tenant(scheduled)]
        clients, prompt = self._clients[caller], unpack_tokens(arrival.packed_prompt())
        late_s = max(0.0, time.perf_counter() - due_at)
        options = {"model": self._target.model, "cache_salt": caller.cache_salt}
        played = await ask(clients[turn % len(clients)], prompt, arrival.output_tokens, **options)
        played.late_s, played.gaps_s = late_s, []
        self._ended.append(played)
