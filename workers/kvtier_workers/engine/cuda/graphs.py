"""Whether a worker replays graphs: each is captured and held to the eager path before any request relies on it."""

import logging
import math
import random
from typing import Any

import torch

from kvtier.core.errors import one_line
from kvtier.core.units import MIB
from kvtier_workers.attention.batch import Attend, Backend, Bucket, Span, StaticBackend
from kvtier_workers.attention.plugin import Forward, GroupedStep, by_token, paged_step
from kvtier_workers.attention.reference import TOLERANCE
from kvtier_workers.engine.cuda.static_steps import Capture, StaticSteps, choose_buckets, table_blocks
from kvtier_workers.engine.model.loading import Model

log = logging.getLogger(__name__)

_CHECKED_TOKENS = 1600  # enough for a tail to be split
# Allowances for what an eager step does not show: the capture stream's workspaces, and the driver's copy of a graph.
_STREAM_BYTES = 128 * MIB
_BYTES_PER_GRAPH_LAYER = MIB // 2


class _MismatchError(Exception):
    pass


def graph_bytes(model: Model, buckets: list[Bucket], largest_step_bytes: int) -> int:
    """The VRAM to leave for graphs. A step counts twice, since small buckets cannot reuse all that large ones took."""
    driver_bytes = len(buckets) * model.layout.layers * _BYTES_PER_GRAPH_LAYER
    line_blocks = sum(table_blocks(model, model.groups, max(buckets).tokens))
    table_bytes = max(bucket.spans for bucket in buckets) * line_blocks * torch.int32.itemsize
    output_bytes = max(buckets).tokens * int(model.network.config.hidden_size) * model.layout.dtype.itemsize
    return 2 * largest_step_bytes + table_bytes + output_bytes + driver_bytes + _STREAM_BYTES


def buckets_for(model: Model, blocks: int, max_rows: int, max_tokens: int) -> list[Bucket]:
    """None is larger than a pool with `blocks` for each group can fill: each span writes to a block of its own."""
    return choose_buckets(
        min(max_rows, blocks), min(max_tokens, model.context_tokens, blocks * model.layout.block_size)
    )


@torch.inference_mode()
def checked_graphs(
    model: Model,
    forward: Forward,
    pool: torch.Tensor,
    backends: tuple[Backend, StaticBackend],
    buckets: list[Bucket],
    capture: Capture,
) -> StaticSteps | None:
    """None, after one log line, if anything fails. It overwrites the pool."""
    try:
        graphs = StaticSteps(model, forward, pool, backends[1], buckets, capture)
        check = _Check(graphs, model, forward, pool, backends[0])
        for bucket in buckets:
            smaller = [each.tokens for each in buckets if each.prefill == bucket.prefill and each < bucket]
            check.bucket(bucket, fewest_tokens=max(smaller, default=int(bucket.prefill)) + 1)
        return graphs
    except _MismatchError as error:
        problem = str(error)
    except Exception as error:
        first = error.__context__ or error  # ending a broken capture raises again, and says less
        problem = f"{type(first).__name__}: {one_line(first)[:500]}"
    log.error("CUDA GRAPHS FAILED THEIR CHECK (%s). Running without them: right, but slower.", problem)
    return None


class _Check:
    def __init__(self, graphs: StaticSteps, model: Model, forward: Forward, pool: torch.Tensor, eager: Backend) -> None:
        self._graphs = graphs
        self._model = model
        self._forward = forward
        self._pool = pool
        self._groups = model.groups_in(pool)
        self._eager = eager
        self._draw = random.Random(0)
        self._generator = torch.Generator(pool.device).manual_seed(0)

    def bucket(self, bucket: Bucket, fewest_tokens: int) -> None:
        """Full, and with the most padding: in this order, tokens become padding after they have held a real slot."""
        pool = self._pool
        name = f"the graph for {bucket.tokens} {'tokens with prefill' if bucket.prefill else 'rows'}"
        spans = self._random_batch(bucket, fewest_tokens)
        ids = torch.randint(self._model.vocab_size, (bucket.tokens,), generator=self._generator, device=pool.device)
        for tokens in (bucket.tokens, fewest_tokens):
            real, rest = _cut(spans, tokens)
            step = self._eager_step(real, rest)
            expected = self._forward(ids, step)[:tokens].float()
            slots, offsets = torch.stack([own.slots for own in step.steps]), step.positions % pool.shape[4]
            by_token(pool)[:, slots, offsets] = torch.nan  # else the eager step's KV would hide a missing write
            found = self._graphs.hidden(ids[:tokens], real)
            error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
            if not error <= TOLERANCE[pool.dtype]:
                raise _MismatchError(f"{name} differs from an eager step by {error:.3g}, above {TOLERANCE[pool.dtype]}")
            if not by_token(pool)[-1, slots[:, tokens:], offsets[tokens:]].isnan().all():
                raise _MismatchError(f"{name} wrote to a block outside its batch")

    def _random_batch(self, bucket: Bucket, fewest_tokens: int) -> list[Span]:
        """Decodes of many lengths, then a tail. All read one prefix's slots, and write to slots of their own."""
        block_size, context_tokens = self._pool.shape[4], self._model.context_tokens
        blocks = len(self._pool) // len(self._groups)  # each group has a part of the pool
        decodes = bucket.tokens
        if bucket.prefill:
            decodes = min(bucket.spans - 1, (fewest_tokens - 1) // 2, blocks - math.ceil(bucket.tokens / block_size))
        tail_tokens = bucket.tokens - decodes
        own = range(decodes, decodes + math.ceil(tail_tokens / block_size))
        prefix = range(own.stop, min(own.stop + _CHECKED_TOKENS // block_size, blocks))
        for part in self._pool.split(blocks):
            part[: prefix.stop].normal_(generator=self._generator)
        positions = [self._draw.randrange(min((len(prefix) + 1) * block_size, context_tokens)) for _ in range(decodes)]
        spans = [Span(at, at + 1, [*self._draw.sample(prefix, at // block_size), i]) for i, at in enumerate(positions)]
        if tail_tokens:
            table = [*prefix[: max(context_tokens // block_size - len(own), 0)], *own]
            end = min(len(table) * block_size, context_tokens)
            spans.append(Span(end - tail_tokens, end, table))
        return [self._groups.span(span.start, span.end, span.slots, stride=blocks) for span in spans]

    def _eager_step(self, real: list[Span], rest: list[Span]) -> GroupedStep:
        """It has a full bucket's matrix products, and the real spans' attention. So it rounds as the graph does."""

        def backend(pool: torch.Tensor, spans: list[Span], heads: int) -> Attend:
            parts = [part for part in (spans[: len(real)], spans[len(real) :]) if part]
            attends = [self._eager(pool, part, heads) for part in parts]

            def attend(query: torch.Tensor, *options: Any) -> torch.Tensor:
                queries = query.split([sum(span.end - span.start for span in part) for part in parts])
                return torch.cat([each(q, *options) for each, q in zip(attends, queries, strict=True)])

            return attend

        return paged_step(self._pool, self._groups, real + rest, self._model.heads, backend)


def _cut(spans: list[Span], tokens: int) -> tuple[list[Span], list[Span]]:
    """The batch's first `tokens`, and the others."""
    first, others = [], []
    for span in spans:
        middle = min(span.start + tokens, span.end)
        tokens -= middle - span.start
        first += [span._replace(end=middle)] * (middle > span.start)
        others += [span._replace(start=middle)] * (middle < span.end)
    return first, others
