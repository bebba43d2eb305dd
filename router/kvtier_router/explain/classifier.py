"""Finds out why no worker holds a block: from the removal history, other namespaces, or the owner's earlier prompts."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from kvtier.core.blocks import RemovalCause
from kvtier.core.groups import leaf_key
from kvtier.core.keys import TOKEN_BYTES, Key, block_keys
from kvtier.core.media import image_extras
from kvtier.core.modes import CacheMode
from kvtier.core.watch_digest import WORD
from kvtier_router.explain import chat_parts
from kvtier_router.explain.namespaces import RecentNamespaces
from kvtier_router.explain.prompt_digests import OwnerDigests, PromptDigests
from kvtier_router.explain.reasons import Diagnosis, MissCause
from kvtier_router.explain.sketch import STRIDE_TOKENS, PromptSketch
from kvtier_router.fleet.view import WorkerView
from kvtier_router.index.removals import BlockHistory, Removal, RemovalHistory
from kvtier_router.index.resuming import leaf_words
from kvtier_router.request import Chat
from kvtier_router.routing.request_state import PreparedRequest
from kvtier_router.text.key_cache import KeyCache

MIN_WINDOW_S = 300.0  # with less complete history than this, a block that is not in it is not called new
_SEARCHED_LEAVES = 16_384

_BY_CAUSE: dict[RemovalCause | None, MissCause] = {
    RemovalCause.EVICTED: MissCause.EVICTED,
    RemovalCause.EXPIRED: MissCause.EXPIRED,
    RemovalCause.PURGED: MissCause.PURGED,
    RemovalCause.FAILED: MissCause.UNREADABLE,
}


@dataclass(frozen=True, slots=True, repr=False)
class FirstMiss:
    """A prompt's first block that no worker holds, keys[depth]. The `holders` have all blocks before it."""

    prepared: PreparedRequest
    keys: list[Key]
    depth: int
    holders: Collection[WorkerView]
    fleet: Collection[WorkerView]

    def sketch(self) -> PromptSketch:
        return PromptSketch(self.prepared, self.keys, self.depth)


class MissClassifier:
    def __init__(self, history: RemovalHistory, keys: KeyCache) -> None:
        self.digests = PromptDigests()
        self.namespaces = RecentNamespaces()
        self._history = history
        self._keys = keys

    def digests_of(self, prepared: PreparedRequest) -> OwnerDigests:
        """Empty for a request that may store nothing, or it could probe earlier prompts without leaving a trace."""
        return self.digests.of(prepared.tenant.owner) if prepared.partition.is_writable else OwnerDigests(0.0)

    def classify(self, miss: FirstMiss, now: float) -> Diagnosis:
        """Call it when the request is routed, before its own blocks are announced."""
        history = self._history.lookup(miss.keys[miss.depth])
        known = _from_history(history, now) or self._from_other_namespaces(miss, now)
        return known or Diagnosis(self._from_earlier_prompts(miss, now))

    def unannounced(self, key: Key, now: float) -> Diagnosis:
        """No worker had announced the block, but the hit did not end where the index said."""
        return _from_history(self._history.lookup(key), now) or Diagnosis(MissCause.NEW)

    def vanished(self, key: Key, routed_at: float, now: float) -> Diagnosis:
        """The index had the block, and the worker did not. Only a removal since routing can explain that."""
        latest = self._history.lookup(key).latest
        return _from_removal(latest, now) if latest and latest.at + 1 > routed_at else Diagnosis(MissCause.STALE)

    def without_snapshot(self, keys: list[Key], start: int, end: int, group_count: int, now: float) -> Diagnosis:
        """The KV of keys[start:end] was there, and no point to resume from. The deepest one that has left says why."""
        start = max(start, end - _SEARCHED_LEAVES // group_count)
        removed = self._history.has_any(leaf_words(keys[start:end], group_count).view(WORD))
        depths, groups = removed.T.nonzero()
        depth, group = (start + int(depths[-1]), int(groups[-1]) + 1) if len(depths) else (end - 1, 1)
        if not (latest := self._history.lookup(leaf_key(keys[depth], group)).latest):
            return Diagnosis(MissCause.SNAPSHOT_NOT_KEPT)
        if latest.cause == RemovalCause.EVICTED:
            return Diagnosis(MissCause.SNAPSHOT_EVICTED, now - latest.at)
        return _from_removal(latest, now)

    def served(self, miss: FirstMiss, missed: bool, now: float) -> None:
        """Remember the prompt. That waits for its first token, so a refused request's retry gets the same reason."""
        prepared = miss.prepared
        if prepared.cache_mode == CacheMode.ON:
            self.namespaces.use(prepared, now)
        sketch, seen = miss.sketch(), self.digests_of(prepared)
        digests = [*sketch.openings()]
        if missed:
            branches = sketch.branches()
            digests += [*sketch.repeats(), *sketch.ending(), *branches[: sum(map(seen.__contains__, branches)) + 1]]
        if isinstance(chat := prepared.request.prompt, Chat):
            digests += [sketch.part(chat, position) for position in chat_parts.landmarks(chat)]
        self._remember(prepared, digests, now)

    def _from_other_namespaces(self, miss: FirstMiss, now: float) -> Diagnosis | None:
        """Whether the block is or was cached under another model or generation."""
        prepared, size = miss.prepared, miss.prepared.model.block_size

        ahead, images = prepared.model.lookahead_tokens, prepared.placed_images

        def known(key: Key) -> bool:
            return bool(self._history.lookup(key).latest) or any(view.mirror.tiers_of(key) for view in miss.fleet)

        for other in self.namespaces.others(prepared, now):
            first = prepared.packed_tokens[: (size + ahead) * TOKEN_BYTES]
            extras = image_extras(other.root, [image for image in images if image.offset < size + ahead], size, ahead)
            if known(*block_keys(other.root, first, size, extras, ahead)):
                tokens = prepared.packed_tokens[: ((miss.depth + 1) * size + ahead) * TOKEN_BYTES]
                keys = self._keys.block_keys(prepared.partition, other.root, tokens, size, ahead, images)
                if known(key := keys[-1]):
                    latest = self._history.lookup(key).latest
                    if other.cause == MissCause.OTHER_GENERATION and latest and latest.cause == RemovalCause.PURGED:
                        return _from_removal(latest, now)
                    return Diagnosis(other.cause, now - other.at)
        return None

    def _from_earlier_prompts(self, miss: FirstMiss, now: float) -> MissCause:
        sketch, seen = miss.sketch(), self.digests_of(miss.prepared)
        if seen.has_any(sketch.repeats()):
            return MissCause.FORGOTTEN
        if not miss.depth:
            rejoins = self._rejoins(miss.prepared, sketch, now)
            under_salt, here = map(seen.__contains__, sketch.openings())
            if under_salt and not here:
                return MissCause.OTHER_MODEL
            return MissCause.REJOINED if rejoins else MissCause.NEW
        branches = sum(map(seen.__contains__, sketch.branches()))
        continued = any(view.continues(miss.keys, miss.depth) for view in miss.holders)
        if not (branches or (continued and sketch.ended_here() not in seen)):
            return MissCause.NEW
        if self._rejoins(miss.prepared, sketch, now) or seen.has_any(sketch.ending()):
            return MissCause.REJOINED
        chat = miss.prepared.request.prompt
        new_head = isinstance(chat, Chat) and any(sketch.part(chat, at) not in seen for at in chat_parts.head(chat))
        return MissCause.NEW if branches == len(sketch.branches()) and not new_head else MissCause.DIVERGED

    def _rejoins(self, prepared: PreparedRequest, sketch: PromptSketch, now: float) -> bool:
        """Whether an earlier prompt differed from this one in the missing block, but had the same text soon after.

        Every run is looked up, so only a sample is kept. It is kept at once, for the other requests of a burst.
        """
        runs, seen = sketch.runs(), self.digests_of(prepared)
        rejoins = (tried := sketch.tried()) not in seen and seen.has_any(runs)
        self._remember(prepared, [*runs[::STRIDE_TOKENS], tried], now)
        return rejoins

    def _remember(self, prepared: PreparedRequest, digests: list[int], now: float) -> None:
        if prepared.partition.is_writable:
            self.digests.add(prepared.tenant.owner, digests, prepared.tenant.policy.max_age_s or math.inf, now)


def _from_history(history: BlockHistory, now: float) -> Diagnosis | None:
    """None only if the history proves that no worker has held the block recently."""
    if history.latest:
        return _from_removal(history.latest, now)
    return Diagnosis(MissCause.FORGOTTEN) if now - history.complete_since < MIN_WINDOW_S else None


def _from_removal(removal: Removal, now: float) -> Diagnosis:
    cause = MissCause.WORKER_LOST if removal.with_worker else _BY_CAUSE.get(removal.cause, MissCause.FORGOTTEN)
    return Diagnosis(cause, now - removal.at)
