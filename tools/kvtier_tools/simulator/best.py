"""The best possible: one pooled cache that knows the future (Belady's rule), and no waiting."""

import heapq
from dataclasses import dataclass

from kvtier.core.costs import Speeds
from kvtier_tools.traces.rows import TRACE_BLOCK_TOKENS, Row


@dataclass(frozen=True, slots=True)
class Best:
    hit_rate: float
    ttft_mean_s: float  # of the prefill that those hits leave


def best_possible(rows: list[Row], capacity_tokens: int, speeds: Speeds) -> Best:
    chains = _chains(rows)
    next_uses, upcoming = [], dict[int, int]()
    for number in reversed(range(len(rows))):
        next_uses.append([upcoming.get(block, len(rows)) for block in chains[number]])
        upcoming.update(dict.fromkeys(chains[number], number))
    cached: dict[int, int] = {}  # each block's next use
    ends: dict[int, int] = {}  # in tokens from the prompt's start
    farthest: list[tuple[int, int, int]] = []
    cached_tokens, prefill_s = 0, 0.0
    for row, chain, uses in zip(rows, chains, reversed(next_uses), strict=True):
        blocks = next((depth for depth, block in enumerate(chain) if block not in cached), len(chain))
        hit = min(ends[chain[blocks - 1]], row.input_length - 1) if blocks else 0
        cached_tokens += hit
        prefill_s += speeds.prefill_s(hit, row.input_length)
        for depth, (block, use) in enumerate(zip(chain, uses, strict=True)):
            cached[block] = use
            ends[block] = max(ends.get(block, 0), min((depth + 1) * TRACE_BLOCK_TOKENS, row.input_length))
            heapq.heappush(farthest, (-use, -depth, block))
        while len(cached) * TRACE_BLOCK_TOKENS > capacity_tokens:
            minus_use, _, block = heapq.heappop(farthest)
            if cached.get(block) == -minus_use:
                del cached[block]
    return Best(cached_tokens / max(sum(row.input_length for row in rows), 1), prefill_s / max(len(rows), 1))


def _chains(rows: list[Row]) -> list[list[int]]:
    """Each prompt's blocks, with a partial last one, numbered as keys would be: by all the ids up to them."""
    numbers: dict[tuple[int, int], int] = {}
    chains = []
    for row in rows:
        chain = [-1]
        for block_id in row.hash_ids[: -(-row.input_length // TRACE_BLOCK_TOKENS)]:
            chain.append(numbers.setdefault((chain[-1], block_id), len(numbers)))
        chains.append(chain[1:])
    return chains
