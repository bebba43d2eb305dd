"""Makes vLLM's encoder cache, which keeps images' embeddings on the device, obey purges, ages and cache modes.

In a worker, each stay of an image in that cache has a name of its own. To drop it, we give that name out no more.
Once those that have it have ended, a step tells the ranks to free the tensor. vLLM's own record is left as it is:
nothing asks for it again, and it is evicted in its turn. That is why we wait for a request's end, and not for its
prefill's: after a preemption it would trust that record.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kvtier.core.blocks import Owner
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import PurgeTarget
from kvtier.fairness.tenant_cache import MAX_IDLE_S
from kvtier_workers.vllm.scheduler.request import RequestChain

_SWEEP_S = 1.0  # an idle worker is pinged as often


@dataclass(slots=True, eq=False)
class _Embedding:
    name: str
    key: tuple[Owner, str]  # with the image's id
    created_at: float
    used_at: float
    requests: int = 0
    is_on_device: bool = False


class EncoderCache:
    def __init__(self, max_age_s: Callable[[str], float]) -> None:
        self._max_age_s = max_age_s
        self._serial = itertools.count()
        self._by_name: dict[str, _Embedding] = {}  # those that are on the device, or that a request has
        self._listed: dict[tuple[Owner, str], _Embedding] = {}  # of those, the ones that a new request may use
        self._by_request: dict[str, list[_Embedding]] = {}  # one for each of its places
        self._to_free: list[str] = []
        self._freeing_step = self._reached_step = -1
        self._confirmations: list[tuple[int, object]] = []  # each with the step that it waits for
        self._next_step = 0
        self._sweep_at = -math.inf

    @property
    def needs_steps(self) -> bool:
        return self._awaited_step > self._reached_step

    @property
    def _awaited_step(self) -> int:
        return self._next_step if self._to_free else self._freeing_step

    def add(self, chain: RequestChain, now: float) -> None:
        """Before vLLM first schedules the request."""
        if features := chain.request.mm_features:
            ids = dict.fromkeys(feature.identifier for feature in features)
            held = {image_id: self._hold(chain, image_id, now) for image_id in ids}
            placed = self._by_request[chain.request_id] = [held[feature.identifier] for feature in features]
            _rename(chain.request, [embedding.name for embedding in placed])

    def remove(self, request: Any) -> None:
        if held := self._by_request.pop(request.request_id, None):
            del request.update_block_hashes  # else only the garbage collector could free the request's pixels
            for embedding in dict.fromkeys(held):
                embedding.requests -= 1
                self._review(embedding)

    def purge(self, target: PurgeTarget) -> None:
        """An image does not know its blocks, so a tenant that loses any block loses all its embeddings."""
        for embedding in [each for each in self._listed.values() if target.may_have(each.key[0])]:
            self._drop(embedding)

    def confirm_once_freed(self, confirmation: object) -> None:
        """`take_confirmations` gives it back when the ranks have freed all that can be freed now."""
        self._confirmations.append((self._awaited_step, confirmation))

    def take_confirmations(self) -> list[object]:
        due = [confirmation for step, confirmation in self._confirmations if step <= self._reached_step]
        del self._confirmations[: len(due)]
        return due

    def expire(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_S
            for embedding in [each for each in self._listed.values() if self._has_expired(each, now)]:
                self._drop(embedding)

    def plan(self, step: Any, number: int) -> None:
        """Follows what vLLM's step computes and evicts, and adds to what it frees."""
        for name in step.free_encoder_mm_hashes:
            if embedding := self._by_name.get(name):
                embedding.is_on_device = False
                self._review(embedding)
        for request_id, inputs in step.scheduled_encoder_inputs.items():
            for index in inputs if request_id in self._by_request else ():
                self._by_request[request_id][index].is_on_device = True
        if self._to_free:
            step.free_encoder_mm_hashes += self._to_free
            self._to_free, self._freeing_step = [], number
        self._next_step = number + 1

    def reach(self, step_number: int) -> None:
        """Every rank has begun that step. A rank frees tensors before it calls its connector."""
        self._reached_step = max(self._reached_step, step_number)

    def _hold(self, chain: RequestChain, image_id: str, now: float) -> _Embedding:
        key = chain.params.owner, image_id
        embedding = None if chain.params.mode == CacheMode.OFF else self._listed.get(key)
        if embedding and self._has_expired(embedding, now):
            self._drop(embedding)
            embedding = None
        if not embedding:
            name = f"{image_id}.{next(self._serial)}"
            embedding = self._by_name[name] = _Embedding(name, key, chain.params.arrived_at, now)
        if chain.writes:
            self._listed[key], embedding.used_at = embedding, now
        embedding.requests += 1
        return embedding

    def _has_expired(self, embedding: _Embedding, now: float) -> bool:
        owner, _ = embedding.key
        return now >= min(embedding.used_at + MAX_IDLE_S, embedding.created_at + self._max_age_s(owner.tenant))

    def _drop(self, embedding: _Embedding) -> None:
        del self._listed[embedding.key]
        self._review(embedding)

    def _review(self, embedding: _Embedding) -> None:
        is_listed = self._listed.get(embedding.key) is embedding
        if embedding.requests or (is_listed and embedding.is_on_device):
            return
        del self._by_name[embedding.name]
        if is_listed:
            del self._listed[embedding.key]
        elif embedding.is_on_device:
            self._to_free.append(embedding.name)


def _rename(request: Any, names: list[str]) -> None:
    """vLLM's block hashes take in an image's name too. They keep the old one, so that blocks stay hits."""
    hashed = [replace(feature, data=None) for feature in request.mm_features]
    request.mm_features = [
        replace(each, identifier=name) for each, name in zip(request.mm_features, names, strict=True)
    ]
    update = request.update_block_hashes

    def update_under_old_names() -> None:
        features, request.mm_features = request.mm_features, hashed
        update()
        request.mm_features = features

    request.update_block_hashes = update_under_old_names


@functools.cache
def reset_with_connector() -> None:
    """Without a worker, a reset of the connector takes the embeddings too. Call it in the process of vLLM's core."""
    from vllm.v1.engine.core import EngineCore

    reset = EngineCore.reset_prefix_cache

    @functools.wraps(reset)
    def reset_all(core: Any, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        done: bool = reset(core, reset_running_requests, reset_connector)
        if done and reset_connector:  # no request has blocks then, so none is in the middle of an image
            core.reset_encoder_cache()
        return done

    EngineCore.reset_prefix_cache = reset_all
