"""The parts that share a router's door among callers."""

import asyncio
import contextlib
import threading
import time

import pytest

from kvtier.runtime.refusal import Refusal
from kvtier_router.frontends import parsing
from kvtier_router.frontends.connections import Connection, Connections
from kvtier_router.frontends.rpc.slots import Slots
from tests.waiting import until


class Holders:
    def __init__(self, slots):
        self.slots, self.holding, self.released = slots, [], asyncio.Event()

    def start(self, caller):
        async def hold():
            async with self.slots.held(caller, None):
                self.holding.append(caller)
                await self.released.wait()

        return asyncio.create_task(hold())


async def test_one_caller_gets_half_of_the_slots_and_its_other_work_follows():
    holders = Holders(Slots(4, 100))
    tasks = [holders.start(caller) for caller in ["loud"] * 9 + ["quiet"]]
    await until(lambda: "quiet" in holders.holding)
    assert holders.holding == ["loud", "loud", "quiet"]
    tasks.pop(4).cancel()
    holders.released.set()
    await asyncio.gather(*tasks)
    assert len(holders.holding) == 9


async def test_when_all_slots_are_taken_a_newcomer_ends_the_oldest_work_of_whoever_has_most():
    holders = Holders(Slots(4, 0.01))
    tasks = [holders.start(caller) for caller in "aabcd"]
    await until(lambda: "d" in holders.holding)
    holders.released.set()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(end) for end in ends] == [TimeoutError] + [type(None)] * 4


async def test_a_callers_only_work_is_not_ended_early_for_a_newcomer():
    holders = Holders(Slots(4, 0, sole_patience_s=100))
    tasks = [holders.start(caller) for caller in "aabcdef"]
    await until(lambda: len(holders.holding) == 5)
    await asyncio.sleep(0.02)
    holders.released.set()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(end) for end in ends] == [TimeoutError] + [type(None)] * 6


def test_the_surplus_is_the_longest_idle_of_whoever_has_most_and_never_a_busy_one():
    connections = Connections(8)
    for at, name in enumerate(["quiet", *(f"loud{n}" for n in range(6)), "silent", "new"]):
        connections.open[name] = Connection(name.rstrip("012345") if at < 7 else "", 0, at)
    with connections.serving("loud0", "loud"):
        assert connections.surplus() == ["loud1"]


def test_one_tenant_cannot_keep_all_connections_busy():
    connections = Connections(8)
    with contextlib.ExitStack() as requests:
        for number in range(4):
            requests.enter_context(connections.serving(number, "loud"))
        with pytest.raises(Refusal, match="4 busy connections"):
            requests.enter_context(connections.serving(4, "loud"))
        requests.enter_context(connections.serving(5, "quiet"))
    assert connections.busy == 0


async def test_a_tenant_whose_small_requests_are_slow_to_parse_leaves_the_event_loop():
    def slow():
        time.sleep(0.05)
        return threading.current_thread() is threading.main_thread()

    parser = parsing.Parsing()
    on_loop = await asyncio.gather(*(parser.run(name, slow, is_small=True) for name in ("loud", "loud", "quiet")))
    assert on_loop == [True, False, True]


async def test_a_backlog_of_large_requests_is_refused_and_delays_no_other_tenant(monkeypatch):
    parser, released = parsing.Parsing(), threading.Event()
    first, second = (asyncio.create_task(parser.run("loud", released.wait, is_small=False)) for _ in range(2))
    await asyncio.sleep(0)
    assert await parser.run("quiet", lambda: "parsed", is_small=False) == "parsed"
    monkeypatch.setattr(parsing, "MAX_WAIT_S", 0)
    released.set()
    assert await first
    with pytest.raises(Refusal, match="send fewer at once"):
        await second
