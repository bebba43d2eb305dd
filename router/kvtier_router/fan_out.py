"""Several answers for one call: `n` choices for each of a batch of prompts, merged into one stream of deltas.

The call counts once against the tenant's rate. Each answer that runs beside another takes a place under the limits on
concurrency, and where there is none, it waits for its turn.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator

import msgspec

from kvtier.runtime.refusal import Refusal
from kvtier_router.answers.delta import Delta
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Request
from kvtier_router.telemetry.record import RequestRecord
from kvtier_router.tenancy.tenants import Tenant

MAX_AT_ONCE = 16
_QUEUED_DELTAS = 64
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the choices of seed 1 are not those of seed 0


async def generate_choices(
    pipeline: Pipeline, tenant: Tenant, requests: list[Request], n: int, record: RequestRecord
) -> AsyncGenerator[Delta, None]:
    """A prompt's other choices start at the first one's first token, and so hit the blocks of its prefill."""
    placements = [pipeline.placement(tenant) for _ in requests]
    prefilled = [asyncio.Event() for _ in requests]
    waiting = iter(range(left := len(requests) * n))
    queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(_QUEUED_DELTAS)

    async def answer(index: int) -> None:
        prompt, number = divmod(index, n)
        if number:
            await prefilled[prompt].wait()
        request = _sibling(requests[prompt], number) if number else requests[prompt]
        with _recording(pipeline, record) if index else contextlib.nullcontext(record) as own:
            async with contextlib.aclosing(pipeline.generate(tenant, request, own, placements[prompt])) as deltas:
                async for delta in deltas:
                    delta.choice.index = index
                    await queue.put(delta)
                    prefilled[prompt].set()

    async def lane() -> None:
        try:
            for index in waiting:
                await answer(index)
        except Exception as error:
            await queue.put(error)

    with contextlib.ExitStack() as places:
        places.enter_context(pipeline.limits.running(tenant))
        extra_places: list[contextlib.ExitStack] = []
        with contextlib.suppress(Refusal):
            while 1 + len(extra_places) < min(left, MAX_AT_ONCE):
                place = places.enter_context(contextlib.ExitStack())
                place.enter_context(pipeline.limits.running(tenant))
                extra_places.append(place)
        lanes = [asyncio.create_task(lane()) for _ in range(1 + len(extra_places))]
        for task in lanes:
            task.add_done_callback(lambda _: extra_places.pop().close() if extra_places else None)
        try:
            while True:
                if isinstance(delta := await queue.get(), Exception):
                    raise delta
                if not (left := left - bool(delta.finish_reason)):
                    await asyncio.wait(lanes)
                    break
                yield delta
        finally:
            for task in lanes:
                task.cancel()
    yield delta


def _sibling(request: Request, number: int) -> Request:
    seed = (request.sampling.seed + number * _SEED_STRIDE) % 2**63
    return dataclasses.replace(
        request, sampling=msgspec.structs.replace(request.sampling, seed=seed, prompt_logprobs=False)
    )


@contextlib.contextmanager
def _recording(pipeline: Pipeline, first: RequestRecord) -> Iterator[RequestRecord]:
    with pipeline.recording(first.api, {"traceparent": first.traceparent, "tracestate": first.tracestate}) as record:
        try:
            yield record
        except Refusal as refusal:
            record.fail(refusal.code)
            raise
