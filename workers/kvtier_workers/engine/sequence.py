"""A request inside the engine."""

import sys
from dataclasses import dataclass

from kvtier.core.blocks import Block
from kvtier.core.keys import Key, block_keys, pack_tokens, reusable_blocks, unpack_tokens
from kvtier.core.modes import CacheMode
from kvtier_workers.bridge.transfers import Load
from kvtier_workers.engine.block_table import BlockTable
from kvtier_workers.messages import Report, Submit


class Sequence:
    """`table` is set while it runs. `computed` counts the tokens whose KV is in that table.

    The next `launched` tokens are in steps that have not completed. The last of them may not be in `tokens` yet.
    """

    table: BlockTable

    def __init__(self, request: Submit, block_size: int, max_length: int = sys.maxsize) -> None:
        self.request_id = request.request_id
        self.sampling = request.sampling
        self.arrived_at = request.arrived_at
        self.adapter_digest = request.adapter_digest
        self.grammar = request.grammar
        self.grammar_state: object = None  # the runner's own, kept across preemptions
        self.tokens = unpack_tokens(request.packed_tokens)
        self.prompt_tokens = len(self.tokens)
        self.answer_start = self.prompt_tokens - request.answered_tokens
        self.max_length = min(self.prompt_tokens + self.sampling.max_tokens, max_length)  # with its whole answer
        self.peer = request.peer
        self.writes = request.cache_mode == CacheMode.ON
        self.keys = (
            [] if request.cache_mode == CacheMode.OFF else block_keys(request.root, request.packed_tokens, block_size)
        )
        self.owner = request.owner
        self.tenant = request.owner.tenant
        self.policy = request.policy
        self.retention = request.retention if self.writes else ()
        self.load_only = request.load_only
        self.purged_keys: frozenset[Key] = frozenset()  # in its lifetime; its answer may yet reach one
        self.computed = 0
        self.launched = 0
        self.spare_slots: list[int] = []  # no longer in its table, but a launched step reads them
        self.ended = False
        self.expected_cached = request.expected_cached_tokens  # the router's word, until the tiers have had theirs
        self.load: Load | None = None
        self.admitted_at: float | None = None  # the first time; it may be preempted and admitted again
        self.report = Report()
        self.reported_hits = False
        self._root = request.root
        self._times_s = (request.arrived_wall_at, request.arrived_wall_at + request.policy.max_age_s)
        self._block_size = block_size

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
        return -(-self.length // self._block_size)

    @property
    def reusable_keys(self) -> list[Key]:
        return self.keys[: reusable_blocks(len(self.tokens), self._block_size)]

    def block(self, depth: int) -> Block:
        return Block(self.keys[depth], self.keys[depth - 1] if depth else None, depth, self.owner, *self._times_s)

    def append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        if self.writes and len(self.tokens) % self._block_size == 0:
            parent = self.keys[-1] if self.keys else self._root
            self.keys += block_keys(parent, pack_tokens(self.tokens[-self._block_size :]), self._block_size)
            if self.keys[-1] in self.purged_keys:
                self.leave_cache()

    def leave_cache(self) -> None:
        """From now on it is as with the cache off. It keeps the KV that it has."""
        self.keys, self.writes, self.retention, self.peer = [], False, (), None

    def will_seal(self, key: Key, depth: int) -> bool:
        """Whether this running sequence is about to put that block on the device."""
        if not (self.writes or self.load):
            return False
        return len(self.table.sealed) <= depth < len(self.keys) and self.keys[depth] == key


@dataclass(frozen=True, slots=True)
class Work:
    """Tokens [start, end) of a sequence, in one step. The step `samples` if they are its last."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
