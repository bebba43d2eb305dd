"""Routers and workers together, and the requests between them."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvtier.core.blocks import Owner
from kvtier.core.keys import TOKEN_BYTES, Scope, block_keys
from kvtier.core.sampling import Sampling
from kvtier_router.fleet.view import WorkerView
from kvtier_tools.simulator.clock import Clock
from kvtier_tools.simulator.hardware import INSTANT
from kvtier_tools.simulator.network import Network
from kvtier_tools.simulator.outcome import Outcome, Recorder
from kvtier_tools.simulator.router import Router
from kvtier_tools.simulator.spec import FleetSpec, SimRequest
from kvtier_tools.simulator.worker import Worker
from kvtier_workers import messages as m

_OWNER = Owner("simulated", "")
_SETTLE_S = 1e-5
_START_S = 1.0  # the first arrival; 0 stands for never


@dataclass(frozen=True, slots=True)
class _Flight:
    view: WorkerView
    prompt_tokens: int
    arrived_at: float


def simulate(requests: Iterable[SimRequest], spec: FleetSpec) -> Outcome:
    """`requests` come in the order of their arrival. The same input always gives the same outcome."""
    fleet = _Fleet(spec)
    for number, request in enumerate(requests):
        fleet.clock.run(_START_S + request.at_s)
        fleet.send(request, fleet.routers[number % spec.routers])
    fleet.clock.run()
    return fleet.outcome()


class _Fleet:
    def __init__(self, spec: FleetSpec) -> None:
        self.clock = Clock()
        self.recorder = Recorder(spec.workers)
        self.routers = [Router(number, spec) for number in range(spec.routers)]
        self._spec = spec
        link = spec.hardware.peer if spec.queueing else INSTANT.peer
        self._network = Network(self.clock, link, spec.page_bytes)
        self._max_prompt_tokens = spec.max_prompt_tokens
        self._root = Scope(b"", spec.block_size, b"", "").root()
        self._workers: dict[str, Worker] = {}
        self._flights: dict[str, _Flight] = {}
        for _ in range(spec.workers - bool(spec.join_at_s)):
            self._add_worker()
        if spec.join_at_s:
            self.clock.at(_START_S + spec.join_at_s, self._add_worker)

    def send(self, request: SimRequest, router: Router) -> None:
        spec, now, packed = self._spec, self.clock.now, request.packed_prompt()
        if (prompt_tokens := len(packed) // TOKEN_BYTES) > self._max_prompt_tokens:
            self.recorder.refused += 1
            return
        request_id, choice = router.route(block_keys(self._root, packed, spec.block_size), prompt_tokens, now)
        self._flights[request_id] = _Flight(choice.worker, prompt_tokens, now)
        sampling = Sampling(max(request.output_tokens, 1) if spec.queueing else 1)
        cache = m.CacheParams(self._root, _OWNER, now, now, peer=choice.peer, shared_blocks=choice.shared_blocks)
        submit = m.Submit(request_id, packed, sampling, cache, expected_cached_tokens=choice.cached_tokens)
        worker = self._workers[choice.worker.name]
        worker.submit(submit)
        while not spec.queueing and (self._flights or worker.busy):
            self.clock.run(self.clock.now + _SETTLE_S)

    def outcome(self) -> Outcome:
        workers, page_bytes = self._workers.values(), self._spec.page_bytes
        written = {
            "host": sum(worker.process.copier.writes.moved_blocks for worker in workers) * page_bytes,
            "disk": sum(worker.disk_process.writes.moved_blocks for worker in workers) * page_bytes,
        }
        return self.recorder.outcome(len(set().union(*(worker.ever_held for worker in workers))) * page_bytes, written)

    def _add_worker(self) -> None:
        spec, number = self._spec, len(self._workers)
        hardware = spec.hardware.faster(spec.worker_speeds[number % len(spec.worker_speeds)])
        worker = self._workers[str(number)] = Worker(
            str(number), self.clock, self._network, spec, hardware, self.recorder.tokens, self._answered
        )
        worker.subscribers += [r.connect(str(number), worker.process.limits.max_running) for r in self.routers]
        worker.publish(even_if_unchanged=True)

    def _answered(self, token: m.Token) -> None:
        flight = self._flights[token.request_id]
        worker = self._workers[flight.view.name]
        if report := token.report:
            flight.view.prefilled(token.request_id, worker.sequence)
            queueing = self._spec.queueing
            ttft_s = self.clock.now - flight.arrived_at if queueing else _alone_s(worker, report, flight.prompt_tokens)
            self.recorder.first_token(int(flight.view.name), flight.prompt_tokens, report, ttft_s)
        if token.finish_reason:
            flight.view.end(token.request_id)
            self.recorder.ended(token.request_id)
            del self._flights[token.request_id]


def _alone_s(worker: Worker, report: m.Report, prompt_tokens: int) -> float:
    speeds = worker.hardware.speeds()
    load_s = sum(tokens * speeds.load_token_s(tier) for tier, tokens in report.cached.items())
    return load_s + speeds.prefill_s(sum(report.cached.values()), prompt_tokens)
