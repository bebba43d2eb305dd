"""What an engine and the disk process say to the store. Bytes never travel here, only slots of the host pool.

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

from msgspec import Struct

from kvtier.blocks import Block, Policy, Tier
from kvtier.keys import Key


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Touch(Message, frozen=True):
    """A request uses this chain. It comes before the request's other messages, which follow its policy."""

    keys: list[Key]
    used_at: float
    tenant: str
    policy: Policy


class Fetch(Message, frozen=True):
    """Bring as long a prefix of these blocks as there is into the host pool."""

    fetch_id: int
    keys: list[Key]
    used_at: float


class EndFetch(Message, frozen=True):
    fetch_id: int


class Found(Message, frozen=True):
    """A fetch's next blocks, in order. The engine may read the slots until it releases the loan."""

    fetch_id: int
    loan_id: int | None
    blocks: list[Block]
    slots: list[int]
    tiers: list[Tier]
    last: bool


class Offer(Message, frozen=True):
    """The engine keeps these blocks on the device until the last grant, for the store to take what it lacks."""

    offer_id: int
    blocks: list[Block]
    ttls_s: list[float]  # for how long to retain each; 0 for not at all
    used_at: float


class Grant(Message, frozen=True):
    """Copy the offer's blocks at `indexes` to `slots`. Releasing the loan says that they are complete."""

    offer_id: int
    loan_id: int | None
    indexes: list[int]
    slots: list[int]
    last: bool


class Release(Message, frozen=True):
    loan_id: int


FromEngine = Touch | Fetch | EndFetch | Offer | Release
ToEngine = Found | Grant


class Open(Message, frozen=True):
    """The first message to the disk process."""

    folder: str
    namespace: bytes
    budget_bytes: int
    block_bytes: int
    host_fd: int


class Stored(Struct, frozen=True, array_like=True, gc=False):
    block: Block
    namespace: bytes
    size_bytes: int
    retain_until_s: float = 0.0
    retain_for_s: float = 0.0


class Listing(Message, frozen=True):
    """Some of the records that an environment held at the start."""

    environment: int
    records: list[Stored]


class Opened(Message, frozen=True):
    """Every listing has been sent. Each environment takes records up to its capacity."""

    capacities_bytes: list[int]


class Refused(Message, frozen=True):
    reason: str


class Read(Message, frozen=True):
    """The slot names the read, which is its only user until `ReadDone`."""

    environment: int
    key: Key
    slot: int


class ReadDone(Message, frozen=True):
    slot: int
    ok: bool


class Write(Message, frozen=True):
    environment: int
    block: Block
    slot: int


class WriteDone(Message, frozen=True):
    """`size_bytes` is None if the record was not committed; `full` says that its environment had no room."""

    key: Key
    size_bytes: int | None
    full: bool = False


class Delete(Message, frozen=True):
    environment: int
    namespace: bytes
    key: Key


class Retain(Message, frozen=True):
    environment: int
    key: Key
    until_s: float
    ttl_s: float


class Shrink(Message, frozen=True):
    """The deletes so far have brought the environment within its capacity."""

    environment: int


class Close(Message, frozen=True):
    """Finish what is queued, then exit."""


DiskChange = Write | Delete | Retain | Shrink
ToDisk = Open | Read | DiskChange | Close
FromDisk = Listing | Opened | Refused | ReadDone | WriteDone
