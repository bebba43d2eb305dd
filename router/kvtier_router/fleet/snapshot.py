"""A snapshot of the fleet, in groups of sibling workers, and the choice of a group for a conversation.

A worker whose session has ended is remembered for a while, so that requests wait for its model and get no 404.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import xxhash

from kvtier_router.fleet.connection import Connection, ServedModel, WorkerSession
from kvtier_router.fleet.view import WorkerView
from kvtier_router.request import Request
from kvtier_router.text.tokenizing import ModelTokenizer

REMEMBER_S = 60.0


@dataclass(slots=True)
class WorkerGroup:
    """Workers that can continue each other's answers."""

    model: ServedModel
    tokenizer: ModelTokenizer
    device_tokens: int = 0  # of the largest pool, remembered workers included
    had_siblings_at: float = -math.inf  # when it last had several workers at once; infinite while it has
    ready: list[WorkerView] = field(default_factory=list)
    stalled: list[WorkerView] = field(default_factory=list)
    draining: list[WorkerView] = field(default_factory=list)
    connections: list[Connection] = field(default_factory=list)  # of all three

    @property
    def views(self) -> list[WorkerView]:
        return self.ready + self.stalled + self.draining


@dataclass(frozen=True, slots=True)
class _KnownWorker:
    """What is remembered of a session. Its view, with the blocks, is not."""

    models: dict[str, ServedModel]
    tokenizer: ModelTokenizer
    device_tokens: int


class FleetSnapshot:
    """An immutable snapshot of the fleet, which threads may read. Workers go by address, which outlasts a session."""

    def __init__(
        self, sessions: Mapping[str, WorkerSession], stall_s: float, before: "FleetSnapshot | None", now: float
    ) -> None:
        self.sessions = sessions
        self.addresses = {session.view: address for address, session in sessions.items()}
        self.stalled = {view for view in self.addresses if view.stalled_s > stall_s}
        self._known: dict[str, tuple[_KnownWorker, float]] = {
            address: (worker, min(until, now + REMEMBER_S))
            for address, (worker, until) in (before._known.items() if before else ())
            if until > now
        }
        for address, session in sessions.items():
            self._known[address] = _KnownWorker(session.models, session.tokenizer, session.view.device_tokens), math.inf
        self.expires_at = min((until for _, until in self._known.values()), default=math.inf)
        self.groups: dict[str, list[WorkerGroup]] = {}  # by the model's name
        earlier = {g.model: g.had_siblings_at for groups in before.groups.values() for g in groups} if before else {}
        for group in self._grouped():
            group.had_siblings_at = math.inf if len(group.views) > 1 else min(earlier.get(group.model, -math.inf), now)
            self.groups.setdefault(group.model.name, []).append(group)

    def names(self, *, adapters: bool = True) -> list[str]:
        """Of the models that take requests, or if there are none, of those that did."""
        known = [g for groups in self.groups.values() for g in groups if adapters or not g.model.adapter_digest]
        return sorted({group.model.name for group in [g for g in known if g.ready or g.stalled] or known})

    def _grouped(self) -> list[WorkerGroup]:
        groups: dict[ServedModel, WorkerGroup] = {}
        for address, (worker, _) in self._known.items():
            for model in worker.models.values():
                group = groups.setdefault(model, WorkerGroup(model, worker.tokenizer))
                group.device_tokens = max(group.device_tokens, worker.device_tokens)
                if session := self.sessions.get(address):
                    if session.connection:
                        group.connections.append(session.connection)
                    if session.view.draining:
                        group.draining.append(session.view)
                    else:
                        (group.stalled if session.view in self.stalled else group.ready).append(session.view)
        return list(groups.values())


def ranked(groups: list[WorkerGroup], request: Request) -> list[WorkerGroup]:
    """Each group comes first for a share of conversations that is its share of the ready workers.

    This is weighted rendezvous hashing: routers agree, and a group that grows only gains conversations.
    """
    if len(groups) < 2:
        return groups
    if request.images:  # during a move from one engine to the other, only some can serve it
        groups = [group for group in groups if group.tokenizer.max_images] or groups
    seed = xxhash.xxh3_64_intdigest(request.conversation.encode(errors="replace"))

    def distance(group: WorkerGroup) -> tuple[bool, bool, float]:
        uniform = (xxhash.xxh3_64_intdigest(repr(group.model).encode(), seed) + 1) / 2**64
        return not group.ready, not group.stalled and not group.ready, -math.log(uniform) / (len(group.ready) or 1)

    return sorted(groups, key=distance)
