"""A few digests of one prompt, to compare it with its owner's earlier ones. None can be turned back into text.

All are salted by this process. All but `start` depend on the `cache_salt`, so they match nothing sent under another.
A run is `RUN_TOKENS` consecutive tokens.
"""

import enum
import functools

import numpy as np

from kvtier.core.keys import TOKEN_BYTES, Key
from kvtier.core.watch_digest import Words
from kvtier_router.request import AfterTool, Chat, ChatPosition
from kvtier_router.routing.request_state import PreparedRequest

OPENING_TOKENS = 128
RUN_TOKENS = 48
STRIDE_TOKENS = 16
REACH_TOKENS = 512
FORK_BRANCHES = 3
_BASE = 0x9E3779B97F4A7C15


class _Kind(enum.IntEnum):
    OPENING = enum.auto()
    ASKED = enum.auto()
    ENDED = enum.auto()
    BRANCH = enum.auto()
    ENDING = enum.auto()
    TRIED = enum.auto()
    PART = enum.auto()


class PromptSketch:
    """The digests of one prompt. keys[depth] is the missing block: the first that no worker holds."""

    def __init__(self, prepared: PreparedRequest, keys: list[Key], depth: int) -> None:
        self._prepared = prepared
        self._keys = keys
        self._depth = depth
        self._size = prepared.model.block_size
        self._run = max(RUN_TOKENS, self._size)  # so that no run lies within the start that two prompts share
        self._parent = keys[depth - 1] if depth else prepared.root
        self._reusable = prepared.reusable_blocks

    def start(self) -> int:
        """The prompt's opening, under any cache_salt. Only an operator's explanation may compare it."""
        tokens = min(OPENING_TOKENS, self._reusable * self._size)
        return hash(self._content(0, tokens))

    def openings(self) -> tuple[int, int]:
        """The prompt's opening: under this cache_salt with any model, and in this very namespace."""
        prepared, start = self._prepared, self.start()
        return hash((_Kind.OPENING, start, prepared.request.cache_salt, 0)), hash((_Kind.OPENING, start, prepared.root))

    def repeats(self) -> list[int]:
        """If either was seen, the missing block has been computed before."""
        return [hash((_Kind.ASKED, self._keys[self._depth])), hash((_Kind.ENDED, self._keys[-1]))]

    def tried(self) -> int:
        """If seen, a prompt with the missing block was routed before, so matching runs may be this prompt's own."""
        return hash((_Kind.TRIED, self._keys[self._depth]))

    def ended_here(self) -> int:
        """If seen, a prompt ended within the missing block, so what follows in the cache may be its answer."""
        return hash((_Kind.ENDED, self._parent))

    def branches(self) -> list[int]:
        """The number of these that were seen is the number of prompts that have branched off at this block."""
        return [hash((_Kind.BRANCH, self._parent, number)) for number in range(FORK_BRANCHES)]

    def ending(self) -> list[int]:
        """The prompt's last run, if that lies beyond the missing block."""
        prepared, end = self._prepared, self._prepared.prompt_tokens
        if end - self._run < (self._depth + 1) * self._size:
            return []
        return [hash((_Kind.ENDING, prepared.root, self._content(end - self._run, end)))]

    def runs(self) -> list[int]:
        """A rolling hash of the run at each token from the missing block on, within reach."""
        start, run = self._depth * self._size, self._run
        tokens = np.frombuffer(self._content(start, start + REACH_TOKENS + run), "<u4")
        if len(tokens) < run:
            return []
        hashes = np.correlate(tokens, _powers(run))
        digests: list[int] = (hashes.view(np.int64) ^ hash(self._parent)).tolist()
        return digests

    def part(self, chat: Chat, position: ChatPosition) -> int:
        if isinstance(position, AfterTool):
            return hash((_Kind.PART, self._prepared.root, repr(chat.tools[position.index])))
        return hash((_Kind.PART, self._prepared.root, str(chat.messages[position.index].get("content"))))

    def _content(self, start: int, end: int) -> bytes:
        """Those tokens. An image's are the same for every picture, so they are made to differ with the file."""
        packed = self._prepared.packed_tokens[start * TOKEN_BYTES : end * TOKEN_BYTES]
        if not self._prepared.images:
            return packed
        tokens = np.frombuffer(packed, "<u4").copy()
        for image in self._prepared.placed_images:
            if image.offset < end and (stop := image.offset + image.length - start) > 0:
                tokens[max(image.offset - start, 0) : stop] ^= int.from_bytes(image.digest[:TOKEN_BYTES])
        return tokens.tobytes()


@functools.lru_cache(16)
def _powers(count: int) -> Words:
    """Of the base, modulo 2^64."""
    return np.full(count, _BASE, np.uint64).cumprod(dtype=np.uint64)
