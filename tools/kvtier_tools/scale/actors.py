"""Starts actors, and ends all of them."""

import contextlib
import time
from typing import Any, Self

import ray

from kvtier.core.errors import SetupError
from kvtier_tools.bench.report import progress

_CPUS = 0.01  # so that a small machine holds many, and a head that offers no CPUs gets none
_PLACE_S = 1800.0  # nodes and runtime environments may have to be made first
NOTICE_S = 30.0  # between two lines about a wait
_ANSWER_S = 120.0
_END_S = 30.0


class Actors:
    """The actors of one run. Leaving kills them and waits until they are gone, as Ray does if this process dies."""

    def __init__(self, runtime_env: dict[str, Any]) -> None:
        self._runtime_env = runtime_env
        self._handles: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for handle in reversed(self._handles):
            ray.kill(handle)
        deadline = time.monotonic() + _END_S
        for handle in self._handles:
            with contextlib.suppress(ray.exceptions.RayError):
                while (left_s := deadline - time.monotonic()) > 0:
                    ray.get(handle.__ray_ready__.remote(), timeout=left_s)

    def start(self, kind: type, *arguments: object, gpus: float = 0) -> Any:
        options = {"num_cpus": _CPUS, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}
        remote: Any = ray.remote(kind)
        self._handles.append(remote.options(**options, runtime_env=self._runtime_env).remote(*arguments))
        return self._handles[-1]


def first_answers(calls: list[Any], what: str) -> list[Any]:
    """To the first calls of new actors, which wait until Ray has placed them."""
    deadline, waiting = time.monotonic() + _PLACE_S, calls
    while waiting:
        answered, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=NOTICE_S)
        ray.get(answered)
        if waiting:
            state = f"Ray has started {len(calls) - len(waiting)} of {len(calls)} {what}"
            if time.monotonic() > deadline:
                raise SetupError(f"{state} in {_PLACE_S:.0f} s; `ray status` shows what the others wait for")
            progress(state)
    return list(ray.get(calls))


def answers_of_living(calls: dict[str, Any]) -> dict[str, Any]:
    """Without those whose actor has died or hangs."""
    answers, deadline = {}, time.monotonic() + _ANSWER_S
    gone = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.GetTimeoutError)
    for name, call in calls.items():
        with contextlib.suppress(*gone):
            answers[name] = ray.get(call, timeout=max(0.0, deadline - time.monotonic()))
    return answers
