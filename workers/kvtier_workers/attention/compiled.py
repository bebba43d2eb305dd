"""The CPU's attention: plans a step's work for `cpu_kernels/attention.c`, which reads the pool in place."""

import ctypes

import torch

from kvtier_workers.attention.batch import Attend, KvLayout, Sinks, Span
from kvtier_workers.cpu_kernels.build import compiled_kernels, fields

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # as the kernel numbers them
_ROW_VECTORS = 12  # of queries that share one pass over the keys
_ITEMS_PER_THREAD = 6  # with fewer, threads wait for the last to finish
_FEWEST_SPLIT_KEYS = 256
_MAX_HEAD_DIM = 512  # a thread's scratch memory is on its stack


class _Batch(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "pool slots queries partials log_sums"),
        *fields(ctypes.c_int64, "dtype layers kv_heads block_size dim heads tokens query_count splits threads"),
    )


def compiled_attention_fits(layout: KvLayout) -> bool:
    return layout.head_dim % 8 == 0 and layout.head_dim <= _MAX_HEAD_DIM and compiled_kernels() is not None


def _checked_slots(pool: torch.Tensor, span: Span) -> list[int]:
    """The slots that hold the span's tokens and those before. C would follow a wrong one out of the pool."""
    blocks = -(-span.end // pool.shape[4])
    slots = span.slots[:blocks]
    if len(slots) < blocks or min(slots) < 0 or max(slots) >= len(pool) or not pool.is_contiguous():
        raise IndexError(f"{span.end} tokens need {blocks} slots of a contiguous pool that has {len(pool)}")
    return slots


class _Attention:
    def __init__(self, pool: torch.Tensor, spans: list[Span], heads: int) -> None:
        kernels = compiled_kernels()
        assert kernels
        self._attend = kernels.attend
        _, layers, _, kv_heads, block_size, dim = pool.shape
        together = max(1, _ROW_VECTORS * kernels.lanes * kv_heads // heads)
        slots: list[int] = []
        queries, tokens = [], 0
        for span in spans:
            for position in range(span.start, span.end, together):
                count = min(together, span.end - position)
                queries.append((tokens, position, count, len(slots)))
                tokens += count
            slots += _checked_slots(pool, span)
        queries.sort(key=lambda item: item[2] * (item[1] + item[2]), reverse=True)  # so that threads end together
        threads = torch.get_num_threads()
        wanted = -(-_ITEMS_PER_THREAD * threads // (len(queries) * kv_heads)) if threads > 1 else 1
        splits = max(1, min(wanted, max(span.end for span in spans) // _FEWEST_SPLIT_KEYS))
        partial_rows = splits * tokens * heads if splits > 1 else 0
        scratch = (torch.empty(partial_rows, width, dtype=torch.float32) for width in (dim, 1))
        self._tensors = (pool, torch.tensor(slots), torch.tensor(queries), *scratch)
        self._batch = _Batch(
            *(tensor.data_ptr() for tensor in self._tensors),
            *(_DTYPES.index(pool.dtype), layers, kv_heads, block_size, dim),
            *(heads, tokens, len(queries), splits, threads),
        )
        self._shape, self._layers = (tokens, heads, dim), layers

    def __call__(
        self, query: torch.Tensor, layer: int, scale: float, window: int | None, sinks: Sinks = None
    ) -> torch.Tensor:
        if query.shape != self._shape or not 0 <= layer < self._layers:
            raise ValueError(f"queries of {tuple(query.shape)} in layer {layer} do not fit a step of {self._shape}")
        if query.dtype != torch.float32 or query.stride(2) != 1:
            return self(query.float().contiguous(), layer, scale, window, sinks).to(query.dtype)
        if sinks is not None:
            sinks = sinks.float().reshape(self._shape[1]).contiguous()
        output = query.new_empty(self._shape)
        batch, (token_stride, head_stride, _) = ctypes.byref(self._batch), query.stride()
        options = (scale, window or 0, None if sinks is None else sinks.data_ptr())
        self._attend(batch, query.data_ptr(), token_stride, head_stride, layer, *options, output.data_ptr())
        return output


def compiled_attention(pool: torch.Tensor, spans: list[Span], heads: int) -> Attend:
    return _Attention(pool, spans, heads)
