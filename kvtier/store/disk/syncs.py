"""Waiting until the disk process has committed what it was sent."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from kvtier.core.steps import Steps
from kvtier.disk_process import messages as m


@dataclass(slots=True)
class _Waiting:
    environments: set[int]
    problem: str | None = None


class Syncs:
    def __init__(self, send: Callable[[m.Sync], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._waits: dict[int, _Waiting] = {}

    def wait(self, environments: set[int], *, erase: bool) -> Steps[str | None]:
        """Returns why some change may not be committed."""
        sync_id = next(self._ids)
        waiting = self._waits[sync_id] = _Waiting(environments.copy())
        for environment in environments:
            self._send(m.Sync(environment, sync_id, erase))
        try:
            while waiting.environments:
                yield True
        finally:
            del self._waits[sync_id]
        return waiting.problem

    def hear(self, synced: m.Synced) -> None:
        if waiting := self._waits.get(synced.sync_id):
            waiting.environments.discard(synced.environment)
            if not synced.ok:
                waiting.problem = f"disk environment {synced.environment} cannot be written"

    def give_up(self) -> None:
        for waiting in self._waits.values():
            waiting.environments, waiting.problem = set(), "the disk process hung or crashed, and is restarting"
