"""The CUDA path: Triton kernels that read KV straight from the pool. Prefill is here, and decode in `split_kv`.

A program takes one KV head and a tile of rows, where a row is (token, query head of that KV head). So a group of
query heads shares each load of keys and values.
"""

import itertools

import numpy as np
import torch
import triton
import triton.language as tl

from kvtier_workers.attention.batch import Attend, DecodeTables, Span
from kvtier_workers.attention.key_loop import LAUNCH_OPTIONS, attend_keys, kernel_constants, kernel_scale, kernel_window
from kvtier_workers.attention.split_kv import SplitKv

_TILE_FIELDS = tl.constexpr(5)


# Without do_not_specialize, a value of 1 or a multiple of 16 would compile another kernel in the middle of serving.
@triton.jit(do_not_specialize=["layer", "window"])  # type: ignore[untyped-decorator]
def paged_attention_kernel(
    output: tl.tensor,
    query: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    tiles: tl.tensor,
    layer: tl.int32,
    window: tl.int32,
    scale_log2: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    kv_head = tl.program_id(1)
    first_row = tl.load(tile)
    batch_offset = tl.load(tile + 1)
    start = tl.load(tile + 2)
    end = tl.load(tile + 3)
    table = slots + tl.load(tile + 4)

    rows = first_row + tl.arange(0, TILE_ROWS)
    positions = start + rows // GROUP
    dims = tl.arange(0, PADDED_DIM)
    heads = (batch_offset + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + kv_head * GROUP + rows % GROUP
    row_offsets = heads[:, None] * HEAD_DIM + dims[None, :]
    row_mask = (positions < end)[:, None] & (dims < HEAD_DIM)[None, :]
    q = tl.load(query + row_offsets, mask=row_mask, other=0.0)

    low = tl.maximum(start + first_row // GROUP + 1 - window, 0)
    high = tl.minimum(start + (first_row + TILE_ROWS - 1) // GROUP + 1, end)
    result, _ = attend_keys(
        q, positions, pool, table, layer, kv_head, low, high, window, scale_log2,
        KV_HEADS, HEAD_DIM, PADDED_DIM, BLOCK_SIZE, BLOCK_ELEMENTS, TILE_ROWS, TILE_KEYS,
    )  # fmt: skip
    tl.store(output + row_offsets, result.to(output.dtype.element_ty), mask=row_mask)


def triton_attention(pool: torch.Tensor, spans: list[Span], heads: int) -> Attend:
    """The decodes at the front of the batch, where the scheduler puts them, are split. All else goes in tiles."""
    constants = kernel_constants(tuple(pool.shape[1:]), heads, pool.element_size(), decode=False)
    starts = [0, *itertools.accumulate(len(span.slots) for span in spans)]
    slots = _upload(list(itertools.chain.from_iterable(span.slots for span in spans)), np.int32, pool)
    lengths = [span.end for span in itertools.takewhile(lambda span: span.end - span.start == 1, spans)]
    batch_offset = count = len(lengths)
    decodes = None
    if lengths:
        decodes = SplitKv(pool, DecodeTables(slots, *_upload([starts[:count], lengths], np.int64, pool)), heads)
    tile_list: list[tuple[int, ...]] = []
    for (start, end, _), table_start in zip(spans[count:], starts[count:-1], strict=True):
        first_rows = range(0, (end - start) * constants["GROUP"], constants["TILE_ROWS"])
        tile_list += [(first_row, batch_offset, start, end, table_start) for first_row in first_rows]
        batch_offset += end - start
    tiles = _upload(tile_list, np.int32, pool) if tile_list else None
    launch = paged_attention_kernel[(len(tile_list), constants["KV_HEADS"])]

    def attend(query: torch.Tensor, layer: int, scale: float, window: int | None) -> torch.Tensor:
        query = query.contiguous()
        output = torch.empty_like(query)
        if decodes:
            decodes.launch(output, query, layer, scale, window)
        if tile_list:
            scalars = (layer, kernel_window(window), kernel_scale(scale))
            launch(output, query, pool, slots, tiles, *scalars, **constants, **LAUNCH_OPTIONS)
        return output

    return attend


def _upload(values: object, dtype: type[np.integer], pool: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype)).to(pool.device)
