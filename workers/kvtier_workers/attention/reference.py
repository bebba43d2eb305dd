"""Attention by its definition, in float32: slow, and the standard that the backends are held to."""

import torch

from kvtier_workers.attention.batch import Attend, Backend, KvLayout, Sinks, Span

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def reference_attention(pool: torch.Tensor, spans: list[Span], heads: int) -> Attend:
    def one(
        query: torch.Tensor, span: Span, layer: int, scale: float, window: int | None, sinks: Sinks
    ) -> torch.Tensor:
        kv = pool[span.slots, layer].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : span.end].float()
        key, value = kv.repeat_interleave(heads // kv.shape[1], dim=1)
        scores = query.float().transpose(0, 1) @ key.transpose(1, 2) * scale
        positions = torch.arange(span.end, device=pool.device)
        distance = positions[span.start :, None] - positions
        hidden = (distance < 0) | (distance >= (window or span.end))
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.float()[:, None, None].expand(-1, len(query), 1)), -1)
        weights = scores.softmax(-1)[..., : span.end]
        return torch.matmul(weights, value).transpose(0, 1).to(query.dtype)

    def attend(query: torch.Tensor, layer: int, scale: float, window: int | None, sinks: Sinks = None) -> torch.Tensor:
        queries = query.split([span.end - span.start for span in spans])
        return torch.cat([one(q, span, layer, scale, window, sinks) for q, span in zip(queries, spans, strict=True)])

    return attend


def sample_sinks(heads: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """From one that outweighs thousands of keys to one that a single key outweighs."""
    return torch.linspace(12, -2, heads).to(device, dtype)


def worst_error(
    backend: Backend, layout: KvLayout, heads: int, device: torch.device, window: int | None, sinks: Sinks = None
) -> float:
    """The largest difference from the reference over prefill, prefill on a prefix, and decode, mixed and alone.

    Unused parts of the pool hold NaN, so a backend that reads past a sequence's end gets NaN.
    """
    generator = torch.Generator().manual_seed(0)
    ranges = [(0, 37), (75, 145), (130, 131), (0, 1), (63, 64)]
    counts = [-(-end // layout.block_size) for _, end in ranges]
    tables = torch.randperm(sum(counts) + 1, generator=generator)[1:].split(counts)
    spans = [Span(start, end, table.tolist()) for (start, end), table in zip(ranges, tables, strict=True)]
    pool = torch.full((sum(counts) + 1, 2, *layout.block_shape[1:]), torch.nan)
    for span in spans:
        positions = torch.arange(span.end)
        values = torch.randn(span.end, 2, layout.kv_heads, layout.head_dim, generator=generator)
        pool[torch.tensor(span.slots)[positions // layout.block_size], 1, :, :, positions % layout.block_size] = values
    pool = pool.to(device, layout.dtype)
    errors = []
    for batch in (spans, spans[2:]):
        tokens = sum(span.end - span.start for span in batch)
        query = torch.randn(heads, tokens, layout.head_dim, generator=generator).to(pool).transpose(0, 1)
        arguments = (query, 1, layout.head_dim**-0.5, window, sinks)
        expected = reference_attention(pool, batch, heads)(*arguments)
        errors.append((backend(pool, batch, heads)(*arguments).float() - expected.float()).abs().max())
    return float(torch.stack(errors).max())
