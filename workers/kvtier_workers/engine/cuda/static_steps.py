"""Steps of a few fixed shapes, which read and write the same memory each time and so can be replayed.

They hold decodes alone, or a short prefill too: the tail of a prompt after a hit, or a short prompt.
"""

import functools
from collections.abc import Callable

import torch

from kvtier_workers.attention.batch import Bucket, Span, StaticBackend
from kvtier_workers.attention.layer_groups import LayerGroups
from kvtier_workers.attention.plugin import Forward, GroupedStep
from kvtier_workers.engine.cuda.static_inputs import DeviceTables, StaticStep, TokenInputs
from kvtier_workers.engine.model.loading import Model

# capture(step) gives a function that repeats the step's work on the device. It may run the step while it captures.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

# Estimated for an 8B model on an H100: up to about 200 tokens a step is bound by reading the weights, so padding is
# nearly free, and beyond the last size the card takes longer over a step than the host takes to launch it.
_PREFILL_TOKENS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)


def bucket_sizes(max_rows: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, up to `max_rows`. Below 16 rows, padding costs next to nothing."""
    powers = [1 << shift for shift in range(max_rows.bit_length())]
    sizes = powers + [size * 3 // 2 for size in powers if size >= 16]
    return [*sorted(size for size in sizes if size < max_rows), max_rows]


def choose_buckets(max_rows: int, max_tokens: int) -> list[Bucket]:
    """Those for decodes alone, then those with prefill, each from small to large."""
    most = min(max_tokens, _PREFILL_TOKENS[-1])
    sizes = [size for size in _PREFILL_TOKENS if size < most] + [most] * (most > 1)
    decodes = [Bucket(rows, rows, prefill=False) for rows in bucket_sizes(max_rows)]
    return decodes + [Bucket(size, min(size, max_rows), prefill=True) for size in sizes]


def table_blocks(model: Model, groups: LayerGroups, tokens: int) -> list[int]:
    """The longest table of each group, in a step of so many tokens. A window's begins and ends within a block."""
    size = model.layout.block_size
    return [-(-model.context_tokens // size), *((window + tokens) // size + 2 for window in groups.windows)]


class StaticSteps:
    """Building it writes to slot 0, so the pool must hold nothing yet."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        forward: Forward,
        pool: torch.Tensor,
        backend: StaticBackend,
        buckets: list[Bucket],
        capture: Capture,
    ) -> None:
        self.buckets = buckets
        largest_first = sorted(buckets, reverse=True)  # so that the others fit in the memory that it has used
        tokens = largest_first[0].tokens
        groups, self._block_size = model.groups_in(pool), model.layout.block_size
        self._groups, lines = groups, max(bucket.spans for bucket in buckets)
        self._tables = [DeviceTables(lines, blocks, pool.device) for blocks in table_blocks(model, groups, tokens)]
        inputs = self._inputs = [TokenInputs(tokens, self._block_size, pool.device) for _ in self._tables]
        hidden = self._hidden = pool.new_zeros(tokens, model.network.config.hidden_size)
        attention = self._attention = {
            each: [backend(pool, tables.slots, each, model.heads) for tables in self._tables] for each in buckets
        }

        def run(bucket: Bucket) -> None:
            parts = zip(inputs, attention[bucket], strict=True)
            steps = [StaticStep(pool, own, bucket.tokens, attend) for own, attend in parts]
            hidden[: bucket.tokens] = forward(steps[0].token_ids, GroupedStep(groups, steps))

        self._kept = (pool, forward)  # a graph holds addresses, not references
        self._replays = {}
        for bucket in largest_first:
            self._load(bucket, pool.new_zeros(1, dtype=torch.int64), [groups.span(0, 1, [0])])
            self._replays[bucket] = capture(functools.partial(run, bucket))

    def takes(self, spans: list[Span]) -> bool:
        return self._bucket(spans) is not None

    @torch.inference_mode()
    def hidden(self, token_ids: torch.Tensor, spans: list[Span]) -> torch.Tensor:
        """The input of the output layer, [token, width]. The next call overwrites it. `token_ids` is on the device."""
        bucket = self._bucket(spans)
        assert bucket
        self._load(bucket, token_ids, spans)
        self._replays[bucket]()
        return self._hidden[: len(token_ids)]

    def _bucket(self, spans: list[Span]) -> Bucket | None:
        tokens = sum(span.end - span.start for span in spans)
        prefill = tokens > len(spans)
        fitting = (b for b in self.buckets if b.prefill == prefill and b.tokens >= tokens and b.spans >= len(spans))
        return next(fitting, None) if spans else None

    def _load(self, bucket: Bucket, token_ids: torch.Tensor, spans: list[Span]) -> None:
        parts = self._groups.split(spans, self._block_size), self._inputs, self._tables, self._attention[bucket]
        for own, inputs, tables, attention in zip(*parts, strict=True):
            inputs.load(token_ids, own)
            attention.load(own, tables.load(own))
