"""A worker's engine process: `python -m kvtier_workers.engine.process NAME LINK_FD`. One thread does everything."""

import contextlib
import gc
import os
import sys
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.runtime.children import obey_parent
from kvtier.runtime.link import Link
from kvtier.runtime.logs import start_logging
from kvtier_workers import messages as m
from kvtier_workers.engine.loops import run_ahead, run_steps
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


if __name__ == "__main__":
    obey_parent()
    start_logging(f"{sys.argv[1]}/engine")
    with contextlib.suppress(EOFError):
        serve(Link(int(sys.argv[2]), m.ToEngine | m.Ping))
    os._exit(0)  # nothing is left to save, and unloading torch is slow
