"""What differs on several nodes and on GPUs. tests/deploy/test_ray.py starts fleets on one node."""

import socket
from types import SimpleNamespace

import pytest
import ray

from kvtier.core.errors import SetupError
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.scale import actors, fleet
from kvtier_tools.scale.plan import OwnFleet, Run
from kvtier_tools.scale.worker import NodeShare, Placement, WorkerActor
from kvtier_workers.settings import EngineSettings, WorkerSettings

HANGS = object()


class Cluster:
    """Actors whose calls give `answers`, and a clock that only waits move."""

    def __init__(self, monkeypatch):
        self.now_s, self.serving = 0.0, lambda: ["one", "other"]
        self.answers = {"reserve": Placement("127.0.0.1:1", "node"), "start": "127.0.0.1:2", "problem": None}
        for module in (actors, fleet):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(ray, "get", self.get)
        monkeypatch.setattr(ray, "wait", lambda calls, **_: (calls, []))
        monkeypatch.setattr(fleet.Fleet, "_serving", lambda *_: self.serving())

    def fleet(self):
        handles = SimpleNamespace(start=lambda *_, **__: SimpleNamespace(**{name: call(name) for name in self.answers}))

        def call(name):
            return SimpleNamespace(remote=lambda *_: self.answers[name])

        return fleet.Fleet(handles, OwnFleet(EngineSettings(), None, 1, 0, []), Run("kvtier", 2, 1), 1)

    def get(self, answer, timeout=None):
        if answer is HANGS:
            self.sleep(timeout)
            raise ray.exceptions.GetTimeoutError
        return answer

    def monotonic(self):
        return self.now_s

    def sleep(self, wait_s):
        self.now_s += wait_s


def no_router():
    raise AdminError(Exit.UNREACHABLE, "no router answers; check --router")


@pytest.mark.parametrize(("serving", "state"), [(lambda: ["one"], "has 1 of 2 workers"), (no_router, " yet$")])
def test_nodes_that_cannot_reach_each_other_are_not_waited_for_as_long_as_a_model(monkeypatch, serving, state):
    cluster = Cluster(monkeypatch)
    cluster.serving, cluster.answers["listens"] = serving, True
    with pytest.raises(SetupError, match=f"must reach each other on any port: .*{state}"):
        cluster.fleet()
    assert cluster.now_s < 300


def test_a_slow_load_is_waited_for_and_not_in_silence(monkeypatch, capsys):
    cluster = Cluster(monkeypatch)
    cluster.serving, cluster.answers["listens"] = lambda: ["one", "other"] * (cluster.now_s > 3000), False
    cluster.fleet()
    assert capsys.readouterr().err.count("0 of 2 workers have loaded") > 90


def test_workers_that_hang_are_lost_after_one_wait_for_all(monkeypatch):
    cluster = Cluster(monkeypatch)
    running, cluster.answers["problem"] = cluster.fleet(), HANGS
    assert (list(running.take_lost()), cluster.now_s) == (["worker-0", "worker-1"], 120)


def test_a_worker_tells_whether_it_listens(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "node"))
    worker = WorkerActor("worker-0", EngineSettings(), None, "token")
    port = int(worker.reserve().address.rpartition(":")[2])
    assert not worker.listens()
    with socket.create_server(("127.0.0.1", port)):
        assert worker.listens()


@pytest.mark.parametrize(("gpus", "parts"), [(1, 1), (0.5, 2), (0.3, 3), (0.1, 10), (0.01, 100)])
@pytest.mark.parametrize(("on_node", "threads"), [(1, 16), (8, 2), (32, 1)])
def test_a_worker_takes_its_share_of_a_gpu_wherever_it_is_placed_and_divides_the_cores(
    monkeypatch, gpus, parts, on_node, threads
):
    monkeypatch.setattr("kvtier_tools.scale.worker.usable_cores", lambda: 16)
    share = NodeShare(gpus, on_node, on_node - 1)
    settings = WorkerSettings(**share.settings(None))
    assert (settings.device, settings.local_workers, settings.threads) == ("cuda:0", parts, threads)
    assert settings.machine_workers == on_node
    assert share.settings(5)["threads"] == 5
