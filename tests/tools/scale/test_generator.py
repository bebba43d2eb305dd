import asyncio
import time

import pytest

from kvtier_tools.bench.replay.player import Played
from kvtier_tools.scale.generator import Caller, GeneratorActor, LoadTarget
from kvtier_tools.scale.load import TraceLoad
from kvtier_tools.scale.plan import Traffic
from kvtier_tools.scale.run import BEHIND_S
from kvtier_tools.traces.rows import Row

LOAD = TraceLoad.plan([Row(n, 512, 1, [n]) for n in range(20)], Traffic("", 0.1, 2, 2, None, 8), 200, 4, 100)
TARGET = LoadTarget(["127.0.0.1:1", "127.0.0.1:2"], [Caller("key-0"), Caller("key-1")])


async def played(monkeypatch, answer, generators=1, target=TARGET):
    async def ask(client, prompt, _, **options):
        if options.get("cache_mode") != "off":
            await answer(client, prompt)
        return Played(len(prompt))

    monkeypatch.setattr("kvtier_tools.scale.generator.ask", ask)
    monkeypatch.setattr(
        "kvtier_tools.scale.generator.AsyncClient", lambda router, api_key, **_: (router, api_key, object())
    )
    monkeypatch.setattr("gc.freeze", lambda: None)
    actors = [GeneratorActor(target, LOAD, number, generators) for number in range(generators)]
    for step in ("connect", "play"):
        await asyncio.wait_for(asyncio.gather(*(getattr(actor, step)() for actor in actors)), 60)
    return [request for actor in actors for request in await actor.take()]


@pytest.mark.parametrize("generators", [1, 2, 3])
async def test_generators_send_each_request_once_and_wait_for_no_answer(monkeypatch, generators):
    sent, all_sent = [], asyncio.Barrier(20)

    async def answer(client, prompt):
        sent.append((client, tuple(prompt)))
        await all_sent.wait()

    assert len(await played(monkeypatch, answer, generators)) == len({prompt for _, prompt in sent}) == 20
    assert len({client[:2] for client, _ in sent}) == 4  # each tenant at each router


async def test_callers_of_one_key_have_a_connection_each_so_that_a_balancer_can_spread_them(monkeypatch):
    clients = set()

    async def answer(client, _):
        clients.add(client)

    await played(
        monkeypatch, answer, target=LoadTarget(["127.0.0.1:1"], [Caller("key", "salt-0"), Caller("key", "salt-1")])
    )
    assert len(clients) == 2


async def test_a_generator_that_is_held_up_says_how_late_it_was(monkeypatch):
    async def hold_up(*_):
        time.sleep(0.02)

    assert max(request.late_s for request in await played(monkeypatch, hold_up)) > BEHIND_S
