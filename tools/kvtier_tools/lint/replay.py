"""Prompts played one after the other against a cache that is never full."""

from dataclasses import dataclass

from kvtier.core.keys import TOKEN_BYTES, reusable_blocks
from kvtier.core.modes import CacheMode
from kvtier_tools.lint.counting import Count
from kvtier_tools.lint.log.prompts import Prompt
from kvtier_tools.lint.model import Model
from kvtier_tools.lint.prefixes import Prefixes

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


def play(prefixes: Prefixes, prompt: Prompt, data: bytes) -> Match:
    cache = (prompt.cache, isinstance(prompt.content, bytes))
    reads = prompt.mode != CacheMode.OFF and not prompt.request.sampling.prompt_logprobs
    shared_bytes = prefixes.match(cache, data) if reads else 0
    if prompt.mode == CacheMode.ON:
        prefixes.add(cache, data)
    return Match(len(data), shared_bytes)


def usage(model: Model, block_size: int, prompt: Prompt, data: bytes, match: Match) -> Usage:
    if isinstance(prompt.content, bytes):
        count = Count(len(data) // TOKEN_BYTES, match.shared_bytes // TOKEN_BYTES)
    else:
        count = model.counter.count(data.decode(), len(data[: match.shared_bytes].decode(errors="ignore")))
    frame = model.counter.frame_tokens if isinstance(prompt.content, str) else 0
    tokens, shared_tokens = count.tokens + frame, count.shared_tokens and count.shared_tokens + frame
    cached_blocks = min(shared_tokens // block_size, reusable_blocks(tokens, block_size))
    return Usage(tokens, block_size * cached_blocks, count.refusal)
