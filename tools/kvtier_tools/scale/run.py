"""One run: send the load to a fleet, apply the events, and record figures at intervals."""

import asyncio
import math
import re
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ray

from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.bench.replay.cluster import context_behind
from kvtier_tools.bench.replay.player import Target
from kvtier_tools.bench.report import progress
from kvtier_tools.scale.actors import Actors, first_answers
from kvtier_tools.scale.deployed import DeployedService
from kvtier_tools.scale.fleet import Fleet
from kvtier_tools.scale.generator import TIMEOUT_S, GeneratorActor, LoadTarget
from kvtier_tools.scale.load import TraceLoad
from kvtier_tools.scale.plan import Event, OwnFleet, Run, ScalePlan, Service
from kvtier_tools.scale.results.result import FleetChange, Point, RunResult, growth, mean_growth, run_label
from kvtier_tools.scale.results.stats import TIERS, RequestStats
from kvtier_tools.traces.rows import Row, prompt_length

BEHIND_S = 0.1  # a generator is behind if it sends one request in a hundred so late
_POINTS = 60
_INTERVALS_S = (1.0, 30.0)  # the least and the most between two points
_POLL_EVERY_S = 9.5  # of the workers and their memory, which takes them some CPU time
_PROGRESS_EVERY_S = 15.0


class Runner:
    def __init__(self, plan: ScalePlan, rows: list[Row], runtime_env: dict[str, Any]) -> None:
        self._plan = plan
        self._rows = rows
        self._runtime_env = runtime_env
        self.model = ""  # as the workers name it
        self.notes: list[str] = []  # on what may make a result mean less than it seems to
        self.problems: list[str] = []

    def run(self, run: Run) -> RunResult:
        spec = self._plan.fleet
        return self._on_service(run, spec) if isinstance(spec, Service) else self._on_own_fleet(run, spec)

    def _on_own_fleet(self, run: Run, spec: OwnFleet) -> RunResult:
        progress(f"{run_label(run.policy, run.workers, run.rate)}: starting the fleet")
        with Actors(self._runtime_env) as actors:
            fleet = Fleet(actors, spec, run, self._plan.traffic.tenants)
            workers = fleet.at_start
            generators = self._generators(actors, fleet.target, self._load(run, fleet.target, workers))
            result = self._record(_Recorder(run, workers, generators, fleet), spec.events)
            fleet.mute_logs()
            return result

    def _on_service(self, run: Run, service: Service) -> RunResult:
        deployed = DeployedService(service)
        workers = deployed.statuses()
        try:
            with deployed.tenant(self._plan.traffic.tenants) as target, Actors(self._runtime_env) as actors:
                generators = self._generators(actors, target, self._load(run, target, workers, service.tls_ca))
                return self._record(_Recorder(run, workers, generators, None), [])
        finally:
            self.problems += deployed.unpurged

    def _load(
        self, run: Run, target: LoadTarget, workers: list[pb.WorkerStatus], tls_ca: Path | None = None
    ) -> TraceLoad:
        traffic, self.model = self._plan.traffic, target.model or workers[0].model
        block_tokens = traffic.block_tokens or workers[0].block_size
        longest = max(prompt_length(row, block_tokens) for row in self._rows) + traffic.max_output_tokens
        pools = [t.capacity_blocks * w.block_size for w in workers for t in w.tiers if t.tier == "device"]
        probe = Target(target.routers[:1], TIMEOUT_S, target.model, target.callers[0].api_key, tls_ca or target.tls)
        context_tokens = asyncio.run(context_behind(probe, min([longest, *pools])))
        load = TraceLoad.plan(self._rows, traffic, run.rate, block_tokens, context_tokens)
        if cut := sum(arrival.cut for arrival in load.lap):
            self.notes.append(
                f"{run_label(run.policy, len(workers), run.rate)}: {cut / len(load.lap):.1%} of the prompts were cut "
                f"to fit {context_tokens:,} tokens, which raises the hit rate; lower --block-tokens"
            )
        return load

    def _generators(self, actors: Actors, target: LoadTarget, load: TraceLoad) -> list[Any]:
        count, shared = self._plan.traffic.generators, ray.put(load)
        generators = [actors.start(GeneratorActor, target, shared, number, count) for number in range(count)]
        first_answers([generator.connect.remote() for generator in generators], "load generators")
        return generators

    def _record(self, recorder: "_Recorder", events: list[Event]) -> RunResult:
        result = recorder.play(self._plan.traffic.duration_s, deque(events))
        self.notes += [f"{result.label}: {name} stopped unasked: {why}" for name, why in recorder.lost.items()]
        return result


class _Recorder:
    """Plays one run and records it. `fleet` is None for a deployed service, where only the clients' view is known."""

    def __init__(self, run: Run, workers: list[pb.WorkerStatus], generators: list[Any], fleet: Fleet | None) -> None:
        self._run = run
        self._names = [worker.name for worker in workers]
        self._generators = generators
        self._fleet = fleet
        self._stats = RequestStats()
        self._timeline: list[Point] = []
        self._changes: list[FleetChange] = []
        self._worker_memory: list[tuple[float, dict[str, int]]] = []
        self._polled_at = -math.inf
        self._progress_at = 0.0
        self._started_at = 0.0
        self.lost: dict[str, str] = {}

    def play(self, duration_s: float, events: deque[Event]) -> RunResult:
        fleet, interval_s = self._fleet, min(max(duration_s / _POINTS, _INTERVALS_S[0]), _INTERVALS_S[1])
        self._record_point(0.0)
        cpu_before_s = fleet.router_cpu_s() if fleet else 0.0
        playing = [generator.play.remote() for generator in self._generators]
        self._started_at, next_point_at = time.monotonic(), interval_s
        while playing or events:
            wait_s = max(0.0, min(next_point_at, events[0].at_s if events else math.inf) - self._elapsed_s)
            if playing:
                ended, playing = ray.wait(playing, num_returns=len(playing), timeout=wait_s)
                ray.get(ended)
            else:
                time.sleep(wait_s)
            while fleet and events and events[0].at_s <= self._elapsed_s:
                event = events.popleft()
                workers = fleet.apply(event)
                self._record_change(self._elapsed_s, event.action, workers)
            if (playing or events) and next_point_at <= self._elapsed_s:
                if abs(next_point_at - duration_s) > interval_s / 2:  # or else the last point would cover only a moment
                    self._record_point(self._elapsed_s)
                next_point_at = (self._elapsed_s // interval_s + 1) * interval_s
        cpu_s = fleet.router_cpu_s() - cpu_before_s if fleet else None
        self._polled_at = -math.inf
        self._record_point(self._elapsed_s)
        return self._result(duration_s, cpu_s)

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def _record_change(self, at_s: float, action: str, workers: list[str]) -> None:
        self._changes.append(FleetChange(round(at_s, 3), action, workers))
        progress(f"{at_s:6.0f} s: {action} {', '.join(workers)}")

    def _record_point(self, at_s: float) -> None:
        ended = [
            played for some in ray.get([generator.take.remote() for generator in self._generators]) for played in some
        ]
        self._stats.add(ended)
        memory: tuple[int | None, int | None] = (None, None)
        if self._fleet and at_s - self._polled_at >= _POLL_EVERY_S:
            self._polled_at = at_s
            if lost := self._fleet.take_lost():
                self.lost |= lost
                self._record_change(at_s, "lost", list(lost))
            self._worker_memory.append((at_s, sizes := self._fleet.worker_memory_bytes()))
            memory = _mean(self._fleet.router_memory_bytes()), _mean(sizes.values())
        new = RequestStats(ended)
        point = Point(round(at_s, 3), new.requests, new.failed, new.hit_rate(), new.ttft_s(50), new.ttft_s(99), *memory)
        self._timeline.append(point)
        if at_s - self._progress_at >= _PROGRESS_EVERY_S:
            self._progress_at = at_s
            progress(f"{at_s:6.0f} s: {self._stats.requests:,} requests, {self._stats.failed:,} failed")

    def _result(self, duration_s: float, cpu_s: float | None) -> RunResult:
        stats, timeline = self._stats, self._timeline
        changed = {name for change in self._changes for name in change.workers}
        names = sorted({*self._names, *changed, *stats.by_worker}, key=_naturally)
        return RunResult(
            policy=self._run.policy,
            workers=len(self._names),
            rate=self._run.rate,
            requests=stats.requests,
            failed=stats.failed,
            failovers=self._fleet.failovers() if self._fleet else None,
            lost_workers=len(self.lost) if self._fleet else None,
            hit_rate=stats.hit_rate(),
            ttft_p50_s=stats.ttft_s(50),
            ttft_p90_s=stats.ttft_s(90),
            ttft_p99_s=stats.ttft_s(99),
            imbalance=stats.imbalance(set(self._names) - changed),
            late_p99_s=stats.late_s(99),
            router_cpu_ms=cpu_s and cpu_s * 1000 / stats.requests,
            router_memory_growth=growth([(p.at_s, p.router_memory_bytes) for p in timeline], duration_s),
            worker_memory_growth=mean_growth(self._worker_memory, duration_s),
            generator_behind=(stats.late_s(99) or 0.0) > BEHIND_S,
            hit_rate_by_tier={tier: stats.hit_rate([tier]) or 0.0 for tier in TIERS},
            requests_by_worker={name: stats.by_worker[name] for name in names},
            errors=dict(stats.errors.most_common()),
            events=self._changes,
            timeline=timeline,
        )


def _mean(sizes: Collection[int]) -> int | None:
    return sum(sizes) // len(sizes) if sizes else None


def _naturally(name: str) -> str:
    """So that worker-10 follows worker-9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(10), name)
