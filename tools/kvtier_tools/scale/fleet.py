"""The routers and workers of one run, as the driver sees them."""

import contextlib
import secrets
import time
from collections import Counter

import ray

from kvtier.core.errors import SetupError
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.bench.report import progress
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.scale.actors import NOTICE_S, Actors, answers_of_living, first_answers
from kvtier_tools.scale.generator import Caller, LoadTarget
from kvtier_tools.scale.plan import Event, OwnFleet, Run, workers_needed
from kvtier_tools.scale.router import RouterActor, Secrets
from kvtier_tools.scale.worker import NodeShare, WorkerActor

_READY_S = 3600.0  # for a download and a load
_REACH_S = 180.0  # from then on, only the network can be in the way
_POLL_S = 0.5
_MEASURED_WORKERS = 8  # measuring all of a large fleet at once would show in its TTFT


class Fleet:
    """A fleet on Ray. Once made, every router has every worker; those that events will add are placed, and wait."""

    def __init__(self, actors: Actors, spec: OwnFleet, run: Run, tenants: int) -> None:
        keys = Secrets([secrets.token_hex(24) for _ in range(tenants)])
        self._size = run.workers
        names = [f"worker-{number}" for number in range(workers_needed(spec.events, run.workers))]
        gpus = gpus_each(spec, len(names))
        self._workers = {
            name: actors.start(WorkerActor, name, spec.engine, spec.hardware, keys.worker_token, gpus=gpus)
            for name in names
        }
        self._routers = [actors.start(RouterActor) for _ in range(spec.routers)]
        placements = first_answers([worker.reserve.remote() for worker in self._workers.values()], "workers")
        on_node, seen = Counter(placement.node for placement in placements), Counter[str]()
        self._spare: list[tuple[str, NodeShare]] = []
        for name, placement in zip(names, placements, strict=True):
            self._spare.append((name, NodeShare(gpus, on_node[placement.node], seen[placement.node])))
            seen[placement.node] += 1
        self.running: list[str] = []

        wiring = (run.policy, [placement.address for placement in placements], keys)
        starts = [router.start.remote(f"router-{number}", *wiring) for number, router in enumerate(self._routers)]
        self.target = LoadTarget(first_answers(starts, "routers"), [Caller(key) for key in keys.api_keys])
        self._admin_token = keys.admin_token
        self._start(run.workers)
        for address in self.target.routers:
            self.at_start = self._wait_for_workers(address)

    def apply(self, event: Event) -> list[str]:
        """Returns the workers concerned. Kills and drains take the busiest, so that they meet requests."""
        count = event.count(self._size)
        if event.action == "add":
            return self._start(count)
        requests = {}
        with contextlib.suppress(AdminError):  # the router may be overloaded
            requests = {status.name: status.requests for status in self._serving(self.target.routers[0])}
        names = sorted(self.running, key=lambda name: -requests.get(name, -1))[:count]
        for name in names:
            worker = self._workers[name]
            (worker.die if event.action == "kill" else worker.drain).remote()
            self.running.remove(name)
        return names

    def take_lost(self) -> dict[str, str]:
        """The workers that have stopped unasked since the last call, and why."""
        problems = answers_of_living({name: self._workers[name].problem.remote() for name in self.running})
        lost = {
            name: why for name in self.running if (why := problems.get(name, "its process or its node died, or hangs"))
        }
        self.running = [name for name in self.running if name not in lost]
        return lost

    def router_cpu_s(self) -> float:
        return float(sum(ray.get([router.cpu_s.remote() for router in self._routers])))

    def failovers(self) -> int:
        return int(sum(ray.get([router.failovers.remote() for router in self._routers])))

    def router_memory_bytes(self) -> list[int]:
        return list(filter(None, ray.get([router.memory_bytes.remote() for router in self._routers])))

    def worker_memory_bytes(self) -> dict[str, int]:
        some = self.running[:_MEASURED_WORKERS]
        sizes = answers_of_living({name: self._workers[name].memory_bytes.remote() for name in some})
        return {name: size for name, size in sizes.items() if size}

    def mute_logs(self) -> None:
        """Before the end, so that no part reports the death of another."""
        actors = [*self._routers, *(self._workers[name] for name in self.running)]
        answers_of_living({str(number): actor.mute_logs.remote() for number, actor in enumerate(actors)})

    def _start(self, count: int) -> list[str]:
        starting, self._spare = self._spare[:count], self._spare[count:]
        for name, share in starting:
            self._workers[name].start.remote(share)
            self.running.append(name)
        return [name for name, _ in starting]

    def _serving(self, router: str) -> list[pb.WorkerStatus]:
        link = AdminClient(router, self._admin_token)
        with link:
            return [worker for worker in link.call("Status", pb.StatusRequest()).workers if worker.state == "serving"]

    def _wait_for_workers(self, router: str) -> list[pb.WorkerStatus]:
        deadline, notice_at = time.monotonic() + _READY_S, time.monotonic() + NOTICE_S
        cause = f"the workers have not loaded their model in {_READY_S:.0f} s"
        while True:
            for name, why in self.take_lost().items():
                raise SetupError(f"{name} cannot start: {why}")
            for why in filter(None, ray.get([router.problem.remote() for router in self._routers])):
                raise SetupError(f"a router cannot start: {why}")
            try:
                if len(serving := self._serving(router)) == self._size:
                    return serving
                state = f"the router at {router} has {len(serving)} of {self._size} workers"
            except AdminError as error:  # its advice is about flags that the user has not given
                state = f"no router answers at {router} yet" if error.status == Exit.UNREACHABLE else str(error)
            if (now := time.monotonic()) > deadline:
                raise SetupError(f"{cause}: {state}")
            if now > notice_at:
                notice_at = now + NOTICE_S
                listening = answers_of_living({name: self._workers[name].listens.remote() for name in self.running})
                progress(f"{(loaded := sum(listening.values()))} of {self._size} workers have loaded; {state}")
                if loaded == self._size:
                    deadline = min(deadline, now + _REACH_S)
                    cause = "every worker serves, but Ray's nodes must reach each other on any port"
            time.sleep(_POLL_S)


def gpus_each(spec: OwnFleet, workers: int) -> float:
    """A number that the user gave is not checked, for an autoscaler may add nodes."""
    if spec.hardware or spec.gpus is not None:
        return spec.gpus or 0
    if 0 < (gpus := ray.cluster_resources().get("GPU", 0)) < workers:
        raise SetupError(
            f"{workers} workers need a GPU each, and the cluster has {gpus:g}; "
            "give --gpus 0.5 to share them, or --gpus 1 to wait for an autoscaler"
        )
    return 1 if gpus else 0
