"""What a store and its transport say to each other, to move blocks from one worker's host pool to another's.

    receiver's store        transport        source's store
      Pull ───────────────────▶  Borrow ───────────▶  (reads from disk what the host pool lacks)
                                 ◀──────────── Lent   any number, until `last`
                     (copies slot to slot)
      ◀───────────────── Pulled  Sent ─────────────▶  after each block, or after several
      ◀────────── Pulled `last`  EndBorrow ────────▶  always, and also before the last Lent

In a handover the receiver gets a `ReceiveHandover`, pulls what it wants of that, and answers `HandoverReceived`.

Pulls from one address are served one after the other, in order. A pull cannot be taken back: the transport ends each
with a last `Pulled`, within a deadline of its own. A source that lacks a block ends the run there, which is no failure.
The store's side is `Store(to_peers=...)` and `Store.handle_peer`, then `advance`. Neither answers within a call.
"""

from msgspec import Struct

from kvtier.core.blocks import Block
from kvtier.core.keys import Key
from kvtier.core.message import Message


class Pull(Message, frozen=True):
    """Fill `slots` with as long a prefix of these blocks as the peer has."""

    pull_id: int
    address: str
    keys: list[Key]
    slots: list[int]


class Pulled(Message, frozen=True):
    """A pull's next slots are complete. After the last, the transport touches none of the others."""

    pull_id: int
    blocks: list[Block]  # as the peer describes them
    last: bool
    problem: str = ""  # with the last, if the pull failed


class PeerRead(Message, frozen=True):
    borrow_id: int
    keys: list[Key]


class PeerBlocks(Message, frozen=True):
    """A borrow's next blocks, in order. The transport may read each slot until it reports it sent."""

    borrow_id: int
    blocks: list[Block]
    slots: list[int]
    last: bool


class Sent(Message, frozen=True):
    """The transport is done with the next so many slots."""

    borrow_id: int
    count: int


class EndPeerRead(Message, frozen=True):
    """The transport is done with all slots, those of a `PeerBlocks` that it has not seen included."""

    borrow_id: int


class Handover(Struct, frozen=True, array_like=True):
    """Consecutive blocks that a draining worker offers. Their ancestors are in its earlier gifts to the same peer."""

    keys: list[Key]
    parent: Key | None  # this and `depth` are those of the first
    depth: int
    tenant: str
    idle_s: float
    writes: bool  # if not, they stay off the disk


class ReceiveHandover(Message, frozen=True):
    adopt_id: int
    address: str
    gifts: list[Handover]
    timeout_s: float


class HandoverReceived(Message, frozen=True):
    adopt_id: int
    blocks: int


class CallerRefused(Message, frozen=True):
    """The listener has turned a caller away."""

    problem: str


ToPeers = Pull | PeerBlocks | HandoverReceived
FromPeers = Pulled | PeerRead | Sent | EndPeerRead | ReceiveHandover | CallerRefused
