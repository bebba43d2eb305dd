"""Where a fetch gets its blocks: the contract that the host pool, the disk and peers all meet."""

from collections.abc import Callable
from typing import Protocol

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Tier
from kvtier.store.messages import Fetch, FetchEndReason

# Gets a block's entry in the host pool. If the block did not come: None, and the reason, unless the source lacked it.
OnBlock = Callable[[Entry | None, FetchEndReason | None], None]


class BlockSource(Protocol):
    """One tier, as one fetch reads it. An `index` counts the fetch's keys.

    A source says nothing of its speed. The fetch times how long it waits for each `tier`, and the engine turns that
    into the cost of a read, by which it names the tiers to `skip`.
    """

    tier: Tier

    def has(self, index: int) -> bool:
        """Whether it has the block, or is thought to."""

    def refusal(self, now: float) -> FetchEndReason | None:
        """Why the fetch must end here, instead of reading a block that it has."""

    def read(self, index: int, most: int, on_block: OnBlock) -> int:
        """Start to bring up to `most` blocks into the host pool, and return how many. 0 means "try later".

        It calls `on_block` once for each of them, in order, at once or later. A read cannot be taken back.
        It must not publish a block that is too old, or that a purge may have meant while the read was under way.
        """

    def is_reading(self) -> bool:
        """Whether it has reads in flight, for this fetch or for others."""

    def is_queueing(self) -> bool:
        """Whether, since the last call, it has ended reads that this fetch waits behind. That is no stall."""

    def close(self, now: float, *, was_slow: bool, delivered: bool) -> None:
        """The fetch has ended: while it waited for this source too long, or with nothing lost, or neither."""


OpenSource = Callable[[Fetch], BlockSource]
