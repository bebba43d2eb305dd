"""The cases that splitting over keys adds to the check against the reference."""

import itertools

import torch

from kvtier_workers.attention.batch import Backend, Bucket, KvLayout, Sinks, Span, StaticBackend
from kvtier_workers.attention.reference import reference_attention

# Decodes with many splits, with one, and with one key. Then tails that are split, in a narrow tile and in wide ones,
# a prefill that is not, and a decode behind them.
_RANGES = ((4199, 4200), (128, 129), (0, 1), (700, 702), (2100, 2145), (20, 41), (300, 301))
_DECODES = 3
_PADDING = 2
_WINDOWS = (None, 150)
_SHARPNESS = 3  # with even weights, a long sequence would average to nearly zero and hide any error


def worst_split_error(
    backend: Backend, static: StaticBackend, layout: KvLayout, heads: int, device: torch.device, sinks: Sinks = None
) -> float:
    """The largest difference from the reference: for an eager step, and for padded ones with and without prefill.

    Whatever no span may read holds NaN, and the output for padding must be zero.
    """
    generator = torch.Generator().manual_seed(0)
    counts = [-(-end // layout.block_size) for _, end in _RANGES]
    slots = torch.randperm(sum(counts) + 1, generator=generator)
    unused, *tables = slots.split([1, *counts])
    table_starts = list(itertools.accumulate(counts[:-1], initial=1))
    spans = [Span(*bounds, table.tolist()) for bounds, table in zip(_RANGES, tables, strict=True)]
    pool = torch.full((len(slots), 2, *layout.block_shape[1:]), torch.nan, dtype=layout.dtype)
    pool[:, 1] = torch.randn(pool[:, 1].shape, generator=generator)
    pool[unused] = torch.nan
    for span in spans:
        pool[span.slots[-1], :, :, :, (span.end - 1) % layout.block_size + 1 :] = torch.nan
    pool, slots = pool.to(device), slots.to(device, torch.int32)

    tokens = sum(end - start for start, end in _RANGES)
    query = torch.randn(heads, tokens + _PADDING, layout.head_dim, generator=generator).to(pool).transpose(0, 1)
    errors = []
    for window in _WINDOWS:
        arguments = (1, _SHARPNESS * layout.head_dim**-0.5, window, sinks)
        expected = reference_attention(pool, spans, heads)(query[:tokens], *arguments).float()
        errors.append((backend(pool, spans, heads)(query[:tokens], *arguments) - expected).abs().max())
        for real, count in ((tokens, len(spans)), (_DECODES, _DECODES)):
            attention = static(pool, slots, Bucket(real + _PADDING, count, prefill=real > count), heads)
            attention.load(spans[:count], table_starts[:count])
            found = attention(query[: real + _PADDING], *arguments).float()
            errors += [(found[:real] - expected[:real]).abs().max(), found[real:].abs().max()]
    return float(torch.stack(errors).max())
