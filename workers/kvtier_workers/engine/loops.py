"""The engine's loops. `run_steps` computes one step at a time.

`run_ahead` is for a device that computes by itself. It prepares each step while the device runs the one before.

    device   ─── pass 1 ───────────────────── sample 1 ─┬─ pass 2 ──────────────────────── sample 2 ─┬─ pass 3 ──
    thread   messages, copies │ plan 2, launch pass 2   │ read 1, send, launch sample 2 │ messages…  │ read 2, …

The pacer chooses when to launch, and may let a step end first.
"""

import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from kvtier.runtime.link import Link
from kvtier_workers import messages as m
from kvtier_workers.engine.core import Engine
from kvtier_workers.engine.sequence import Work

STEP_POLL_S = 0.00005  # no descriptor tells of a step's end
WATCH_S = 0.5  # then it only waits for the step: any message passes for a sign of life, and the device may hang


class DeviceStep(Protocol):
    """See `runner.LaunchedStep`."""

    def sample(self) -> None: ...

    def ready(self) -> bool: ...

    def read(self) -> list[m.SampledToken | m.SamplingError]: ...


_Step = TypeVar("_Step", bound=DeviceStep)


def run_steps(engine: Engine, step: Callable[[list[Work]], list[m.SampledToken | m.SamplingError]], link: Link) -> None:
    """Until the engine has stopped. `step` computes a batch."""
    wait_s: float | None = None
    while not engine.stopped:
        batch = _plan(engine, link.receive(wait_s or 0.0), link)
        if (wait_s := engine.wait_s(batch, time.monotonic())) is None:
            started_at = time.monotonic()
            engine.complete(batch, step(batch), started_at, time.monotonic())
            link.send(*engine.take_messages())


def run_ahead(engine: Engine, launch: Callable[[list[Work], _Step | None], _Step], link: Link) -> None:
    """Until the engine has stopped. `launch` queues a batch's pass, behind the step that draws its missing tokens."""
    step: _Step | None = None
    wait_s: float | None = None
    watch_until = 0.0
    while not engine.stopped:
        messages = _receive(link, step, wait_s or 0.0)
        if step and (step.ready() or time.monotonic() > watch_until):
            _complete(engine, step, link)
            step = None
        batch = _plan(engine, messages, link)
        if (wait_s := engine.wait_s(batch, time.monotonic())) is None:
            started_at = time.monotonic()
            previous, step = step, launch(batch, step)
            engine.launch(batch, started_at, time.monotonic())
            if previous:
                _complete(engine, previous, link)
            step.sample()
            watch_until = time.monotonic() + WATCH_S


def _plan(engine: Engine, messages: list[Any], link: Link) -> list[Work]:
    for message in messages:
        if isinstance(message, m.Ping):
            link.send(message)
        else:
            engine.handle(message, time.monotonic())
    batch = engine.plan(time.monotonic(), time.time())
    link.send(*engine.take_messages())
    return batch


def _receive(link: Link, step: DeviceStep | None, wait_s: float) -> list[Any]:
    """The messages that come before the time is up or the step has ended."""
    if not step:
        return link.receive(wait_s)
    until, messages = time.monotonic() + wait_s, link.receive(0.0)
    while not (messages or step.ready()) and (left_s := until - time.monotonic()) > 0:
        messages = link.receive(min(left_s, STEP_POLL_S))
    return messages


def _complete(engine: Engine, step: DeviceStep, link: Link) -> None:
    engine.complete_launched(step.read(), time.monotonic())
    link.send(*engine.take_messages())
