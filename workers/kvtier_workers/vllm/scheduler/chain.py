"""A vLLM request as a chain of our blocks."""

import math
import re
import secrets
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block
from kvtier.core.keys import Key, block_keys, digest_fields, pack_tokens, reusable_blocks
from kvtier.core.modes import CacheMode
from kvtier_workers.messages import Report, Submit
from kvtier_workers.vllm.versions import may_read

# Any other name of an image is the client's own or a serial number, and may mean another image after a restart.
_CONTENT_DIGEST = re.compile(r"[0-9a-f]{64,128}")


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


class Chain:
    """`drop_unlisted` takes blocks from vLLM's cache by their hashes."""

    def __init__(
        self, request: Any, ticket: Submit, block_size: int, drop_unlisted: Callable[[list[bytes]], None]
    ) -> None:
        self._drop_unlisted = drop_unlisted
        self._left = False
        self.request = request
        self.request_id: str = request.request_id
        self.ticket = ticket
        self.tenant = ticket.owner.tenant
        self.writes = ticket.cache_mode == CacheMode.ON
        self.keys: list[Key] = []
        self.purged_keys: frozenset[Key] = frozenset()  # in its lifetime; its answer may yet reach one
        self.stay = Admission(request.num_preemptions)
        self.report = Report()
        self.admitted_at: float | None = None  # the first time
        self.reported = False
        self.scheduled_tokens = 0  # in all its steps
        self._block_size = block_size
        self._extras, most_blocks = _media_extras(request.mm_features, block_size)
        self._most_blocks = 0 if ticket.cache_mode == CacheMode.OFF else most_blocks
        self.grow()

    @property
    def reusable_keys(self) -> list[Key]:
        if not may_read(self.request):
            return []
        return self.keys[: reusable_blocks(self.request.num_tokens, self._block_size)]

    @property
    def missing_slots(self) -> int:
        """What it may yet take for its tokens and the next block of its answer."""
        return int(self.request.num_tokens) // self._block_size + 2 - max(self.stay.slots, self.stay.device_blocks)

    def block(self, depth: int) -> Block:
        ticket, parent = self.ticket, self.keys[depth - 1] if depth else None
        times_s = (ticket.arrived_wall_at, ticket.arrived_wall_at + ticket.policy.max_age_s)
        return Block(self.keys[depth], parent, depth, ticket.owner, *times_s)

    def grow(self) -> None:
        """Add the keys of the blocks that have become full."""
        start, size = len(self.keys), self._block_size
        if (end := int(min(self.request.num_tokens // size, self._most_blocks))) > start:
            tokens = pack_tokens(self.request.all_token_ids[start * size : end * size])
            extras = {depth - start: extra for depth, extra in self._extras.items()}
            self.keys += block_keys(self.keys[-1] if start else self.ticket.root, tokens, size, extras)
            if not self.purged_keys.isdisjoint(self.keys[start:]):
                self.leave_cache()

    def leave_cache(self) -> None:
        """From now on it is as with the cache off. It keeps the KV that it has.

        Under a salt of its own, vLLM finds nothing for it, and nobody finds what vLLM caches of it.
        """
        if self._left:
            return
        self.keys, self.writes, self._most_blocks, self._left = [], False, 0, True
        self._drop_unlisted(self.request.block_hashes)
        self.request.cache_salt = secrets.token_hex(32)
        self.request.block_hashes.clear()
        self.request.update_block_hashes()


def _media_extras(features: list[Any], block_size: int) -> tuple[dict[int, bytes], float]:
    """For each block, the images, sounds and videos in it; and how many blocks can have keys."""
    extras: dict[int, bytes] = {}
    most_blocks = math.inf
    for feature in features:
        offset, length = feature.mm_position.offset, feature.mm_position.length
        if not (match := _CONTENT_DIGEST.fullmatch(feature.mm_hash or feature.identifier or "")):
            most_blocks = min(most_blocks, offset // block_size)
            continue
        extra = digest_fields(media=match[0].encode(), place=struct.pack("<II", offset, length))
        for depth in range(offset // block_size, (offset + length - 1) // block_size + 1):
            extras[depth] = extras.get(depth, b"") + extra
    return extras, most_blocks
