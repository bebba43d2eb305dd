"""The words that every tier shares."""

import math
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from kvtier.core.keys import Key


class Tier(IntEnum):
    """Fastest first. The values are the bits of `BlockEvent.tiers`."""

    DEVICE = 1
    HOST = 2
    DISK = 4
    PEER = 8  # only as where a block came from; no worker announces it


class RemovalCause(IntEnum):
    """Why a block left a tier. The values are those of the proto's `RemovalCause`."""

    EVICTED = 1
    FAILED = 2
    ORPHANED = 3
    EXPIRED = 4
    PURGED = 5


class Owner(Struct, frozen=True, array_like=True, gc=False):
    tenant: str
    generation: str


class Block(Struct, frozen=True, array_like=True, gc=False):
    """A block's identity and its place in a chain: one deeper than its parent. The first has depth 0 and no parent.

    The Unix times travel with its bytes from tier to tier, so no copy makes a block younger. So does `memory_only`,
    which keeps it off every disk. A copy without that mark shows that some request has allowed the disk.
    """

    key: Key
    parent: Key | None
    depth: int
    owner: Owner
    created_at: float = 0.0
    expires_at: float = math.inf
    memory_only: bool = False

    def shifted(self, by_s: float) -> "Block":
        """As a clock that is so far ahead would describe it."""
        return replace(self, created_at=self.created_at + by_s, expires_at=self.expires_at + by_s)


class Policy(Struct, frozen=True, gc=False):
    """An owner's present rules."""

    max_age_s: float = math.inf
    memory_only: bool = False
    retention_quota_blocks: int | None = None

    def within(self, other: "Policy") -> "Policy":
        """The stricter of each rule."""
        quotas = [rules.retention_quota_blocks for rules in (self, other) if rules.retention_quota_blocks is not None]
        max_age_s = min(self.max_age_s, other.max_age_s)
        return Policy(max_age_s, self.memory_only or other.memory_only, min(quotas, default=None))


class Change(Struct, frozen=True, array_like=True, gc=False):
    """A block entered a tier, or left it for the cause given."""

    block: Block
    tier: Tier
    removed: RemovalCause | None = None


class Peer(Struct, frozen=True, array_like=True):
    """A sibling that is thought to hold the first `blocks` blocks of a chain."""

    address: str
    blocks: int
    writes: bool = True  # if not, they stay off the disk
    partial_tokens: int = 0  # and a partial block of so many after them
