"""What the service and the disk process say to each other. Bytes never travel here, only slots of the host pool."""

from typing import Literal

from msgspec import Struct

from kvtier.blocks import Block
from kvtier.keys import Key
from kvtier.tiers.messages import Message

Compression = Literal["auto", "on", "off"]


class Open(Message, frozen=True):
    """The first message to the disk process."""

    folders: list[str]
    namespace: bytes
    budget_bytes: int
    block_bytes: int
    host_fd: int
    value_bytes: int = 1  # of one number in a block; the codec splits numbers into byte planes
    compression: Compression = "auto"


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
