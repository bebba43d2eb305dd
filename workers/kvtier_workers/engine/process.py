"""A worker's engine process: `python -m kvtier_workers.engine.process NAME LINK_FD`. One thread does everything."""

import contextlib
import gc
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from kvtier.errors import SetupError
from kvtier.lifeline import obey_parent
from kvtier.link import Link
from kvtier.logs import start_logging
from kvtier_workers import messages as m
from kvtier_workers.engine.core import Engine
from kvtier_workers.settings import WorkerSettings

if TYPE_CHECKING:
    from kvtier_workers.engine.runner import ModelRunner

_COPY_POLL_S = 0.0002
_IDLE_S = 0.5  # blocks expire without traffic too
_ANSWER_WAIT_S = 0.002  # the store's "nothing here" takes less, and missing it would cost a request a whole step


def serve(link: Link) -> None:
    from kvtier_workers.engine.setup import EngineSetup  # torch takes seconds; the lifeline must be up first

    (start,) = link.receive()
    try:
        setup = EngineSetup(WorkerSettings.model_validate_json(start.settings_json), Path(start.model_folder))
        link.send(setup.describe())
        (attach,) = link.receive()
        engine = setup.attach(start.host_fd, attach.host_slots)
    except SetupError as error:
        link.send(m.Failed(str(error)))
        return
    gc.collect()
    gc.freeze()  # else every full collection walks all of torch and transformers, in the middle of some step
    link.send(m.Ready(setup.meters.speeds()))
    _run(engine, setup.runner, link)


def _run(engine: Engine, runner: "ModelRunner", link: Link) -> None:
    wait_s = 0.0
    waited = False
    while not engine.stopped:
        for message in link.receive(wait_s):
            engine.handle(message, time.monotonic())
        batch = engine.plan(time.monotonic(), time.time())
        link.send(*engine.take_messages())
        if not batch:
            wait_s = _COPY_POLL_S if engine.transfers.copying else _IDLE_S
        elif engine.asking and not waited:
            wait_s, waited = _ANSWER_WAIT_S, True
        else:
            started_at = time.monotonic()
            engine.complete(batch, runner.run(batch), started_at, time.monotonic())
            link.send(*engine.take_messages())
            wait_s, waited = 0, False


if __name__ == "__main__":
    obey_parent()
    start_logging(f"{sys.argv[1]}/engine")
    with contextlib.suppress(EOFError):
        serve(Link(int(sys.argv[2]), m.ToEngine))
    os._exit(0)  # nothing is left to save, and unloading torch is slow
