"""What a store and its transport say to each other, to move blocks from one worker's host pool to another's.

    receiver's store             transport            source's store
      PeerFetch ───────────────────▶  PeerRead ─────────▶  (reads from disk what the host pool lacks)
                                      ◀─────── PeerBlocks  any number, until `last`
                         (copies slot to slot)
      ◀────────────────── PeerFetched  Sent ─────────────▶  after each block, or after several
      ◀─────────── PeerFetched `last`  EndPeerRead ──────▶  always, and also before the last PeerBlocks

In a handover the receiver gets a `ReceiveHandover`, fetches what it lacks, and answers `HandoverReceived`.

Workers' clocks need not agree. So a block's times travel counted from the moment of its sending, and the receiver
counts them from the moment of its asking, which was earlier. A transfer can thus only make a block older.

Fetches from one address are served in order. None can be taken back: the transport ends each with a last
`PeerFetched`, within a deadline of its own. A source that lacks a block ends the run there, which is no failure.
The store's side is `Store(to_peers=...)` and `Store.handle_peer`, then `advance`. Neither answers within a call.
"""

from typing import Annotated

from msgspec import Meta, Struct

from kvtier.core.blocks import Block
from kvtier.core.keys import Key
from kvtier.core.message import Message
from kvtier.core.purge_target import NO_PURGES


class PeerFetch(Message, frozen=True):
    """Fill `slots` with as long a prefix of these blocks as the peer has."""

    fetch_id: int
    address: str
    keys: list[Key]
    slots: list[int]
    log_digest: bytes = NO_PURGES  # of the purge log; a source whose own differs gives nothing


class PeerFetched(Message, frozen=True):
    """A fetch's next slots are complete. After the last, the transport touches none of the others."""

    fetch_id: int
    blocks: list[Block]  # as the peer describes them
    last: bool
    problem: str = ""  # with the last, if the fetch failed


class PeerRead(Message, frozen=True):
    read_id: int
    keys: list[Key]
    log_digest: bytes = NO_PURGES


class PeerBlocks(Message, frozen=True):
    """A peer read's next blocks, in order. The transport may read each slot until it reports it sent."""

    read_id: int
    blocks: list[Block]
    slots: list[int]
    last: bool


class Sent(Message, frozen=True):
    """The transport is done with the next so many slots."""

    read_id: int
    count: int


class EndPeerRead(Message, frozen=True):
    """The transport is done with all slots, those of a `PeerBlocks` that it has not seen included."""

    read_id: int


_Seconds = Annotated[int, Meta(ge=0)]


class Hold(Struct, frozen=True, array_like=True):
    """For how much longer so many consecutive blocks are pinned and retained. A hit renews the latter to `ttl_s`."""

    blocks: Annotated[int, Meta(ge=1)]
    pinned_s: _Seconds
    retained_s: _Seconds
    ttl_s: _Seconds


class HandoverRun(Struct, frozen=True, array_like=True):
    """Consecutive blocks that a draining worker offers, and then leaves. Their ancestors were offered before them."""

    keys: list[Key]
    parent: Key | None  # this and `depth` are those of the first
    depth: int
    tenant: str
    idle_s: float
    writes: bool  # if not, they stay off the disk
    holds: list[Hold] = []  # from the first block on


class ReceiveHandover(Message, frozen=True):
    handover_id: int
    address: str
    handovers: list[HandoverRun]
    timeout_s: float


class HandoverReceived(Message, frozen=True):
    handover_id: int
    blocks: int


class CallerRefused(Message, frozen=True):
    """The listener has turned a caller away."""

    problem: str


ToPeers = PeerFetch | PeerBlocks | HandoverReceived
FromPeers = PeerFetched | PeerRead | Sent | EndPeerRead | ReceiveHandover | CallerRefused
