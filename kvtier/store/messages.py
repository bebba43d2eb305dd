"""What an engine and the store say to each other. Bytes never travel here, only slots of the host pool.

engine                      store                        disk
  Fetch ───────────────────▶  Read ─────────────────────▶
  ◀─────────────────── Found  ◀───────────────── ReadDone
  (copies host to device)
  Release ─────────────────▶
  Offer ───────────────────▶
  ◀─────────────────── Grant
  (copies device to host)
  Release ─────────────────▶  Write ────────────────────▶
                              ◀──────────────── WriteDone
"""

from typing import Literal

from msgspec import field

from kvtier.core.blocks import Block, Owner, Peer, Policy, Tier
from kvtier.core.keys import Key
from kvtier.core.message import Message
from kvtier.core.purge_target import PurgeTarget

# Why a fetch ended at a block that the store held, or that a peer was thought to hold.
FetchEndReason = Literal["skipped", "failed", "stalled"]


class Touch(Message, frozen=True):
    """A request uses this chain, and the leaves that it resumes from. Its other messages follow this one's policy."""

    keys: list[Key]
    used_at: float
    tenant: str
    policy: Policy
    again: bool = False  # it was preempted, so this is no reuse
    retention: tuple[tuple[int, float], ...] = ()  # blocks and seconds, if it will neither load nor offer its head


class Fetch(Message, frozen=True):
    """Bring as long a prefix of these blocks as there is into the host pool, using none of the tiers in `skip`."""

    fetch_id: int
    keys: list[Key]
    used_at: float
    skip: tuple[Tier, ...] = ()
    peer: Peer | None = None  # its `blocks` count from the first of `keys`
    tenant: str = ""
    parent: Key | None = None  # this and `depth` are those of the first of `keys`
    depth: int = 0
    endings: dict[int, Key] = field(
        default_factory=dict
    )  # by index: a partial block to end with, if that one is lacking


class EndFetch(Message, frozen=True):
    fetch_id: int
    too_slow: bool = False


class Found(Message, frozen=True):
    """A fetch's next blocks, in order. The engine may read the slots until it releases the lease.

    The first comes at once, and another whenever `paused` or `waits_for` changes, with or without blocks.
    """

    fetch_id: int
    lease_id: int | None
    blocks: list[Block]
    slots: list[int]
    tiers: list[Tier]
    last: bool
    waited_s: dict[Tier, float] = field(default_factory=dict)  # for each source, since the fetch began
    waits_for: Tier | None = None  # the source of the next block
    paused: bool = False  # until the engine returns host slots; that time is no source's
    end_reason: FetchEndReason | None = None


class Offer(Message, frozen=True):
    """The engine keeps these blocks on the device until the last grant, for the store to take what it lacks.

    They are a stretch of one chain, head first, and then leaves. A `spill` says that they are among the device's next
    victims, until a `Touch` or a plain offer names them again. It is no use of them, and `used_at` is that of their
    last one.
    """

    offer_id: int
    blocks: list[Block]
    ttls_s: list[float]  # for how long to retain each; 0 for not at all
    used_at: float
    spill: bool = False


class EndOffer(Message, frozen=True):
    """The engine needs the offer's device slots: grant what can be granted now, and no more."""

    offer_id: int


class Grant(Message, frozen=True):
    """Copy the offer's blocks at `indexes` to `slots`. Releasing the lease says that they are complete."""

    offer_id: int
    lease_id: int | None
    indexes: list[int]
    slots: list[int]
    last: bool
    spill_blocks: int = 0  # how many of its next victims the device may spill ahead


class Release(Message, frozen=True):
    lease_id: int


class WatchPartials(Message, frozen=True):
    """Send `Partials`: for all that there are, and from then on for each change."""


class Partials(Message, frozen=True):
    """The spine's partial blocks that have entered or left the tiers.

    Each is its parent, or its tenant's name if it has none; its key; and how many more copies there are now.
    """

    changes: list[tuple[bytes, Key, int]]


class Purge(Message, frozen=True):
    """Drop the target from the device. Its requests, and those that come before `EndPurge`, go on without the cache."""

    command_id: int
    target: PurgeTarget


class EndPurge(Message, frozen=True):
    command_id: int


class Retire(Message, frozen=True):
    """From now on the requests of these owners, and of no others, get no cache."""

    owners: frozenset[Owner]


class Rules(Message, frozen=True):
    """All owners that have any rule, in place of those named before. No request's own rules relax these."""

    policies: dict[str, Policy]


class Flush(Message, frozen=True):
    """Offer what the device has of this stretch of a chain, and of the leaves after it."""

    command_id: int
    keys: list[Key]
    used_at: float


class Done(Message, frozen=True):
    """The answer to a `Purge` or a `Flush`, and the blocks that it found. A flush counts the spine up to a gap."""

    command_id: int
    blocks: int


Command = Purge | EndPurge | Retire | Rules | Flush
FromEngine = Touch | Fetch | EndFetch | Offer | EndOffer | Release | Done | WatchPartials
ToEngine = Found | Grant | Partials
