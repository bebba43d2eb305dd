"""Decode steps of a few fixed shapes, which read and write the same memory each time and so can be replayed."""

import bisect
import functools
from collections.abc import Callable

import torch

from kvtier_workers.attention.batch import Span, StaticBackend
from kvtier_workers.attention.plugin import hidden_states
from kvtier_workers.engine.decode_inputs import DecodeInputs, StaticStep
from kvtier_workers.engine.model import Model

# capture(step) gives a function that repeats the step's work on the device. It may run the step while it captures.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


def bucket_sizes(max_rows: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, up to `max_rows`. Below 16 rows, padding costs next to nothing."""
    powers = [1 << shift for shift in range(max_rows.bit_length())]
    sizes = powers + [size * 3 // 2 for size in powers if size >= 16]
    return [*sorted(size for size in sizes if size < max_rows), max_rows]


def table_blocks(model: Model) -> int:
    return -(-model.context_tokens // model.layout.block_size)


class StaticDecode:
    """Building it writes to slot 0, so the pool must hold nothing yet."""

    @torch.inference_mode()
    def __init__(
        self, model: Model, pool: torch.Tensor, backend: StaticBackend, max_rows: int, capture: Capture
    ) -> None:
        self.buckets = bucket_sizes(max_rows)
        inputs = self._inputs = DecodeInputs(max_rows, table_blocks(model), model.layout.block_size, pool.device)
        hidden = self._hidden = pool.new_zeros(max_rows, model.network.config.hidden_size)

        def run(rows: int) -> None:
            step = StaticStep(pool, inputs, rows, model.heads, backend)
            hidden[:rows] = hidden_states(model.network, step.token_ids, step)

        self._pool = pool  # a graph holds addresses, not references
        inputs.load([0], [Span(0, 1, [0])])
        # The largest goes first, so that the others fit in the memory that it has used.
        self._replays = {rows: capture(functools.partial(run, rows)) for rows in reversed(self.buckets)}

    def takes(self, spans: list[Span]) -> bool:
        return 0 < len(spans) <= self.buckets[-1] and all(span.end - span.start == 1 for span in spans)

    @torch.inference_mode()
    def hidden(self, token_ids: torch.Tensor | list[int], spans: list[Span]) -> torch.Tensor:
        """The input of the output layer, [token, width]. The next call overwrites it. `token_ids` is on the device."""
        self._inputs.load([0] * len(spans), spans)
        self._inputs.fields[0, : len(spans)] = torch.as_tensor(token_ids)
        self._replays[self.buckets[bisect.bisect_left(self.buckets, len(spans))]]()
        return self._hidden[: len(spans)]
