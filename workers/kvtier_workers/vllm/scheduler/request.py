"""A vLLM request as a chain of our blocks."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block
from kvtier.core.groups import partial_in_group, partial_key
from kvtier.core.keys import Key, block_keys, pack_tokens
from kvtier.core.modes import CacheMode
from kvtier_workers.bridge.request import CacheRequest
from kvtier_workers.vllm.media import media_extras
from kvtier_workers.vllm.messages import Ticket
from kvtier_workers.vllm.scheduler.layout import GroupLayout, PageHash
from kvtier_workers.vllm.versions import may_read


@dataclass(frozen=True, slots=True)
class Promise:
    """Where a request will resume, and which pages it needs from below for that."""

    tokens: int
    pages: list[tuple[int, int]]  # by part and depth, those of the spine first
    on_device: dict[tuple[int, int], int] = field(default_factory=dict)  # the slots of others, past vLLM's own hit
    tail: list[Key] = field(default_factory=list)  # the keys of a partial block's pages, by part


@dataclass(slots=True)
class Admission:
    """From an admission to the end, a preemption, or a load that was all or nothing and has failed."""

    preemptions: int
    may_load: bool = True
    admitted: bool = False
    device_blocks: int = 0  # that vLLM found by itself
    promise: Promise | None = None
    is_searched: bool = False  # `promise` is for the question that vLLM is about to ask
    local_tokens: int = 0  # that vLLM counts as its own hit
    reached: int = 0  # the tokens for which it has slots, those included
    loaded: dict[Key, Block] = field(default_factory=dict)
    resumed_at: int | None = None  # the token with which its first step begins
    sealed: list[Entry] = field(default_factory=list)
    settled: int = 0  # blocks that are sealed, or will never be
    points: list[int] = field(default_factory=list)  # see `resume_points`
    prefilled: int = 0  # where its latest chunk of several tokens ends
    leaves: dict[Key, Entry] = field(default_factory=dict)  # that are sealed
    held_point: int = 0
    held: dict[tuple[int, int], Any] = field(default_factory=dict)  # vLLM's blocks, by part and depth


class RequestChain(CacheRequest):
    """`request` is vLLM's own. `drop_unlisted` takes pages from vLLM's cache."""

    def __init__(
        self,
        request: Any,
        ticket: Ticket,
        layout: GroupLayout,
        drop_unlisted: Callable[[list[PageHash]], None],
        lookahead: int = 0,
    ) -> None:
        super().__init__(request.request_id, ticket.params, block_size := layout.block_size, layout.groups)
        self.layout = layout
        self._drop_unlisted = drop_unlisted
        self._lookahead = lookahead
        self._left = False
        self.request = request
        self.ticket_id = ticket.ticket_id
        self.admission = Admission(request.num_preemptions)
        self.reported = False
        self.scheduled_tokens = 0  # in all its steps
        self._extras, most_blocks = media_extras(request.mm_features, block_size, lookahead)
        self._most_blocks = 0 if self.params.mode == CacheMode.OFF else most_blocks
        self.grow()

    @property
    def reusable_keys(self) -> list[Key]:
        return super().reusable_keys if may_read(self.request) else []

    @property
    def token_count(self) -> int:
        return int(self.request.num_tokens)

    @property
    def known_tokens(self) -> int:
        """Those whose KV is decided. A draft's at the last few depends on tokens that are yet to be sampled."""
        return max(self.token_count - self._lookahead, 0)

    @property
    def tail_end(self) -> int:
        """Where vLLM caches the prompt's last page, which may be inside a block."""
        end = max(self.request.num_prompt_tokens - max(self._lookahead, 1), 0)
        return int(end - end % self.layout.hash_tokens)

    @property
    def tail_depth(self) -> int:
        """Of the block that has that page."""
        return max(self.tail_end - 1, 0) // self.block_size

    @property
    def missing_slots(self) -> int:
        """What it may yet take for its tokens and the next block of its answer."""
        size, admission = self.block_size, self.admission
        reached = max(admission.reached, admission.device_blocks * size)
        return self.layout.more_slots((self.token_count // size + 2) * size, reached)

    @property
    def hit_blocks(self) -> int:
        """Of a request that runs. Those that another connector has loaded are new to us."""
        admission = self.admission
        return (admission.resumed_at or 0) // self.block_size if admission.loaded else admission.device_blocks

    def page_hash(self, depth: int, part: int = 0) -> PageHash:
        return self.layout.page_hash(self.request.block_hashes, part, depth)

    def page_hashes(self, first: int = 0, end: int | None = None) -> list[PageHash]:
        return self.layout.page_hashes(self.request.block_hashes, first, end)

    def tail_keys(self, tokens: int) -> list[Key]:
        """For each part, the key of its page for the partial block that ends there. Empty if that can have none."""
        depth = tokens // self.block_size
        if not self.uses_partials or tokens > self.known_tokens or depth >= self._most_blocks or depth > len(self.keys):
            return []
        packed = pack_tokens(self.request.all_token_ids[depth * self.block_size : tokens + self._lookahead])
        key = partial_key(self._parent(depth), packed, extras=self._extras.get(depth, b""))
        return [key, *(partial_in_group(key, part) for part in range(1, len(self.layout.parts)))]

    def grow(self) -> None:
        """Add the keys of the blocks that have become full."""
        start, size = len(self.keys), self.block_size
        if (end := int(min(self.known_tokens // size, self._most_blocks))) > start:
            tokens = pack_tokens(self.request.all_token_ids[start * size : end * size + self._lookahead])
            extras = {depth - start: extra for depth, extra in self._extras.items()}
            self.add_keys(block_keys(self._parent(start), tokens, size, extras, self._lookahead))

    def leave_cache(self) -> None:
        """Under a salt of its own, vLLM finds nothing for it, and nobody finds what vLLM caches of it."""
        if self._left:
            return
        super().leave_cache()
        self._most_blocks, self._left = 0, True
        self._drop_unlisted(self.page_hashes())
        self.request.cache_salt = secrets.token_hex(32)
        self.request.block_hashes.clear()
        self.request.update_block_hashes()

    def _parent(self, depth: int) -> Key:
        return self.keys[depth - 1] if depth else self.params.root
