"""The loop that both Triton kernels run: a tile of query rows against a range of one KV head's keys in the pool."""

import math

import triton
import triton.language as tl

LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}
_NO_WINDOW = 1 << 30


@triton.jit  # type: ignore[untyped-decorator]
def attend_keys(
    q: tl.tensor,
    positions: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    layer: tl.int32,
    kv_head: tl.int32,
    low: tl.int32,
    high: tl.int32,
    window: tl.int32,
    scale_log2: tl.float32,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's attention over the keys in [low, high) that it may see, and log2 of the sum of their weights."""
    dims = tl.arange(0, PADDED_DIM)
    # A finite floor keeps a row that has seen no key yet from computing inf - inf.
    peak = tl.full([TILE_ROWS], -1e30, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    result = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)

    # Offsets are products with constants, so that the compiler can prove their alignment and load 16 bytes at a time.
    keys = pool + (layer * 2 * KV_HEADS + kv_head).to(tl.int64) * (BLOCK_SIZE * HEAD_DIM)
    values = keys + KV_HEADS * BLOCK_SIZE * HEAD_DIM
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

    total = tl.maximum(total, 1e-30)
    return result / total[:, None], peak + tl.log2(total)


def kernel_constants(block_shape: tuple[int, ...], heads: int, item_bytes: int, *, decode: bool) -> dict[str, int]:
    """Tiles are sized to fit the 99 KiB of shared memory of the smallest card with compute capability 8."""
    _, _, kv_heads, block_size, head_dim = block_shape
    group = heads // kv_heads
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    side = 64 if padded_dim * item_bytes <= 256 else 32
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": padded_dim,
        "BLOCK_SIZE": block_size,
        "BLOCK_ELEMENTS": math.prod(block_shape),
        "TILE_ROWS": max(16, triton.next_power_of_2(group)) if decode else side,
        "TILE_KEYS": side,
    }


def kernel_window(window: int | None) -> int:
    return min(window or _NO_WINDOW, _NO_WINDOW)


def kernel_scale(scale: float) -> float:
    return scale * math.log2(math.e)
