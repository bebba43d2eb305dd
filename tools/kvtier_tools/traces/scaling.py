"""A trace made small enough for a live cluster: fewer requests, shorter prompts and answers, another pace."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from kvtier.core.errors import SetupError
from kvtier_tools.traces.rows import TRACE_BLOCK_TOKENS, Row, packed_prompt, prompt_length

_VOCAB_SIZE = 256  # ids that every model has
_FEWEST_FAMILIES = 3  # in a sample


@dataclass(frozen=True)
class Scale:
    requests: int
    block_tokens: int  # what a block of the trace becomes
    max_output_tokens: int
    speed: float | None  # of the trace's clock; without one, the arrivals take `duration_s`
    duration_s: float
    seed: int = 0


@dataclass(frozen=True)
class Arrival:
    at_s: float
    row: Row
    block_tokens: int
    output_tokens: int
    cut: bool  # the row is only the start of the trace's

    @property
    def prompt_tokens(self) -> int:
        return prompt_length(self.row, self.block_tokens)

    def packed_prompt(self) -> bytes:
        return packed_prompt(self.row, self.block_tokens, _VOCAB_SIZE)


def scale_trace(rows: list[Row], scale: Scale, context_tokens: int) -> list[Arrival]:
    """A prompt that would not fit `context_tokens` with its answer keeps its first blocks."""
    rows = sample(rows, scale.requests, scale.seed)
    start_ms, span_ms = rows[0].timestamp, rows[-1].timestamp - rows[0].timestamp
    ms_per_s = 1000 * scale.speed if scale.speed else span_ms / scale.duration_s or 1
    arrivals = []
    for row in rows:
        output_tokens = min(row.output_length, scale.max_output_tokens)
        if cut := prompt_length(row, scale.block_tokens) + output_tokens > context_tokens:
            if (blocks := (context_tokens - output_tokens) // scale.block_tokens) < 1:
                raise SetupError(
                    f"a block of {scale.block_tokens} tokens and an answer of {output_tokens} do not fit the "
                    f"{context_tokens} tokens that a request may have; lower --block-tokens or --max-output-tokens"
                )
            row = replace(row, input_length=blocks * TRACE_BLOCK_TOKENS, hash_ids=row.hash_ids[:blocks])
        arrivals.append(Arrival((row.timestamp - start_ms) / ms_per_s, row, scale.block_tokens, output_tokens, cut))
    return arrivals


def sample(rows: list[Row], count: int, seed: int) -> list[Row]:
    """Whole families, drawn at random. Single rows, or the first minute's, would have next to nothing in common."""
    drawn = random.Random(seed).sample(groups := families(rows, count), len(groups))
    return [rows[index] for index in sorted([index for family in drawn for index in family][:count])]


def families(rows: list[Row], count: int) -> list[list[int]]:
    """The indexes of rows that share a block, such as a conversation's turns, for a sample of `count` rows.

    A block that too many share for that, such as a system prompt's, joins none: it will be in the sample anyway.
    """
    uses = Counter(block for row in rows for block in row.hash_ids)
    largest = max(2, count // _FEWEST_FAMILIES)
    by_block: defaultdict[int, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        by_block[next((block for block in row.hash_ids if uses[block] <= largest), row.hash_ids[-1])].append(index)
    return list(by_block.values())


def reuse(rows: list[Row], block_tokens: int = TRACE_BLOCK_TOKENS) -> float:
    """The share of prompt tokens that lie in whole blocks seen before: the hit rate of a cache without bounds."""
    whole = [block for row in rows for block in row.hash_ids[: row.input_length // TRACE_BLOCK_TOKENS]]
    return (len(whole) - len(set(whole))) * block_tokens / sum(prompt_length(row, block_tokens) for row in rows)
