"""Attention through torch's fused kernels, on a gathered copy of each sequence's KV.

This is the fallback for the compiled and Triton kernels. Sequences are never padded together, so nothing that one
request left in the pool, not even a NaN, can reach another.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from kvtier_workers.attention.batch import Attend, Sinks, Span
from kvtier_workers.attention.upload import upload

# The kernel behind scaled_dot_product_attention on CPU. It also returns the log-sum-exp, which lets parts be merged.
_flash_cpu: Callable[..., tuple[torch.Tensor, torch.Tensor]] = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
)

_FEW_TOKENS = 64  # up to here, one masked call costs less than two calls and a merge
# Masks grow with the context, and on CUDA the pool has taken nearly all the memory. These bound them.
_SLICE_TOKENS = 512
_KEPT_MASK_ELEMENTS = 1 << 22
_SINK_DIMS = 8  # the fused kernels want a head size that is a multiple of this


class _Sequence:
    """One span in one step. Indexes and masks are built once and serve every layer."""

    def __init__(self, pool: torch.Tensor, span: Span) -> None:
        _, self._layers, _, self._kv_heads, self._block_size, self._head_dim = pool.shape
        self._span = span
        self._device = pool.device
        self._rows: dict[int, torch.Tensor] = {}
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def attend(
        self, query: torch.Tensor, pages: torch.Tensor, scale: float, window: int | None, sinks: Sinks
    ) -> torch.Tensor:
        first = max(0, self._span.start + 1 - window) if window else 0
        key, value = self._gather(pages, first)
        if sinks is None:
            return self._attend(query, key, value, first, scale, window)
        widened = _with_sink_key(query, key, value, sinks.float() / scale)
        return self._attend(*widened, first, scale, window)[..., : self._head_dim]

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, first: int, scale: float, window: int | None
    ) -> torch.Tensor:
        """The keys end with those of tokens [first, end). Every query sees any that come before those."""
        end, (tokens, _, dim), keys = self._span.end, query.shape, key.shape[2]
        if tokens == 1:
            folded = query.reshape(1, self._kv_heads, -1, dim)
            return scaled_dot_product_attention(folded, key, value, scale=scale).reshape(query.shape)
        grouped = query.view(tokens, self._kv_heads, -1, dim).permute(1, 2, 0, 3)
        if tokens <= _FEW_TOKENS:
            mask = self._mask(query, first, keys, window, copies=grouped.shape[1])
            output = scaled_dot_product_attention(_fold(grouped), key, value, mask, scale=scale).reshape(grouped.shape)
        elif query.is_cpu and not (window and end > window):
            output = self._prefix_and_diagonal(grouped, key, value, scale)
        else:
            mask = self._mask(query, first, keys, window, copies=1)
            output = scaled_dot_product_attention(grouped, *_spread(key, value, grouped), mask, scale=scale)
        return output.permute(2, 0, 1, 3).flatten(1, 2)

    def _gather(self, pages: torch.Tensor, first: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values of tokens [first, end), each [1, KV head, token, dim]."""
        first_block = first // self._block_size
        if (rows := self._rows.get(first_block)) is None:
            slots = np.array(self._span.slots[first_block : -(-self._span.end // self._block_size)], np.int64)
            per_layer = 2 * self._kv_heads
            rows = upload((np.arange(per_layer)[:, None] + slots * (self._layers * per_layer)).ravel(), self._device)
            self._rows[first_block] = rows
        kv = pages.index_select(0, rows).view(2, 1, self._kv_heads, -1, self._head_dim)
        key, value = kv.narrow(3, first - first_block * self._block_size, self._span.end - first).unbind()
        return key, value

    def _prefix_and_diagonal(
        self, grouped: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Causal among the new tokens, and unmasked over the prefix: no mask is built, and none is read."""
        start = key.shape[2] - grouped.shape[2]
        new = _spread(key[:, :, start:], value[:, :, start:], grouped)
        output, own_lse = _flash_cpu(grouped, *new, is_causal=True, scale=scale)
        if not start:
            return output
        prefix, prefix_lse = _flash_cpu(_fold(grouped), key[:, :, :start], value[:, :, :start], scale=scale)
        share = torch.sigmoid(prefix_lse.reshape(own_lse.shape) - own_lse)[..., None]
        return torch.lerp(output.float(), prefix.reshape(output.shape).float(), share).to(grouped.dtype)

    def _mask(self, query: torch.Tensor, first: int, keys: int, window: int | None, copies: int) -> torch.Tensor:
        if (mask := self._masks.get((window, keys))) is None:
            start, end = self._span.start, self._span.end
            hidden = query.new_full((end - start, end - first), -torch.inf)
            mask = hidden.triu(start - first + 1)
            if window:
                mask += hidden.tril_(start - first - window)
            if unmasked := keys - (end - first):
                mask = pad(mask, (unmasked, 0))
            mask = mask.repeat(copies, 1)
            if mask.numel() <= _KEPT_MASK_ELEMENTS:
                self._masks[window, keys] = mask
        return mask


def _with_sink_key(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, products: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """torch's kernels know no sinks. So a key with no value goes first, and each head's query has that product with it.

    The product lies in added dimensions, as a rounded number and its remainder, since bf16 has few digits.
    """
    dim = query.shape[-1]
    query, key, value = pad(query, (0, _SINK_DIMS)), pad(key, (0, _SINK_DIMS, 1, 0)), pad(value, (0, _SINK_DIMS, 1, 0))
    query[..., dim] = products
    query[..., dim + 1] = products - query[..., dim]
    key[:, :, 0, dim:] = 1
    return query, key, value


def _fold(grouped: torch.Tensor) -> torch.Tensor:
    """[KV head, group, token, dim] as one long query for each KV head, so that its keys are read once."""
    return grouped.flatten(1, 2)[None]


def _spread(key: torch.Tensor, value: torch.Tensor, grouped: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and values as each head of the group sees them, without a copy."""
    shape = (-1, grouped.shape[1], -1, -1)
    return key.transpose(0, 1).expand(shape), value.transpose(0, 1).expand(shape)


def gathered_attention(pool: torch.Tensor, spans: list[Span], heads: int) -> Attend:
    spans = [
        Span(start, min(start + _SLICE_TOKENS, span.end), span.slots)
        for span in spans
        for start in range(span.start, span.end, _SLICE_TOKENS)
    ]
    sequences = [_Sequence(pool, span) for span in spans]
    lengths = [span.end - span.start for span in spans]
    pages = pool.view(-1, pool.shape[4] * pool.shape[5])  # a page is one head's keys or values in one block and layer
    pages_per_layer = 2 * pool.shape[3]

    def attend(query: torch.Tensor, layer: int, scale: float, window: int | None, sinks: Sinks = None) -> torch.Tensor:
        layer_pages = pages[layer * pages_per_layer :]
        if len(sequences) == 1:
            return sequences[0].attend(query, layer_pages, scale, window, sinks)
        parts = zip(sequences, query.split(lengths), strict=True)
        return torch.cat([sequence.attend(part, layer_pages, scale, window, sinks) for sequence, part in parts])

    return attend
