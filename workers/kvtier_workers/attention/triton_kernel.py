"""The CUDA path: one Triton kernel that reads KV straight from the pool, for prefill over a prefix and for decode.

A program takes one KV head and a tile of rows, where a row is (token, query head of that KV head). So a group of
query heads shares each load of keys and values, and a decode is just a tile with one token.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from kvtier_workers.attention.batch import Attend, Span

_TILE_FIELDS = tl.constexpr(5)
_NO_WINDOW = 1 << 30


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

    # A finite floor keeps a row that has seen no key yet from computing inf - inf.
    peak = tl.full([TILE_ROWS], -1e30, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    result = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)

    # Offsets are products with constants, so that the compiler can prove their alignment and load 16 bytes at a time.
    keys = pool + (layer * 2 * KV_HEADS + kv_head) * (BLOCK_SIZE * HEAD_DIM)
    values = keys + KV_HEADS * BLOCK_SIZE * HEAD_DIM
    low = tl.maximum(start + first_row // GROUP + 1 - window, 0)
    high = tl.minimum(start + (first_row + TILE_ROWS - 1) // GROUP + 1, end)
    for first_key in range(low, high, TILE_KEYS):
        columns = first_key + tl.arange(0, TILE_KEYS)
        slot = tl.load(table + columns // BLOCK_SIZE, mask=columns < high, other=0).to(tl.int64)
        offsets = (slot * BLOCK_ELEMENTS + columns % BLOCK_SIZE * HEAD_DIM)[:, None] + dims[None, :]
        column_mask = (columns < high)[:, None] & (dims < HEAD_DIM)[None, :]
        k = tl.load(keys + offsets, mask=column_mask, other=0.0)
        v = tl.load(values + offsets, mask=column_mask, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale_log2
        distance = positions[:, None] - columns[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        result = result * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = new_peak

    result = result / tl.maximum(total, 1e-30)[:, None]
    tl.store(output + row_offsets, result.to(output.dtype.element_ty), mask=row_mask)


def kernel_constants(block_shape: tuple[int, ...], heads: int, item_bytes: int, *, decode: bool) -> dict[str, int]:
    """Tiles are sized to fit the 99 KiB of shared memory of the smallest card with compute capability 8."""
    _, _, kv_heads, block_size, head_dim = block_shape
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    side = 64 if padded_dim * item_bytes <= 256 else 32
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": padded_dim,
        "BLOCK_SIZE": block_size,
        "BLOCK_ELEMENTS": math.prod(block_shape),
        "TILE_ROWS": 16 if decode else side,
        "TILE_KEYS": side,
    }


LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}


def triton_attention(pool: torch.Tensor, spans: list[Span], heads: int) -> Attend:
    decode = all(span.end - span.start == 1 for span in spans)
    constants = kernel_constants(tuple(pool.shape[1:]), heads, pool.element_size(), decode=decode)
    tile_list: list[tuple[int, ...]] = []
    slot_list: list[int] = []
    batch_offset = 0
    for start, end, table in spans:
        first_rows = range(0, (end - start) * constants["GROUP"], constants["TILE_ROWS"])
        tile_list += [(first_row, batch_offset, start, end, len(slot_list)) for first_row in first_rows]
        slot_list += table
        batch_offset += end - start
    tiles, slots = (torch.from_numpy(np.array(rows, np.int32)).to(pool.device) for rows in (tile_list, slot_list))
    launch = paged_attention_kernel[(len(tile_list), constants["KV_HEADS"])]

    def attend(query: torch.Tensor, layer: int, scale: float, window: int | None) -> torch.Tensor:
        query = query.contiguous()
        output = torch.empty_like(query)
        scalars = (layer, min(window or _NO_WINDOW, _NO_WINDOW), scale * math.log2(math.e))
        launch(output, query, pool, slots, tiles, *scalars, **constants, **LAUNCH_OPTIONS)
        return output

    return attend
