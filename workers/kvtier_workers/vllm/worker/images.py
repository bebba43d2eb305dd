"""The images of a worker's requests. One thread processes them, and tenants take turns on it, an image at a time."""

import contextlib
import functools
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from kvtier.core.keys import Key, pack_tokens, unpack_tokens
from kvtier.core.media import image_id
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import PurgeTarget
from kvtier.fairness.fair_threads import FairThreads
from kvtier.fairness.tenant_cache import CachePartition, TenantCache, partition_for
from kvtier_workers import messages as m
from kvtier_workers.vllm.worker.image_memory import ImageMemory
from kvtier_workers.vllm.worker.image_processor import ImageProcessor, ProcessedImage


class ExpansionDiffersError(Exception):
    """The router's keys are not those of this worker."""


class Images:
    def __init__(self, processor: ImageProcessor, cache_bytes: int, memory: ImageMemory) -> None:
        self.on_processed: Callable[[], None] = lambda: None
        self._memory = memory
        self._processor = processor
        self._thread = FairThreads("images", 1, per_tenant=1)  # processors are not written for several
        self._cache: TenantCache[ProcessedImage] = TenantCache(cache_bytes)
        self._purged_at = -math.inf

    async def expand(self, job: m.Expand) -> m.Expanded:
        try:
            processed = await self._process(job.images, job.scope, time.monotonic(), job.max_tokens, with_tensors=False)
            if (tokens := sum(image.tokens for image in processed)) > job.max_tokens:
                return m.Expanded(job.request_id, at_least_tokens=tokens)
            result = await self._apply(job.packed_tokens, job.images, job.scope, processed)
        except ValueError as error:
            return m.Expanded(job.request_id, problem=str(error))
        size_bytes = sum(image.size_bytes for image in processed)  # vLLM's core has a copy for each place
        return m.Expanded(job.request_id, pack_tokens(result["prompt_token_ids"]), _places(result), size_bytes)

    @contextlib.asynccontextmanager
    async def engine_input(self, submit: m.Submit, prompt: list[int]) -> AsyncIterator[Any]:
        """Its memory is leased until the block ends. `prompt` is expanded, and may end with the start of an answer."""
        async with self._memory.lease(submit.cache.caller, submit.processed_image_bytes):
            yield await self._engine_input(submit, prompt)

    def purge(self, target: PurgeTarget) -> None:
        """An image does not know its blocks, so a tenant that loses any block loses all its processed images."""
        self._purged_at = time.monotonic()
        tenants = {*target.tenants, *target.key_tenants, *(owner.tenant for owner in target.owners)}
        for tenant in [None] if target.everything else tenants:
            self._cache.clear(tenant)

    async def _engine_input(self, submit: m.Submit, prompt: list[int]) -> Any:
        cache = submit.cache
        root = Key(secrets.token_bytes(32)) if cache.mode == CacheMode.OFF else cache.root
        scope = m.ImageScope(root, cache.owner.tenant, cache.caller, cache.mode == CacheMode.ON, cache.policy.max_age_s)
        processed = await self._process(submit.images, scope, cache.arrived_at, math.inf, with_tensors=True)
        result = await self._apply(submit.unexpanded_tokens, submit.images, scope, processed)
        own, places = result["prompt_token_ids"], [(image.offset, image.length) for image in submit.images]
        if own != prompt[: len(own)] or _places(result) != places:
            raise ExpansionDiffersError
        return result | {"prompt_token_ids": prompt, "cache_salt": cache.root.hex()}

    async def _process(
        self,
        images: tuple[m.Image, ...],
        scope: m.ImageScope,
        arrived_at: float,
        max_tokens: float,
        *,
        with_tensors: bool,
    ) -> list[ProcessedImage]:
        """It stops early once they have more than `max_tokens`."""
        partition = partition_for(scope.max_age_s, scope.root, scope.owner, time.monotonic())
        done: dict[str, ProcessedImage] = {}
        processed, tokens = [], 0
        for number, image in enumerate(images, 1):
            name = image_id(scope.root, image.digest)
            if (found := done.get(name)) is None and (found := self._cache.get(partition, [name])[0]) is None:
                work = functools.partial(self._process_once, partition, name, image.data)
                try:
                    found = await self._thread.run(scope.caller, work)
                except ValueError as error:
                    raise ValueError(f"image {number} {error}") from None
                self.on_processed()
                if scope.keep and arrived_at > self._purged_at:
                    self._cache.put(partition, [(name, found)])
            done[name] = found if with_tensors else found.without_tensors()
            processed.append(done[name])
            if (tokens := tokens + found.tokens) > max_tokens:
                break
        return processed

    def _process_once(self, partition: CachePartition, name: str, data: bytes) -> ProcessedImage:
        """Another request of a burst may have done it while this one waited."""
        (found,) = self._cache.get(partition, [name])
        return self._processor.process(name, data) if found is None else found

    async def _apply(
        self, packed_tokens: bytes, images: tuple[m.Image, ...], scope: m.ImageScope, processed: list[ProcessedImage]
    ) -> Any:
        ids, files = [image_id(scope.root, image.digest) for image in images], [image.data for image in images]
        return await self._thread.run(
            scope.caller, lambda: self._processor.expand(unpack_tokens(packed_tokens), ids, processed, files)
        )


def _places(result: Any) -> list[tuple[int, int]]:
    return [(place.offset, place.length) for place in result["mm_placeholders"]["image"]]
