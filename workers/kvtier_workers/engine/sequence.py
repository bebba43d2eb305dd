"""A request inside the engine."""

import bisect
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from kvtier.cache.directory import Lease
from kvtier.core.blocks import Block
from kvtier.core.keys import Key, block_keys, pack_tokens, unpack_tokens
from kvtier.core.modes import CacheMode
from kvtier_workers.bridge.request import CacheRequest
from kvtier_workers.engine.block_table import BlockTable
from kvtier_workers.engine.groups.paging import PLAIN, Paging
from kvtier_workers.messages import Submit


@dataclass(slots=True)
class TailState:
    """What a running sequence has to do with partial blocks (see `tails.reuse`)."""

    source: Lease | None = None  # the pages that it resumes within, until a step has copied them
    loaded: dict[Key, Block] = field(default_factory=dict)  # into its own pages
    has_all: bool = False  # the cache had its prompt's last token too
    prompt_slots: list[int] = field(default_factory=list)  # for a copy of its prompt's tail
    written: int = 0  # where its latest step ended, even if that one was thrown away


class Sequence(CacheRequest):
    """`table` is set while it runs. `computed` counts the tokens whose KV is in that table.

    The next `launched` tokens are in steps that have not completed. The last of them may not be in `tokens` yet.
    """

    table: BlockTable

    def __init__(self, request: Submit, block_size: int, max_length: int = sys.maxsize, paging: Paging = PLAIN) -> None:
        super().__init__(request.request_id, request.cache, block_size, paging.groups)
        self._paging = None if paging.is_plain else paging
        self.caller = request.cache.caller
        self.sampling = request.sampling
        self.arrived_at = request.cache.arrived_at
        self.adapter_digest = request.adapter_digest
        self.grammar = request.grammar
        self.awaits_mask = False  # it stays out of steps, and is not admitted
        self.is_unmasked = False  # the token that a step is drawing had no mask, so it must be drawn again
        self.tokens = unpack_tokens(request.packed_tokens)
        self.prompt_tokens = len(self.tokens)
        self.answer_start = self.prompt_tokens - request.answered_tokens
        self.max_length = min(self.prompt_tokens + self.sampling.max_tokens, max_length)  # with its whole answer
        if request.cache.mode != CacheMode.OFF:
            self.keys = block_keys(request.cache.root, request.packed_tokens, block_size)
        self.load_only = request.load_only
        self.computed = 0
        self.most_computed = 0  # before any preemption
        self.launched = 0
        self.spare_slots: list[int] = []  # no longer in its table, but a launched step reads them
        self.points: list[int] = []  # after how many blocks it is yet to keep its groups' pages, rising
        self.is_resuming = False  # it has groups, and where it begins is still open
        self.lacked_room = False  # for its own copy of a cached spine that it could not resume from
        self.tail = TailState()
        self.uses_partials &= not paging.has_state  # a snapshot cannot be cut back to an earlier token
        self.ended = False
        self.expected_cached = request.expected_cached_tokens  # the router's word, until the tiers have had theirs
        self.reported_hits = False
        self.adjusts = bool(self.sampling.logit_bias or self.sampling.min_tokens) or self.sampling.has_penalties
        self.unscored = self.prompt_tokens - 1 if self.sampling.prompt_logprobs else 0  # in no launched step yet
        self.prompt_logprobs: list[bytes] = []  # a part for each chunk of the prompt, until the first token takes them

    @property
    def token_count(self) -> int:
        return len(self.tokens)

    @property
    def needs_all_logits(self) -> bool:
        """Those of its prompt, which the cache does not have."""
        return self.sampling.prompt_logprobs and not self.generated

    @property
    def reusable_keys(self) -> list[Key]:
        return [] if self.needs_all_logits else super().reusable_keys

    @property
    def loading(self) -> bool:
        return self.is_resuming or self.load is not None

    @property
    def may_end(self) -> bool:
        return len(self.tokens) - self.answer_start >= self.sampling.min_tokens

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def next_start(self) -> int:
        return self.computed + self.launched

    @property
    def length(self) -> int:
        """Its tokens, with the one that a launched step is drawing, unless that is sure to be the last."""
        if not self.launched:
            return len(self.tokens)
        return max(len(self.tokens), min(self.next_start + 1, self.max_length - 1))

    @property
    def decoding(self) -> bool:
        start = self.computed + self.launched
        return start >= self.prompt_tokens and start >= len(self.tokens) - 1

    @property
    def expected_start(self) -> int:
        """Where the rest of its prefill will begin."""
        return max(self.next_start, self.expected_cached)

    @property
    def slots_needed(self) -> int:
        blocks = -(-self.length // self.block_size)
        return self._paging.pages(blocks, prefilling=not self.generated) if self._paging else blocks

    def chunk_end(self, start: int, end: int) -> int:
        """Where to end a chunk that could go up to `end`.

        State is known only where a chunk ends. So that is at the next resume point, and never within a later block.
        """
        size = self.block_size
        if not (self._paging and self._paging.has_state and self.writes) or end // size == start // size:
            return end
        index = bisect.bisect_right(self.points, start // size)
        return min([end // size, *self.points[index : index + 1]]) * size

    def append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        if self.writes and len(self.tokens) % self.block_size == 0:
            parent = self.keys[-1] if self.keys else self.params.root
            self.add_keys(block_keys(parent, pack_tokens(self.tokens[-self.block_size :]), self.block_size))

    def packed_block(self, depth: int) -> bytes:
        return pack_tokens(self.tokens[depth * self.block_size : (depth + 1) * self.block_size])

    def parent_of(self, depth: int) -> Key:
        return self.keys[depth - 1] if depth else self.params.root

    def block_of(self, key: Key, depth: int) -> Block:
        """One that was loaded keeps its age."""
        if loaded := self.tail.loaded.get(key):
            return replace(loaded, memory_only=loaded.memory_only and self.memory_only)
        return super().block_of(key, depth)

    def will_seal(self, key: Key, depth: int) -> bool:
        """Whether this running sequence is about to put that block on the device."""
        if not (self.writes or self.load):
            return False
        return len(self.table.sealed) <= depth < len(self.keys) and self.keys[depth] == key


class PageCopy(NamedTuple):
    """The target slot gets the source's first `tokens`, and zeros after them."""

    source: int
    target: int
    tokens: int


class Work(Struct, frozen=True):
    """Tokens [start, end) of a sequence, in one step. The step `samples` if they are its last."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    copies: tuple[PageCopy, ...] = ()  # in order, before the pass
