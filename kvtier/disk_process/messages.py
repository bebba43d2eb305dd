"""What the service and the disk process say to each other. Bytes never travel here, only slots of the host pool."""

from typing import Literal

from kvtier.core.blocks import Block
from kvtier.core.incidents import Incident
from kvtier.core.keys import Key
from kvtier.core.message import Message
from kvtier.format.index_row import Stored

Compression = Literal["auto", "on", "off"]


class Open(Message, frozen=True):
    """What a disk tier is."""

    folders: list[str]
    namespace: bytes
    budget_bytes: int
    block_bytes: int
    host_fd: int
    value_bytes: int = 1  # of one number in a block; the codec splits numbers into byte planes
    compression: Compression = "auto"
    reserve_bytes: int = 0  # free space that new blocks leave on a file system, if more than the usual
    unused_folders: list[str] = []  # noqa: RUF012 (where an earlier run may have left files)
    secrets: list[str] = []  # noqa: RUF012 (the key file's lines)

    def __repr__(self) -> str:
        return f"Open({self.folders})"  # without the secrets


class Start(Message, frozen=True):
    """The first message to the disk process. The rest is what the service has learnt from those before it."""

    settings: Open
    tracker_fd: int
    careful: bool
    damaged: list[int]  # environments to empty
    left_out: list[int]  # environments not to touch


class Listing(Message, frozen=True):
    """Some of the records that an environment held at the start."""

    environment: int
    records: list[Stored]


class Opened(Message, frozen=True):
    """Every listing has been sent. Each environment takes records up to its capacity."""

    capacities_bytes: list[int]
    folders: int = 1  # environment i is in folder i % folders
    unwritable: list[int] = []  # noqa: RUF012 (msgspec copies it)
    oversized: list[int] = []  # noqa: RUF012
    to_encrypt: list[int] = []  # noqa: RUF012 (for each environment, as in `Encrypting`)


class Refused(Message, frozen=True):
    reason: str


class Trouble(Message, frozen=True):
    kind: Incident
    text: str
    count: int = 1


class Emptied(Message, frozen=True):
    """The environment has lost every record that was listed or written before this message."""

    environment: int


class OutOfSpace(Message, frozen=True):
    """The environment's file cannot grow."""

    environment: int


class Unwritable(Message, frozen=True):
    environment: int


class Alive(Message, frozen=True):
    """The environment has got through some of its changes."""

    environment: int


class Encrypting(Message, frozen=True):
    """About so many of its records are plain or under an older key. It is 0 only once the file has no trace of any."""

    environment: int
    records: int


class Read(Message, frozen=True):
    """The slot names the read, which is its only user until `ReadDone`."""

    environment: int
    key: Key
    slot: int


class ReadDone(Message, frozen=True):
    slot: int
    ok: bool
    problem: str = ""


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
    """The record's bytes are erased a little later. That can wait longer if it was only `evicted`."""

    environment: int
    namespace: bytes
    key: Key
    evicted: bool = False


class Retain(Message, frozen=True):
    environment: int
    key: Key
    ends_at: float
    ttl_s: float


class Shrink(Message, frozen=True):
    """The deletes so far have brought the environment within its capacity."""

    environment: int


class Shrunk(Message, frozen=True):
    environment: int


class Sync(Message, frozen=True):
    """With `erase`, the file is also rid of every record that was ever deleted from it."""

    environment: int
    sync_id: int
    erase: bool = False


class Synced(Message, frozen=True):
    """With `ok`, every delete and retention that was sent before the `Sync` is committed, and erased if it asked."""

    environment: int
    sync_id: int
    ok: bool


class Close(Message, frozen=True):
    """Finish what is queued, then exit."""


DiskChange = Write | Delete | Retain | Shrink | Sync
ToDisk = Start | Read | DiskChange | Close
FromDisk = (
    Listing
    | Opened
    | Refused
    | ReadDone
    | WriteDone
    | Trouble
    | Emptied
    | OutOfSpace
    | Unwritable
    | Alive
    | Encrypting
    | Shrunk
    | Synced
)
