"""How a step's attention is divided among a card's multiprocessors. It is computed on the host, with numpy.

A row is one query head of one token. A tile is some rows of one span that share a KV head, so they share each load
of keys and values. An item is a tile against one split of its keys, and takes one program for each KV head.

    keys   0 ─────────────┬──────────────┬───────────── 100,000
    tile 0     item 0     │    item 2    │    item 4               each item leaves a part,
    tile 1     item 1     │    item 3    │    item 5               and a merge joins a token's parts

Spans get splits by their share of the step's work. A long prefill has tiles enough, and is not split.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvtier_workers.attention.batch import Bucket, Span

Table = npt.NDArray[np.int64]

# An item: its span's first token in the batch, start, end, table start, splits and first part; its first row and split.
ITEM_FIELDS = 8
# A merge: the token, its first part, and its splits. With one split there is nothing to merge; padding has none.
MERGE_FIELDS = 3
_MAX_SPLITS = 128  # one program merges all the parts of a row


class Tiling(NamedTuple):
    rows: int
    keys: int  # in one turn of the kernel's loop
    warps: int
    stages: int
    wanted_items: int  # so many fill the card
    min_split_keys: int  # a shorter split would cost more in parts than it gains


class Card(NamedTuple):
    multiprocessors: int
    capability: int  # the major number


class Plan(NamedTuple):
    narrow: Table  # [item, field]
    wide: Table
    merges: Table  # [token, field]


class Planner:
    """Decodes and the shortest tails take one narrow tile each. All other spans take wide tiles."""

    def __init__(self, card: Card, heads: int, kv_heads: int, head_dim: int, item_bytes: int) -> None:
        self.group = heads // kv_heads
        self.padded_dim = max(16, _power_of_two(head_dim))
        # fp32 has no tensor cores to use, and a larger head would not fit the registers.
        fast = item_bytes == 2 and self.padded_dim <= 128 and card.capability >= 8
        rows, keys, warps, stages = (128, 64, 8, 3) if fast else (32, 32, 4, 2)
        wide_keys = keys if card.capability == 9 else 32  # only Hopper has the registers for 64
        if self.padded_dim > 128 and item_bytes == 2 and card.capability >= 8:
            rows, warps = 64, 4 if card.capability == 9 else 8  # Gemma's heads of 256: any more would spill
        elif self.padded_dim > 128:
            keys = wide_keys = 16  # more would not fit the shared memory of most cards
        share = max(card.multiprocessors // kv_heads, 1)
        self.narrow = Tiling(max(16, _power_of_two(self.group)), keys, 4, stages, 8 * share, 128)
        self.wide = Tiling(rows, wide_keys, warps, stages, 4 * share, 512)
        # At most `wanted_items` items belong to spans that are split.
        self.most_parts = sum(tiling.wanted_items * tiling.rows // self.group for tiling in (self.narrow, self.wide))

    def most_items(self, bucket: Bucket) -> tuple[int, int]:
        """Narrow and wide ones, for any batch that fits the bucket."""
        narrow = bucket.spans + self.narrow.wanted_items
        wide_spans = min(bucket.spans, bucket.tokens // (self.narrow.rows // self.group + 1)) if bucket.prefill else 0
        wide_tiles = bucket.tokens * self.group // self.wide.rows + wide_spans
        return narrow, wide_tiles + self.wide.wanted_items if wide_spans else 0

    def plan(self, spans: list[Span], table_starts: list[int]) -> Plan:
        by_span = np.zeros((len(spans), ITEM_FIELDS), np.int64)
        first_tokens, starts, ends, tables, splits, first_parts, _, _ = by_span.T
        starts[:], ends[:], tables[:] = [span.start for span in spans], [span.end for span in spans], table_starts
        tokens, mean_keys = ends - starts, (starts + ends + 1) // 2
        first_tokens[:] = tokens.cumsum() - tokens

        is_narrow = tokens * self.group <= self.narrow.rows
        narrow_tiles = is_narrow.astype(np.int64)
        wide_tiles = -(-tokens * self.group // self.wide.rows) * ~is_narrow
        splits[:] = np.where(
            is_narrow, _splits(self.narrow, narrow_tiles, mean_keys), _splits(self.wide, wide_tiles, mean_keys)
        )
        parts = tokens * splits * (splits > 1)
        first_parts[:] = parts.cumsum() - parts

        owners, within = _spread(tokens)
        merges = np.stack([np.arange(len(owners)), first_parts[owners] + within * splits[owners], splits[owners]], 1)
        narrow = _items(by_span, narrow_tiles, splits, self.narrow.rows)
        return Plan(narrow, _items(by_span, wide_tiles, splits, self.wide.rows), merges)


def _splits(tiling: Tiling, tiles: Table, keys: Table) -> Table:
    share = tiling.wanted_items * keys // max(int(tiles @ keys), 1)
    splits: Table = np.maximum(np.minimum(share, np.minimum(keys // tiling.min_split_keys, _MAX_SPLITS)), 1)
    return splits


def _items(by_span: Table, tiles: Table, splits: Table, tile_rows: int) -> Table:
    """Tiles that read the same keys are neighbours, for the L2 cache. Later tiles see more keys, so they go first."""
    owners, within = _spread(tiles * splits)
    items, tiles = by_span[owners], tiles[owners]
    items[:, -1], tile = np.divmod(within, tiles)
    items[:, -2] = (tiles - 1 - tile) * tile_rows
    return items


def _spread(counts: Table) -> tuple[Table, Table]:
    """[2, 0, 3] gives [0, 0, 2, 2, 2] and [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
