"""Attention through torch's fused kernels, on a gathered copy of each sequence's KV.

This is the CPU path, and the fallback on CUDA. Sequences are never padded together, so nothing that one request
left in the pool, not even a NaN, can reach another.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvtier_workers.attention.batch import Attend, Span

# The kernel behind scaled_dot_product_attention on CPU. It also returns the log-sum-exp, which lets parts be merged.
_flash_cpu: Callable[..., tuple[torch.Tensor, torch.Tensor]] = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
)


class _Sequence:
    """One span in one step. Indexes and masks are built once and serve every layer."""

    def __init__(self, pool: torch.Tensor, span: Span) -> None:
        _, self._layers, _, self._kv_heads, self._block_size, self._head_dim = pool.shape
        self._span = span
        self._device = pool.device
        self._rows: dict[int, torch.Tensor] = {}
        self._masks: dict[int | None, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, pages: torch.Tensor, scale: float, window: int | None) -> torch.Tensor:
        start, end, _ = self._span
        first = max(0, start + 1 - window) if window else 0
        key, value = self._gather(pages, first)
        if end - start == 1:
            folded = query.reshape(1, self._kv_heads, -1, self._head_dim)
            return scaled_dot_product_attention(folded, key, value, scale=scale).reshape(query.shape)
        query = query.transpose(0, 1)[None]
        if query.is_cpu and not (window and end > window):
            output = self._prefix_and_diagonal(query, key, value, scale)
        else:
            key, value = self._for_each_head(key, query), self._for_each_head(value, query)
            output = scaled_dot_product_attention(query, key, value, self._mask(first, window), scale=scale)
        return output[0].transpose(0, 1)

    def _gather(self, pages: torch.Tensor, first: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values of tokens [first, end), each [1, KV head, token, dim]."""
        first_block = first // self._block_size
        if (rows := self._rows.get(first_block)) is None:
            slots = torch.tensor(self._span.slots[first_block : -(-self._span.end // self._block_size)])
            per_layer = 2 * self._kv_heads
            rows = (torch.arange(per_layer)[:, None] + slots * (self._layers * per_layer)).flatten().to(self._device)
            self._rows[first_block] = rows
        kv = pages.index_select(0, rows).view(2, 1, self._kv_heads, -1, self._head_dim)
        key, value = kv.narrow(3, first - first_block * self._block_size, self._span.end - first).unbind()
        return key, value

    def _prefix_and_diagonal(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Causal among the new tokens, and unmasked over the prefix: no mask is built, and none is read."""
        start = self._span.start
        new_key, new_value = (self._for_each_head(kv[:, :, start:], query) for kv in (key, value))
        output, own_lse = _flash_cpu(query, new_key, new_value, is_causal=True, scale=scale)
        if not start:
            return output
        # The query heads of one KV head become one long query, so that its keys are read once.
        folded = query.reshape(1, self._kv_heads, -1, self._head_dim)
        prefix, prefix_lse = _flash_cpu(folded, key[:, :, :start], value[:, :, :start], scale=scale)
        share = torch.sigmoid(prefix_lse.reshape(own_lse.shape) - own_lse)[..., None]
        return torch.lerp(output.float(), prefix.reshape(output.shape).float(), share).to(query.dtype)

    def _for_each_head(self, kv: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        group = query.shape[1] // self._kv_heads
        return kv if group == 1 else kv[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)

    def _mask(self, first: int, window: int | None) -> torch.Tensor:
        if (mask := self._masks.get(window)) is None:
            start, end, _ = self._span
            positions = torch.arange(first, end, device=self._device)
            distance = positions[start - first :, None] - positions
            mask = self._masks[window] = (distance >= 0) & (distance < (window or end))
        return mask


def gathered_attention(pool: torch.Tensor, spans: list[Span], heads: int) -> Attend:
    sequences = [_Sequence(pool, span) for span in spans]
    lengths = [span.end - span.start for span in spans]
    pages = pool.view(-1, pool.shape[4] * pool.shape[5])  # a page is one head's keys or values in one block and layer
    pages_per_layer = 2 * pool.shape[3]

    def attend(query: torch.Tensor, layer: int, scale: float, window: int | None) -> torch.Tensor:
        layer_pages = pages[layer * pages_per_layer :]
        if len(sequences) == 1:
            return sequences[0].attend(query, layer_pages, scale, window)
        parts = zip(sequences, query.split(lengths), strict=True)
        return torch.cat([sequence.attend(part, layer_pages, scale, window) for sequence, part in parts])

    return attend
