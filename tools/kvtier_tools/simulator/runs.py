"""A trace on one fleet or on many, each with its result as JSON."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from kvtier.core.errors import SetupError
from kvtier_tools.ray_cluster import ray_cluster
from kvtier_tools.simulator.best import best_possible
from kvtier_tools.simulator.fleet import simulate
from kvtier_tools.simulator.spec import FleetSpec, SimRequest
from kvtier_tools.traces.rows import Row, simulated_prompt

_COLLECT_EVERY = 100_000  # allocations; the default would spend a third of the time on looking for cycles


def run_all(rows: list[Row], speed: float, specs: list[FleetSpec], jobs: int) -> Generator[dict[str, Any], None, None]:
    """The results, in order. Closing it ends the runs that are under way."""
    if min(jobs, len(specs)) == 1:
        yield from map(partial(run, rows, speed), specs)
        return
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(min(jobs, len(specs)), multiprocessing.get_context("spawn"), _end_with_parent) as pool:
        # The children inherit the mask, so Ctrl-C is left to this process from their very start.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            try:
                futures = [pool.submit(run, rows, speed, spec) for spec in specs]
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for future in futures:
                yield future.result()
        except BrokenProcessPool:
            raise SetupError("a process of the sweep was killed; if memory ran out, lower --jobs") from None
        finally:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()


def run_on_ray(rows: list[Row], speed: float, specs: list[FleetSpec]) -> Generator[dict[str, Any], None, None]:
    """As `run_all`, with a task of one CPU for each run. Ray repeats a task whose process or node is lost."""
    with ray_cluster() as ray:
        trace, task = ray.put(rows), ray.remote(run)
        for result in [task.remote(trace, speed, spec) for spec in specs]:
            yield ray.get(result)


def run(rows: list[Row], speed: float, spec: FleetSpec) -> dict[str, Any]:
    requests = (
        SimRequest(
            row.timestamp / 1000 / speed,
            partial(simulated_prompt, row),
            row.output_length,
        )
        for row in rows
    )
    thresholds = gc.get_threshold()
    gc.set_threshold(_COLLECT_EVERY)
    try:
        outcome = simulate(requests, spec)
    finally:
        gc.set_threshold(*thresholds)
    longest = spec.max_prompt_tokens
    served = [row for row in rows if row.input_length <= longest]
    fastest = spec.hardware.faster(max(spec.worker_speeds[: spec.workers]))
    best = best_possible(served, spec.fleet_tokens, fastest.speeds())
    fleet = {name: value for name, value in asdict(spec).items() if name not in ("hardware", "block_size")}
    fleet["layers"] = str(spec.hardware.layers)
    return {"simulated": True, **asdict(outcome), "best_possible": asdict(best), "speed": speed, "fleet": fleet}


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
