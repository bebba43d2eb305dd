"""Attention on CUDA: a step's plan goes to the device in one copy, and each layer launches the kernels over it."""

import functools
import itertools
import math

import numpy as np
import torch

from kvtier_workers.attention.batch import Attend, Bucket, Sinks, Span
from kvtier_workers.attention.plan import ITEM_FIELDS, MERGE_FIELDS, Card, Planner
from kvtier_workers.attention.split_kv import attend_kernel, merge_kernel
from kvtier_workers.attention.upload import upload, upload_into

_NO_WINDOW = 1 << 30
_INTERPRETER = Card(multiprocessors=8, capability=9)  # it runs programs one by one, so it wants few


def triton_attention(pool: torch.Tensor, spans: list[Span], heads: int) -> Attend:
    *table_starts, blocks = itertools.accumulate((len(span.slots) for span in spans), initial=0)
    slots = np.fromiter(itertools.chain.from_iterable(span.slots for span in spans), np.int32, blocks)
    narrow, wide, merges = _planner(pool, heads).plan(spans, table_starts)
    merges = merges[merges[:, -1] > 1]
    tables = upload(np.concatenate((narrow, wide, merges), axis=None), pool.device)
    return _Launches(pool, upload(slots, pool.device), tables, (len(narrow), len(wide), len(merges)), heads)


class StaticTritonAttention:
    """Its tables have room for the plan of any batch that fits the bucket."""

    def __init__(self, pool: torch.Tensor, slots: torch.Tensor, bucket: Bucket, heads: int) -> None:
        self._planner = _planner(pool, heads)
        narrow, wide = self._planner.most_items(bucket)
        self._offsets = (0, narrow * ITEM_FIELDS, (narrow + wide) * ITEM_FIELDS)
        self._padding = np.zeros(self._offsets[-1] + bucket.tokens * MERGE_FIELDS, np.int64)
        self._padding[self._offsets[-1] :: MERGE_FIELDS] = np.arange(bucket.tokens)
        self._tables = upload(self._padding.copy(), pool.device)
        self._launches = _Launches(pool, slots, self._tables, (narrow, wide, bucket.tokens), heads)

    def load(self, spans: list[Span], table_starts: list[int]) -> None:
        tables = self._padding.copy()
        for room, table in zip(
            np.split(tables, self._offsets[1:]), self._planner.plan(spans, table_starts), strict=True
        ):
            room[: table.size] = table.ravel()
        upload_into(self._tables, tables)

    def __call__(
        self, query: torch.Tensor, layer: int, scale: float, window: int | None, sinks: Sinks = None
    ) -> torch.Tensor:
        return self._launches(query, layer, scale, window, sinks)


class _Launches:
    """`tables` holds `counts` narrow items, wide items and merges, in that order."""

    def __init__(
        self, pool: torch.Tensor, slots: torch.Tensor, tables: torch.Tensor, counts: tuple[int, int, int], heads: int
    ) -> None:
        _, self._layers, _, kv_heads, block_size, head_dim = pool.shape
        planner, (narrow, wide, merges) = _planner(pool, heads), counts
        *items, merge_table = tables.split((narrow * ITEM_FIELDS, wide * ITEM_FIELDS, merges * MERGE_FIELDS))
        dims = {"HEAD_DIM": head_dim, "PADDED_DIM": planner.padded_dim}
        self._attends = [
            functools.partial(
                attend_kernel[(count * kv_heads,)], pool=pool, slots=slots, items=table,
                KV_HEADS=kv_heads, GROUP=planner.group, BLOCK_SIZE=block_size, **dims,
                TILE_ROWS=tiling.rows, TILE_KEYS=tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
            )
            for tiling, count, table in zip((planner.narrow, planner.wide), (narrow, wide), items, strict=True)
            if count
        ]  # fmt: skip
        merge = functools.partial(merge_kernel[(merges * heads,)], merges=merge_table, HEADS=heads, **dims)
        self._merge = merge if merges else None
        # Always the most, so that a step that is measured at start takes as much memory as any later one.
        self._parts_shape = (planner.most_parts, heads, head_dim)

    def __call__(
        self, query: torch.Tensor, layer: int, scale: float, window: int | None, sinks: Sinks = None
    ) -> torch.Tensor:
        query = query.contiguous()
        output = query.new_empty(query.shape)
        parts = query.new_empty(self._parts_shape, dtype=torch.float32)
        log_totals = query.new_empty(self._parts_shape[:2], dtype=torch.float32)
        window, scale_log2 = min(window or _NO_WINDOW, _NO_WINDOW), scale * math.log2(math.e)
        options = {"sinks": sinks, "layer": layer, "layers": self._layers, "window": window, "scale_log2": scale_log2}
        for attend in self._attends:
            attend(output, parts, log_totals, query, **options)
        if self._merge:
            self._merge(output, parts, log_totals)
        return output


def _planner(pool: torch.Tensor, heads: int) -> Planner:
    return Planner(_card(pool.device), heads, pool.shape[3], pool.shape[5], pool.element_size())


@functools.cache
def _card(device: torch.device) -> Card:
    if device.type != "cuda":
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major)
