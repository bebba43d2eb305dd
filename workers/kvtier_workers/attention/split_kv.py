"""The Triton kernels of attention. One runs the items of a plan on KV in the pool, and the other merges their parts.

Both read the plan on the device, and skip its empty entries. So a graph can replay them for any batch.
"""

import math

import triton
import triton.language as tl

from kvtier_workers.attention.plan import ITEM_FIELDS, MERGE_FIELDS

_ITEM_FIELDS = tl.constexpr(ITEM_FIELDS)
_MERGE_FIELDS = tl.constexpr(MERGE_FIELDS)
_MERGED_AT_ONCE = tl.constexpr(16)
_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOOR = tl.constexpr(-1e30)  # finite, so that a row that has seen no key does not compute inf - inf


# Triton would compile another kernel, in the middle of serving, for a number that is 1 or a multiple of 16, and for
# a table that is aligned differently.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["layer", "layers", "window"], do_not_specialize_on_alignment=["slots", "items", "sinks"]
)
def attend_kernel(
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    query: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    items: tl.tensor,
    sinks: tl.tensor | None,
    layer: tl.int32,
    layers: tl.int32,
    window: tl.int32,
    scale_log2: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    item = items + tl.program_id(0) // KV_HEADS * _ITEM_FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    first_token = tl.load(item)
    start = tl.load(item + 1).to(tl.int32)
    end = tl.load(item + 2).to(tl.int32)
    table = slots + tl.load(item + 3)
    splits = tl.load(item + 4).to(tl.int32)
    first_part = tl.load(item + 5)
    first_row = tl.load(item + 6).to(tl.int32)
    split = tl.load(item + 7).to(tl.int32)
    if splits == 0:
        return

    rows = first_row + tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, PADDED_DIM)
    tokens = rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    positions = start + tokens
    row_offsets = (((first_token + tokens) * (KV_HEADS * GROUP) + heads) * HEAD_DIM)[:, None] + dims[None, :]
    row_mask = (positions < end)[:, None] & (dims < HEAD_DIM)[None, :]
    q = tl.load(query + row_offsets, mask=row_mask, other=0.0)

    # The keys that any row of the tile sees, cut into equal splits. A window can leave the last splits empty.
    first_position = start + first_row // GROUP
    last_position = tl.minimum(start + (first_row + TILE_ROWS - 1) // GROUP, end - 1)
    first_seen = tl.maximum(first_position + 1 - window, 0)
    split_keys = tl.cdiv(last_position + 1 - first_seen, splits * TILE_KEYS) * TILE_KEYS
    low = first_seen + split * split_keys
    high = tl.minimum(low + split_keys, last_position + 1)

    peak = tl.full([TILE_ROWS], _FLOOR, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    if sinks is not None:  # the first split starts as if it had seen one key, whose value is zero
        peak = tl.where(split == 0, tl.maximum(tl.load(sinks + heads).to(tl.float32) * _LOG2_E, peak), peak)
        total += (split == 0).to(tl.float32)
    result = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    # Offsets are products with constants, so that the compiler can prove their alignment and load 16 bytes at a time.
    keys = pool + (layer * 2 * KV_HEADS + kv_head).to(tl.int64) * (BLOCK_SIZE * HEAD_DIM)
    values = keys + KV_HEADS * BLOCK_SIZE * HEAD_DIM
    block_elements = layers.to(tl.int64) * (2 * KV_HEADS * BLOCK_SIZE * HEAD_DIM)
    for first_key in range(low, high, TILE_KEYS):
        columns = first_key + tl.arange(0, TILE_KEYS)
        slot = tl.load(table + columns // BLOCK_SIZE, mask=columns < high, other=0).to(tl.int64)
        offsets = (slot * block_elements + columns % BLOCK_SIZE * HEAD_DIM)[:, None] + dims[None, :]
        column_mask = (columns < high)[:, None] & (dims < HEAD_DIM)[None, :]
        k = tl.load(keys + offsets, mask=column_mask, other=0.0)
        v = tl.load(values + offsets, mask=column_mask, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale_log2
        # Between the window's edge and the new tokens, which is nearly everywhere, every row sees every key.
        if (first_key + TILE_KEYS - 1 > first_position) | (last_position - first_key >= window):
            distance = positions[:, None] - columns[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    result = result / total[:, None]
    if splits == 1:
        tl.store(output + row_offsets, result.to(output.dtype.element_ty), mask=row_mask)
    else:
        places = (first_part + tokens * splits + split) * (KV_HEADS * GROUP) + heads
        tl.store(parts + places[:, None] * HEAD_DIM + dims[None, :], result, mask=row_mask)
        tl.store(log_totals + places, peak + tl.log2(total), mask=positions < end)


@triton.jit(do_not_specialize_on_alignment=["merges"])  # type: ignore[untyped-decorator]
def merge_kernel(
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    merge = merges + tl.program_id(0) // HEADS * _MERGE_FIELDS
    head = tl.program_id(0) % HEADS
    token = tl.load(merge)
    first_part = tl.load(merge + 1)
    splits = tl.load(merge + 2).to(tl.int32)
    if splits == 1:
        return

    # Each lane joins every 16th part, so that only the end needs threads to talk to each other.
    dims = tl.arange(0, PADDED_DIM)
    peaks = tl.full([_MERGED_AT_ONCE], _FLOOR, tl.float32)
    totals = tl.zeros([_MERGED_AT_ONCE], tl.float32)
    results = tl.zeros([_MERGED_AT_ONCE, PADDED_DIM], tl.float32)
    for first_split in range(0, splits, _MERGED_AT_ONCE):
        split = first_split + tl.arange(0, _MERGED_AT_ONCE)
        places = (first_part + split) * HEADS + head
        log_total = tl.load(log_totals + places, mask=split < splits, other=float("-inf"))
        mask = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
        part = tl.load(parts + places[:, None] * HEAD_DIM + dims[None, :], mask=mask, other=0.0)
        new_peaks = tl.maximum(peaks, log_total)
        fade, weights = tl.exp2(peaks - new_peaks), tl.exp2(log_total - new_peaks)
        totals = totals * fade + weights
        results = results * fade[:, None] + part * weights[:, None]
        peaks = new_peaks
    shares = tl.exp2(peaks - tl.max(peaks, 0))
    result = tl.sum(results * shares[:, None], 0) / tl.maximum(tl.sum(totals * shares, 0), 1e-30)
    tl.store(output + (token * HEADS + head) * HEAD_DIM + dims, result.to(output.dtype.element_ty), dims < HEAD_DIM)
