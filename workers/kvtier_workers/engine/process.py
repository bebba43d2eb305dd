"""A worker's engine process: `python -m kvtier_workers.engine.process NAME LINK_FD`. One thread does everything."""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from kvtier.errors import SetupError
from kvtier.lifeline import obey_parent
from kvtier.link import Link
from kvtier.logs import start_logging
from kvtier_workers import messages as m
from kvtier_workers.engine.core import Engine
from kvtier_workers.engine.run_ahead import run_ahead
from kvtier_workers.engine.sequence import Work
from kvtier_workers.settings import WorkerSettings


def serve(link: Link) -> None:
    from kvtier_workers.engine.setup import EngineSetup  # torch takes seconds; the lifeline must be up first

    (start,) = link.receive()
    try:
        settings = WorkerSettings.model_validate_json(start.settings_json)
        setup = EngineSetup(settings, Path(start.model_folder))
        link.send(setup.describe())
        (attach,) = link.receive()
        engine = setup.attach(start.host_fd, attach.host_slots)
    except SetupError as error:
        link.send(m.Failed(str(error)))
        return
    engine.load_policy.mode = settings.load_policy
    gc.collect()
    gc.freeze()  # else every full collection walks all of torch and transformers, in the middle of some step
    link.send(m.Ready(setup.meters.speeds()))
    if setup.runner.asynchronous:
        run_ahead(engine, setup.runner.launch, link)
    else:
        run_steps(engine, setup.runner.run, link)


def run_steps(engine: Engine, step: Callable[[list[Work]], list[m.Drawn | m.NoToken]], link: Link) -> None:
    """Until the engine has stopped. `step` computes a batch."""
    wait_s: float | None = None
    while not engine.stopped:
        for message in link.receive(wait_s or 0.0):
            if isinstance(message, m.Ping):
                link.send(message)
            else:
                engine.handle(message, time.monotonic())
        batch = engine.plan(time.monotonic(), time.time())
        link.send(*engine.take_messages())
        if (wait_s := engine.wait_s(batch, time.monotonic())) is None:
            started_at = time.monotonic()
            engine.complete(batch, step(batch), started_at, time.monotonic())
            link.send(*engine.take_messages())


if __name__ == "__main__":
    obey_parent()
    start_logging(f"{sys.argv[1]}/engine")
    with contextlib.suppress(EOFError):
        serve(Link(int(sys.argv[2]), m.ToEngine | m.Ping))
    os._exit(0)  # nothing is left to save, and unloading torch is slow
