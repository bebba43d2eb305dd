"""Prompts played one after the other against a cache that is never full."""

from dataclasses import dataclass

from kvtier.core.keys import reusable_blocks
from kvtier.core.modes import CacheMode
from kvtier_tools.lint.log.prompts import Prompt
from kvtier_tools.lint.model import Model
from kvtier_tools.lint.prefixes import Prefixes
from kvtier_tools.lint.snapshots import Snapshots

_CHANCE_BYTES = 16  # two questions often start with the same few words


@dataclass(frozen=True, slots=True)
class Match:
    size_bytes: int
    shared_bytes: int

    def gain_over(self, before: "Match") -> int:
        """A fix may also shorten the text. That is no gain: more must be shared, and less must be left."""
        more_shared = self.shared_bytes - before.shared_bytes
        less_left = more_shared + before.size_bytes - self.size_bytes
        gain = min(more_shared, less_left, key=abs)
        return gain if more_shared * less_left > 0 and abs(gain) > _CHANCE_BYTES else 0


@dataclass(frozen=True, slots=True)
class Usage:
    tokens: int
    cached_tokens: int
    refusal: str
    no_snapshot_tokens: int = 0
    partial_tokens: int = 0  # after its last full block, for an engine that resumes to the token


def play(prefixes: Prefixes, prompt: Prompt, data: bytes) -> Match:
    cache = (prompt.cache, isinstance(prompt.content, bytes))
    reads = prompt.mode != CacheMode.OFF and not prompt.request.sampling.prompt_logprobs
    shared_bytes = prefixes.match(cache, data) if reads else 0
    if prompt.mode == CacheMode.ON:
        prefixes.add(cache, data)
    return Match(len(data), shared_bytes)


def usage(
    model: Model, block_size: int, prompt: Prompt, data: bytes, match: Match, snapshots: Snapshots | None = None
) -> Usage:
    count = model.count(prompt.content, data, match.shared_bytes)
    blocks = kv_blocks = min(count.shared_tokens // block_size, reusable_blocks(count.tokens, block_size))
    if snapshots:
        blocks = snapshots.resume(prompt, data, count.tokens, match.shared_bytes, kv_blocks)
    partial_tokens = 0 if snapshots else max(min(count.shared_tokens, count.tokens - 1) - block_size * blocks, 0)
    return Usage(count.tokens, block_size * blocks, count.refusal, block_size * (kv_blocks - blocks), partial_tokens)
