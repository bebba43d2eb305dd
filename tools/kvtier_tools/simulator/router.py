"""A router on simulated time: the real index, views and policy."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from kvtier.core.costs import Speeds
from kvtier.core.keys import Key
from kvtier_router.fleet.view import Prefill, WorkerView
from kvtier_router.index.index import Index
from kvtier_router.routing.policy import Choice, choose
from kvtier_tools.simulator.rules import choose_by_rule
from kvtier_tools.simulator.spec import FleetSpec


@dataclass(frozen=True, slots=True)
class Update:
    """As the Watch message."""

    sequence: int
    events: list[tuple[bytes, int]]
    load: list[tuple[str, Prefill]]
    speeds: Speeds


class Router:
    def __init__(self, number: int, spec: FleetSpec) -> None:
        self._prefix = f"{number}-"
        self._spec = spec
        self._index = Index()
        self._views: list[WorkerView] = []
        self._routed_at = 0.0
        self._serial = itertools.count()
        self._choose = choose if spec.policy == "kvtier" else functools.partial(choose_by_rule, spec.policy)

    def connect(self, name: str, max_running: int) -> Callable[[Update], None]:
        """A worker's name is also its address for peers."""
        spec = self._spec
        fetches = spec.peer_fetch and (spec.host_tokens or spec.disk_tokens)
        mirror, address = self._index.mirror(), name if fetches else ""
        pool_tokens = min(spec.max_prompt_tokens, spec.blocks(spec.device_tokens) * spec.block_size)
        view = WorkerView(name, pool_tokens, max_running, self._prefix, mirror, address, spec.paging.groups)
        self._views.append(view)
        return functools.partial(_apply, view)

    def route(self, keys: list[Key], prompt_tokens: int, now: float) -> tuple[str, Choice]:
        choice = self._choose(self._index, self._views, keys, prompt_tokens, self._spec.block_size)
        request_id = f"{self._prefix}{next(self._serial)}"
        now = self._routed_at = max(now, math.nextafter(self._routed_at, math.inf))  # a burst keeps its order
        points = choice.resume_points(prompt_tokens, self._spec.block_size)
        prefill = Prefill(choice.cached_tokens, prompt_tokens)
        choice.worker.begin(request_id, prefill, keys, choice.settled_blocks, now, points)
        return request_id, choice


def _apply(view: WorkerView, update: Update) -> None:
    for keys, tiers in update.events:
        view.mirror.apply(keys, tiers)
    view.update(update.sequence, update.load, update.speeds)
