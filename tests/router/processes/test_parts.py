import asyncio
import socket
import subprocess
import sys

import msgspec
import pytest

from kvtier.runtime.refusal import Refusal
from kvtier.runtime.shared_table import SharedTable
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1.relay_pb2 import RouterQuestion, RouterReply
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline
from kvtier_router.processes.channel import AdminCall, Channel, Scrape
from kvtier_router.processes.whole_router import WholeRouter
from kvtier_router.telemetry.labels import IDLE_S, LabelLimits, Labels
from kvtier_router.telemetry.record import RequestRecord, RequestStatus
from kvtier_router.telemetry.request_metrics import MetricsDelta, RequestMetrics
from kvtier_router.tenancy.tenants import Tenants
from tests.e2e.running import write_tenants
from tests.scraping import Page

# In a process of its own, for this one has threads.
_COUNT_TOGETHER = """
import os
from kvtier.runtime.shared_table import SharedTable

table, pids = SharedTable(64), []
for _ in range(4):
    if not (pid := os.fork()):
        for _ in range(2000):
            with table:
                count = table.get("n", (0, 0, 0))[0]
                if count % 100 == 0:
                    os.sched_yield()
                table["n"] = count + 1, 0, 0
        with table:
            os._exit(0)
    pids.append(pid)
for pid in pids:
    os.waitpid(pid, 0)
with table:
    print(table.get("n", None)[0])
"""

_SIGNAL_IN_A_FORK = """
import os, signal
from kvtier_router.processes.forks import forked

os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with forked(range(2, 5), lambda number, end: end.recv(1)):
        print("ran on")
except KeyboardInterrupt:
    print("stopped")
"""


def test_a_signal_that_comes_during_a_fork_stops_the_router():
    result = subprocess.run([sys.executable, "-c", _SIGNAL_IN_A_FORK], capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("stopped\n", "")


def test_forks_lose_no_update_of_a_table_and_one_that_dies_frees_its_lock():
    result = subprocess.run([sys.executable, "-c", _COUNT_TOGETHER], capture_output=True, text=True, timeout=120)
    assert result.stdout == "8000.0\n", result.stderr


def test_a_full_table_uses_a_freed_slot_and_then_the_row_written_longest_ago():
    table = SharedTable(32)
    for number in [*range(32), 0]:
        table[str(number)] = number, 1, 2
    table.pop("9", None)
    table["32"] = table["33"] = 0, 0, 0
    assert [number for number in range(34) if not table.get(str(number), None)] == [1, 9]
    assert table.get("5", None) == (5, 1, 2)


def test_a_series_does_not_fall_when_one_of_its_processes_is_idle():
    primary, secondary = (RequestMetrics(LabelLimits(9, 9, 9)) for _ in range(2))
    record, totals = RequestRecord("id", 0.0), []
    record.labels, record.status = Labels("acme", "tiny"), RequestStatus.OK
    secondary.add(record, 0)
    for now in (0, 0.9 * IDLE_S, 1.8 * IDLE_S):
        primary.add(record, now)
        primary.merge(msgspec.msgpack.decode(msgspec.msgpack.encode(secondary.take(now)), type=MetricsDelta), now)
        totals.append(Page("".join(primary.lines(now))).total("kvtier_requests_total", tenant="acme"))
    assert totals == [2, 3, 4] and primary.traffic(0).requests == 4


async def test_calls_to_a_stuck_process_are_bounded_and_fail_when_it_ends(monkeypatch):
    monkeypatch.setattr("kvtier_router.processes.channel.MAX_UNANSWERED", 2)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = await Channel.over(ours)
        serving = asyncio.create_task(channel.serve(None))
        left, waiting = (asyncio.create_task(channel.call(Scrape(""))) for _ in range(2))
        await asyncio.sleep(0)
        left.cancel()
        with pytest.raises(Refusal, match="2 calls to answer"):
            await channel.call(Scrape(""))
    await serving
    for call in (waiting, channel.call(Scrape(""))):
        with pytest.raises(Refusal, match="has ended"):
            await call


async def test_large_calls_whose_callers_left_are_bounded_in_bytes_and_small_ones_still_pass(monkeypatch):
    monkeypatch.setattr("kvtier_router.processes.channel.MAX_UNANSWERED_BYTES", 2 << 20)
    large, released = AdminCall("Warm", bytes(1 << 20), "no token", ""), asyncio.Event()

    async def handle(body):
        if body == large:
            await released.wait()
        return b"answered"

    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel, primary = await Channel.over(ours), await Channel.over(theirs)
        serving = [asyncio.create_task(end.serve(handle)) for end in (channel, primary)]
        calls = [asyncio.create_task(channel.call(large)) for _ in range(3)]
        await asyncio.sleep(0)
        assert [call.cancel() for call in calls] == [True, True, False]
        with pytest.raises(Refusal, match="bytes of calls to answer"):
            await calls[2]
        assert await channel.call(AdminCall("Status", b"", "", "")) == b"answered"
        released.set()
        await channel.call(Scrape(""))  # whose reply comes after theirs
        assert await channel.call(large) == b"answered"
    serving[0].cancel()
    await asyncio.wait(serving)


class Replying:
    def __init__(self, **fields):
        self._reply = RouterReply(**fields)

    async def call(self, body):
        return self._reply.SerializeToString()


def whole_router(tenants, *secondaries):
    fleet = Fleet([], [], WorkerAccess("token"))
    return WholeRouter(fleet, tenants, Pipeline(fleet), dict(enumerate(secondaries, 2)))


@pytest.mark.parametrize("question", [{"status": {}}, {"reload": "expected"}])
async def test_a_router_shows_the_tenants_file_of_the_process_that_is_behind(tmp_path, question):
    tenants = Tenants(write_tenants(tmp_path / "tenants.json", "acme"), bytes(32))
    behind = Replying(status={"tenants_version": "old", "cache_mode": "off", "tenants_problem": "broken"})
    between = Replying(status={"tenants_version": question.get("reload", tenants.version)})
    status = (await whole_router(tenants, between, behind).answer(RouterQuestion(**question))).status
    assert (status.tenants_version, status.cache_mode, status.tenants_problem) == ("old", "off", "broken")


async def test_an_index_is_verified_only_if_it_is_right_in_every_process():
    def found(**equal):
        return Replying(verdicts=[pb.Verdict(worker=worker, equal=value) for worker, value in equal.items()])

    router = whole_router(Tenants(None, bytes(32)), found(a=True, b=False, c=True), found(a=False, b=True, c=True))
    reply = await router.answer(RouterQuestion(verify={}))
    assert [(verdict.worker, verdict.equal) for verdict in reply.verdicts] == [("a", False), ("b", False), ("c", True)]
