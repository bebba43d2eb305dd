"""The cases that split-KV decode adds to the check against the reference."""

import torch

from kvtier_workers.attention.batch import Backend, DecodeTables, KvLayout, Span, StaticBackend
from kvtier_workers.attention.reference import reference_attention

# Decodes with several tiles in each split, with a few splits, and with one key; then a prefill.
_RANGES = ((4199, 4200), (128, 129), (0, 1), (20, 41))
_WINDOWS = (None, 150)
_SHARPNESS = 3  # with even weights, a long sequence would average to nearly zero and hide any error


def worst_decode_error(
    backend: Backend, static: StaticBackend, layout: KvLayout, heads: int, device: torch.device
) -> float:
    """The largest difference from the reference, for decodes before a prefill and for decodes before padding.

    The padding row's table names a block of NaN, and its output must be zero.
    """
    generator = torch.Generator().manual_seed(0)
    counts = [-(-end // layout.block_size) for _, end in _RANGES]
    slots = torch.randperm(sum(counts) + 1, generator=generator)
    *tables, unused = slots.split([*counts, 1])
    spans = [Span(*bounds, table.tolist()) for bounds, table in zip(_RANGES, tables, strict=True)]
    pool = torch.randn(len(slots), 2, *layout.block_shape[1:], generator=generator)
    pool[:, 0] = pool[unused] = torch.nan
    for span in spans:
        pool[span.slots[-1], :, :, :, (span.end - 1) % layout.block_size + 1 :] = torch.nan
    pool = pool.to(device, layout.dtype)

    decodes = len(spans) - 1
    starts = [*(sum(counts[:row]) for row in range(decodes)), sum(counts)]
    lengths = [*(span.end for span in spans[:decodes]), 0]
    padded = DecodeTables(slots.to(device, torch.int32), *torch.tensor([starts, lengths], device=device))
    tokens = sum(end - start for start, end in _RANGES)
    query = torch.randn(heads, tokens, layout.head_dim, generator=generator).to(pool).transpose(0, 1)
    errors = []
    for window in _WINDOWS:
        arguments = (1, _SHARPNESS * layout.head_dim**-0.5, window)
        expected = reference_attention(pool, spans, heads)(query, *arguments).float()
        errors.append((backend(pool, spans, heads)(query, *arguments) - expected).abs().max())
        expected[decodes] = 0
        alone = static(pool, padded, heads)(query[: decodes + 1], *arguments)
        errors.append((alone - expected[: decodes + 1]).abs().max())
    return float(torch.stack(errors).max())
