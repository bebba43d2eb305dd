import socket

import pytest

from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from tests.router.mock_worker import MockWorker, fleet_of
from tests.waiting import until

A, B = b"a" * 32, b"b" * 32


def indexes(fleet):
    return [{key: t for key in (A, B) if (t := session.view.mirror.tiers_of(key))} for session in fleet.sessions]


async def test_the_index_follows_updates_and_is_rebuilt_after_a_gap():
    worker = await MockWorker().start()
    worker.snapshot = [A]
    async with fleet_of(worker) as fleet:
        worker.updates.put_nowait(pb.Update(sequence=12, events=[pb.BlockEvent(keys=A + B, tiers=3)]))
        await until(lambda: indexes(fleet) == [{A: 3, B: 3}])
        worker.snapshot = [B]
        worker.updates.put_nowait(pb.Update(sequence=14))
        await until(lambda: indexes(fleet) == [{B: 4}])
        assert worker.watches == 2


async def test_a_restarted_workers_old_blocks_are_forgotten():
    worker = await MockWorker().start()
    worker.snapshot = [A]
    async with fleet_of(worker) as fleet:
        await until(lambda: indexes(fleet) == [{A: 4}])
        await worker.server.stop(None)
        await until(lambda: not fleet.sessions)
        worker.snapshot = []
        await worker.start(f"127.0.0.1:{worker.port}")
        assert await until(lambda: indexes(fleet)) == [{}]


async def test_silence_means_a_new_snapshot(monkeypatch):
    monkeypatch.setattr("kvtier_router.fleet.connection.SILENCE_S", 0.5)
    worker = await MockWorker().start()
    async with fleet_of(worker) as fleet:
        first = await until(lambda: fleet.sessions)
        assert await until(lambda: fleet.sessions and fleet.sessions[0].view is not first[0].view)


async def test_workers_are_siblings_only_if_their_models_are_equal():
    workers = [await MockWorker(*model).start() for model in [("x", b"1"), ("x", b"2"), ("x", b"1"), ("y", b"1")]]
    async with fleet_of(*workers) as fleet:
        await until(lambda: len(fleet.sessions) == 4)
        assert {group.model.fingerprint: len(group.ready) for group in fleet.find("x")} == {b"1": 2, b"2": 1}
        assert [len(fleet.siblings(session)) for session in fleet.sessions] == [1, 0, 1, 0]
        with pytest.raises(Refusal, match="name a model; this router serves 'x', 'y'"):
            fleet.find("")


async def test_the_fleet_follows_dns_and_outlasts_its_failure(monkeypatch):
    first = await MockWorker("first").start()
    second = await MockWorker("second").start(f"127.0.0.2:{first.port}")
    answer, lookups = ["127.0.0.1"], []

    def resolve(host, port, **_):
        lookups.append(host)
        if not answer:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in answer]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr("kvtier_router.fleet.fleet.RESOLVE_EVERY_S", 0.02)
    async with fleet_of(first, second, dns=[f"workers.test:{first.port}"]) as fleet:
        await until(lambda: [name for session in fleet.sessions for name in session.models] == ["first"])
        answer[:] = ["127.0.0.2"]
        await until(lambda: [name for session in fleet.sessions for name in session.models] == ["second"])
        answer.clear()
        lookups.clear()
        await until(lambda: len(lookups) > 3)
        assert len(fleet.sessions) == 1


@pytest.mark.parametrize(("errno", "kept"), [(socket.EAI_AGAIN, ["127.0.0.1"]), (socket.EAI_NONAME, [])])
async def test_a_long_dns_failure_keeps_only_workers_in_service_and_none_of_a_name_that_is_gone(
    monkeypatch, caplog, errno, kept
):
    worker, failures, failing = await MockWorker().start(), [], False

    def resolve(host, port, **_):
        if failing:
            failures.append(host)
            raise socket.gaierror(errno, "as planted")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in ("127.0.0.1", "127.0.0.2")]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr("kvtier_router.fleet.fleet.RESOLVE_EVERY_S", 0.02)
    with socket.socket() as dead:
        dead.bind(("127.0.0.2", worker.port))
        async with fleet_of(worker, dns=[f"workers.test:{worker.port}"]) as fleet:
            await until(lambda: fleet.sessions)
            failing = True
            await until(lambda: len(failures) > 3)
            assert len(fleet.connections) == 2 and caplog.text.count("cannot look up") == 1
            monkeypatch.setattr("kvtier_router.fleet.discovery.OUTAGE_S", 0)
            await until(lambda: [connection.address.partition(":")[0] for connection in fleet.connections] == kept)
            failing = False
            await until(lambda: len(fleet.connections) == 2 and fleet.sessions)
