"""Why no worker holds a block. What Watch has told comes first, then the owner's earlier prompts."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from kvtier.core.blocks import RemovalCause
from kvtier.core.keys import TOKEN_BYTES, Key, block_keys
from kvtier.core.modes import CacheMode
from kvtier_router.explain import chat_parts
from kvtier_router.explain.namespaces import Namespaces
from kvtier_router.explain.prompt_digests import PromptDigests, Shelf
from kvtier_router.explain.reasons import Finding, Why
from kvtier_router.explain.sketch import STRIDE_TOKENS, Sketch
from kvtier_router.fleet.view import WorkerView
from kvtier_router.index.removals import Departure, Past, RemovalHistory
from kvtier_router.request import Chat
from kvtier_router.routing.request_state import PreparedRequest
from kvtier_router.text.key_cache import KeyCache

MIN_WINDOW_S = 300.0  # of complete history, without which a block that is not in it may still have been cached

_BY_CAUSE: dict[RemovalCause | None, Why] = {
    RemovalCause.EVICTED: Why.EVICTED,
    RemovalCause.EXPIRED: Why.EXPIRED,
    RemovalCause.PURGED: Why.PURGED,
    RemovalCause.FAILED: Why.UNREADABLE,
}


@dataclass(frozen=True, slots=True, repr=False)
class Gap:
    """No worker holds keys[depth]. The holders have all blocks before it."""

    job: PreparedRequest
    keys: list[Key]
    depth: int
    holders: Collection[WorkerView]
    fleet: Collection[WorkerView]

    def sketch(self) -> Sketch:
        return Sketch(self.job, self.keys, self.depth)


class MissClassifier:
    def __init__(self, history: RemovalHistory, keys: KeyCache) -> None:
        self.marks = PromptDigests()
        self.namespaces = Namespaces()
        self._history = history
        self._keys = keys

    def shelf(self, job: PreparedRequest) -> Shelf:
        """A request that may leave nothing in the router sees nothing either, or it could probe without end."""
        return self.marks.of(job.tenant.owner) if job.owner.scope else Shelf(0.0)

    def gap(self, gap: Gap, now: float) -> Finding:
        """Call it when the request is routed, before its own blocks are announced."""
        past = self._history.past(gap.keys[gap.depth])
        return _told(past, now) or self._elsewhere(gap, now) or Finding(self._compared(gap, now))

    def unannounced(self, key: Key, now: float) -> Finding:
        """No worker had announced the block, but the hit did not end where the index said."""
        return _told(self._history.past(key), now) or Finding(Why.NEW)

    def vanished(self, key: Key, routed_s: float, now: float) -> Finding:
        """The index had the block, and the worker did not. An earlier departure says nothing about that."""
        latest = self._history.past(key).latest
        return _departed(latest, now) if latest and latest.at_s + 1 > routed_s else Finding(Why.STALE)

    def served(self, gap: Gap, missed: bool, now: float) -> None:
        """Only now does a prompt count as an earlier one, so that a refused request is judged alike when retried."""
        job = gap.job
        if job.cache_mode == CacheMode.ON:
            self.namespaces.use(job, now)
        sketch, shelf = gap.sketch(), self.shelf(job)
        marks = [*sketch.openings()]
        if missed:
            branches = sketch.branches()
            marks += [*sketch.repeats(), *sketch.ending(), *branches[: sum(map(shelf.__contains__, branches)) + 1]]
        if isinstance(chat := job.request.prompt, Chat):
            marks += [sketch.part(chat, place) for place in chat_parts.landmarks(chat)]
        self._mark(job, marks, now)

    def _elsewhere(self, gap: Gap, now: float) -> Finding | None:
        """Whether the block is or was cached under another model or generation."""
        job, size = gap.job, gap.job.model.block_size

        def known(key: Key) -> bool:
            return bool(self._history.past(key).latest) or any(view.mirror.tiers_of(key) for view in gap.fleet)

        for other in self.namespaces.others(job, now):
            if known(*block_keys(other.root, job.packed_tokens[: size * TOKEN_BYTES], size)):
                tokens = job.packed_tokens[: (gap.depth + 1) * size * TOKEN_BYTES]
                if known(key := self._keys.block_keys(job.owner, other.root, tokens, size)[-1]):
                    latest = self._history.past(key).latest
                    if other.why == Why.OTHER_GENERATION and latest and latest.cause == RemovalCause.PURGED:
                        return _departed(latest, now)
                    return Finding(other.why, now - other.at_s)
        return None

    def _compared(self, gap: Gap, now: float) -> Why:
        sketch, shelf = gap.sketch(), self.shelf(gap.job)
        if shelf.has_any(sketch.repeats()):
            return Why.FORGOTTEN
        if not gap.depth:
            rejoins = self._rejoins(gap.job, sketch, now)
            anywhere, under_salt, here = map(shelf.__contains__, sketch.openings())
            if anywhere and not here:
                return Why.OTHER_MODEL if under_salt else Why.OTHER_SALT
            return Why.REJOINED if rejoins else Why.NEW
        branches = sum(map(shelf.__contains__, sketch.branches()))
        continued = any(view.continues(gap.keys, gap.depth) for view in gap.holders)
        if not (branches or (continued and sketch.ended_here() not in shelf)):
            return Why.NEW
        if self._rejoins(gap.job, sketch, now) or shelf.has_any(sketch.ending()):
            return Why.REJOINED
        chat = gap.job.request.prompt
        new_head = isinstance(chat, Chat) and any(sketch.part(chat, at) not in shelf for at in chat_parts.head(chat))
        return Why.NEW if branches == len(sketch.branches()) and not new_head else Why.DIVERGED

    def _rejoins(self, job: PreparedRequest, sketch: Sketch, now: float) -> bool:
        """Whether an earlier prompt went on otherwise from the same block, and soon had the same text as this one.

        Every run is looked up, so few need to be kept. They are kept at once, for the others of a burst.
        """
        runs, shelf = sketch.runs(), self.shelf(job)
        rejoins = (tried := sketch.tried()) not in shelf and shelf.has_any(runs)
        self._mark(job, [*runs[::STRIDE_TOKENS], tried], now)
        return rejoins

    def _mark(self, job: PreparedRequest, marks: list[int], now: float) -> None:
        if job.owner.scope:
            self.marks.add(job.tenant.owner, marks, job.tenant.policy.max_age_s or math.inf, now)


def _told(past: Past, now: float) -> Finding | None:
    """None only if it is sure that no worker has had the block of late."""
    if past.latest:
        return _departed(past.latest, now)
    return Finding(Why.FORGOTTEN) if now - past.sure_since_s < MIN_WINDOW_S else None


def _departed(departure: Departure, now: float) -> Finding:
    why = Why.WORKER_LOST if departure.with_worker else _BY_CAUSE.get(departure.cause, Why.FORGOTTEN)
    return Finding(why, now - departure.at_s)
