"""A block as one tier holds it."""

from msgspec import Struct
from msgspec.structs import replace

from kvtier.core.blocks import Block


class Entry(Struct, eq=False, gc=False):
    """One block in one tier."""

    block: Block
    slot: int  # of a pool; on disk, the number of its environment
    used_at: float
    size: int = 1  # one slot, or bytes on disk
    holders: int = 0  # changed by leases alone
    listed: bool = True  # false once the tier has dropped the block
    queued: int = 0  # a bit for each heap that has an item for it
    hits: int = 0  # counted in the host pool
    priority: float = 0.0  # comparable within a tenant
    bonus: float = 0.0  # the learnt part of its priority
    spare: bool = False
    leaving: bool = False

    @property
    def tenant(self) -> str:
        return self.block.owner.tenant

    def allow_disk(self) -> None:
        if self.block.memory_only:
            self.block = replace(self.block, memory_only=False)
