"""A vLLM request as a chain of our blocks."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block
from kvtier.core.keys import Key, block_keys, pack_tokens
from kvtier.core.modes import CacheMode
from kvtier_workers.bridge.request import CacheRequest
from kvtier_workers.vllm.media import media_extras
from kvtier_workers.vllm.messages import Ticket
from kvtier_workers.vllm.versions import may_read


@dataclass(slots=True)
class Admission:
    """From an admission to the end or a preemption."""

    preemptions: int
    admitted: bool = False
    device_blocks: int = 0  # that vLLM found by itself
    slots: int = 0  # that it holds, those included
    loaded: dict[Key, Block] = field(default_factory=dict)
    sealed: list[Entry] = field(default_factory=list)
    settled: int = 0  # blocks that are sealed, or will never be


class RequestChain(CacheRequest):
    """`request` is vLLM's own. `drop_unlisted` takes blocks from vLLM's cache by their hashes."""

    def __init__(
        self,
        request: Any,
        ticket: Ticket,
        block_size: int,
        drop_unlisted: Callable[[list[bytes]], None],
        lookahead: int = 0,
    ) -> None:
        super().__init__(request.request_id, ticket.params, block_size)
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
    def missing_slots(self) -> int:
        """What it may yet take for its tokens and the next block of its answer."""
        return self.token_count // self.block_size + 2 - max(self.admission.slots, self.admission.device_blocks)

    def grow(self) -> None:
        """Add the keys of the blocks that have become full."""
        start, size = len(self.keys), self.block_size
        if (end := int(min(self.known_tokens // size, self._most_blocks))) > start:
            tokens = pack_tokens(self.request.all_token_ids[start * size : end * size + self._lookahead])
            extras = {depth - start: extra for depth, extra in self._extras.items()}
            self.add_keys(
                block_keys(self.keys[-1] if start else self.params.root, tokens, size, extras, self._lookahead)
            )

    def leave_cache(self) -> None:
        """Under a salt of its own, vLLM finds nothing for it, and nobody finds what vLLM caches of it."""
        if self._left:
            return
        super().leave_cache()
        self._most_blocks, self._left = 0, True
        self._drop_unlisted(self.request.block_hashes)
        self.request.cache_salt = secrets.token_hex(32)
        self.request.block_hashes.clear()
        self.request.update_block_hashes()
