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
from kvtier_tools.scale.load import Due, Load
from kvtier_tools.scale.node import Foothold

TIMEOUT_S = 120.0  # of a request


@dataclass(frozen=True)
class Caller:
    """One of the load's tenants."""

    api_key: str = field(repr=False)
    cache_salt: str | None = None


@dataclass(frozen=True)
class Aim:
    routers: list[str]
    callers: list[Caller]
    model: str | None = None
    tls: bool = False
    authority: str | None = None  # the certificate itself, for its file is on another node


class GeneratorActor:
    """Of `generators` that share a load, this is the one with that `number`."""

    def __init__(self, aim: Aim, load: Load, number: int, generators: int) -> None:
        self._aim = aim
        self._load = load
        self._share = (number, None, generators)
        self._ended: list[Played] = []

    async def connect(self) -> None:
        """One request through each router, which leaves nothing in the cache."""
        aim = self._aim
        tls: bool | Path = aim.tls
        if aim.authority:
            self._home = Foothold("")
            tls = self._home.write("authority.pem", aim.authority)
        # Callers with one key still connect apart: a Kubernetes Service gives a whole connection to one router.
        self._clients = {
            caller: [
                AsyncClient(router, api_key=caller.api_key, timeout_s=TIMEOUT_S, tls=tls) for router in aim.routers
            ]
            for caller in aim.callers
        }
        for router, client in zip(aim.routers, self._clients[aim.callers[0]], strict=True):
            if error := (await ask(client, [0], 2, model=aim.model, cache_mode="off")).error:
                raise SetupError(f"a load generator gets no answer from the router at {router}: {error}")
        gc.freeze()  # a full collection would make requests late

    async def play(self) -> None:
        started_at, turns = time.perf_counter(), Counter[int]()
        async with asyncio.TaskGroup() as group:
            for due in itertools.islice(self._load.schedule(), *self._share):
                await asyncio.sleep(started_at + due.at_s - time.perf_counter())
                turns[tenant := self._load.tenant(due)] += 1  # each tenant takes the routers in turn
                group.create_task(self._send(due, started_at + due.at_s, tenant + turns[tenant]))

    async def take(self) -> list[Played]:
        """The requests that have ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    async def _send(self, due: Due, due_at: float, turn: int) -> None:
        arrival, caller = self._load.arrival(due), self._aim.callers[self._load.tenant(due)]
        clients, prompt = self._clients[caller], unpack_tokens(arrival.packed_prompt())
        late_s = max(0.0, time.perf_counter() - due_at)
        options = {"model": self._aim.model, "cache_salt": caller.cache_salt}
        played = await ask(clients[turn % len(clients)], prompt, arrival.output_tokens, **options)
        played.late_s, played.gaps_s = late_s, []
        self._ended.append(played)
