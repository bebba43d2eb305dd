"""Decode on CUDA: each sequence's keys are split among many programs, so that a small batch still fills the card.

One kernel attends to each split, and a second merges them. Both find a split's bounds from the lengths on the
device. So their grids depend on the number of rows alone, and a graph can replay them for any lengths.
"""

import torch
import triton
import triton.language as tl

from kvtier_workers.attention.batch import Attend, DecodeTables
from kvtier_workers.attention.key_loop import LAUNCH_OPTIONS, attend_keys, kernel_constants, kernel_scale, kernel_window

_WANTED_PROGRAMS = 512  # about four for each multiprocessor of an A100 or H100
_MIN_SPLITS = 4  # else one long sequence would hold up a large batch of short ones
_MAX_SPLITS = tl.constexpr(64)


@triton.jit  # type: ignore[untyped-decorator]
def _split_start(
    length: tl.int32, window: tl.int32, split: tl.tensor, splits: tl.int32, TILE_KEYS: tl.constexpr
) -> tl.tensor:
    """A split's first key; from `length` on, the split is empty. Only the last tile of a sequence is partial."""
    keys = tl.minimum(length, window)
    return length - keys + split * tl.cdiv(keys, splits * TILE_KEYS) * TILE_KEYS


# Rows of one tensor may have any alignment, and Triton would compile again for each.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["layer", "window"], do_not_specialize_on_alignment=["starts", "lengths"]
)
def split_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    query: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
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
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + row).to(tl.int32)
    low = _split_start(length, window, split, splits, TILE_KEYS)
    if low < length:
        high = tl.minimum(_split_start(length, window, split + 1, splits, TILE_KEYS), length)
        members = tl.arange(0, TILE_ROWS)
        dims = tl.arange(0, PADDED_DIM)
        heads = (row * KV_HEADS + kv_head).to(tl.int64) * GROUP + members
        mask = (members < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
        q = tl.load(query + heads[:, None] * HEAD_DIM + dims[None, :], mask=mask, other=0.0)
        positions = tl.zeros([TILE_ROWS], tl.int32) + length - 1
        result, log_total = attend_keys(
            q, positions, pool, slots + tl.load(starts + row), layer, kv_head, low, high, window, scale_log2,
            KV_HEADS, HEAD_DIM, PADDED_DIM, BLOCK_SIZE, BLOCK_ELEMENTS, TILE_ROWS, TILE_KEYS,
        )  # fmt: skip
        places = heads * splits + split
        tl.store(parts + places[:, None] * HEAD_DIM + dims[None, :], result, mask=mask)
        tl.store(log_totals + places, log_total, mask=members < GROUP)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["splits", "window"], do_not_specialize_on_alignment=["lengths"]
)
def merge_kernel(
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    lengths: tl.tensor,
    splits: tl.int32,
    window: tl.int32,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    head = row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    length = tl.load(lengths + row).to(tl.int32)
    split = tl.arange(0, _MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    places = head * splits + split

    # An empty split wrote nothing, so it is not read. A padding row has only such splits, and comes out as zeros.
    used = (split < splits) & (_split_start(length, window, split, splits, TILE_KEYS) < length)
    log_total = tl.load(log_totals + places, mask=used, other=-1e30)
    mask = used[:, None] & (dims < HEAD_DIM)[None, :]
    part = tl.load(parts + places[:, None] * HEAD_DIM + dims[None, :], mask=mask, other=0.0)
    weights = tl.exp2(log_total - tl.max(log_total, 0))
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * HEAD_DIM + dims, result.to(output.dtype.element_ty), mask=dims < HEAD_DIM)


class SplitKv:
    """One step's decodes. They are the first rows of a query, which may go on with others."""

    def __init__(self, pool: torch.Tensor, tables: DecodeTables, heads: int) -> None:
        self._pool = pool
        self._tables = tables
        self._constants = kernel_constants(tuple(pool.shape[1:]), heads, pool.element_size(), decode=True)
        self._merge_constants = {name: self._constants[name] for name in ("HEAD_DIM", "PADDED_DIM", "TILE_KEYS")}
        rows, kv_heads = len(tables.lengths), pool.shape[3]
        self._splits = min(max(triton.cdiv(_WANTED_PROGRAMS, rows * kv_heads), _MIN_SPLITS), _MAX_SPLITS.value)
        self._parts = pool.new_empty((rows, heads, self._splits, pool.shape[5]), dtype=torch.float32)
        self._log_totals = pool.new_empty((rows, heads, self._splits), dtype=torch.float32)
        self._split = split_kernel[(rows, kv_heads, self._splits)]
        self._merge = merge_kernel[(rows, heads)]

    def launch(self, output: torch.Tensor, query: torch.Tensor, layer: int, scale: float, window: int | None) -> None:
        """`output` and `query` are contiguous."""
        scratch, window = (self._parts, self._log_totals), kernel_window(window)
        scalars = (layer, window, kernel_scale(scale))
        self._split(*scratch, query, self._pool, *self._tables, *scalars, **self._constants, **LAUNCH_OPTIONS)
        self._merge(
            output, *scratch, self._tables.lengths, self._splits, window, **self._merge_constants, **LAUNCH_OPTIONS
        )


def split_kv_attention(pool: torch.Tensor, tables: DecodeTables, heads: int) -> Attend:
    decodes = SplitKv(pool, tables, heads)

    def attend(query: torch.Tensor, layer: int, scale: float, window: int | None) -> torch.Tensor:
        output = query.new_empty(query.shape)
        decodes.launch(output, query.contiguous(), layer, scale, window)
        return output

    return attend
