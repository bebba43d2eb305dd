"""Which blocks a purge means."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from kvtier.core.blocks import Block, Owner
from kvtier.core.groups import is_partial
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS, Steps, portions

NO_PURGES = bytes(16)  # the digest of an empty purge log
NO_PARENT = Key(b"")  # among `parents`, for the first blocks of chains


class Held(Protocol):
    @property
    def block(self) -> Block: ...


class PurgeTarget(Struct, frozen=True, omit_defaults=True):
    """The blocks that any of the fields names."""

    everything: bool = False
    tenants: frozenset[str] = frozenset()
    owners: frozenset[Owner] = frozenset()
    keys: frozenset[Key] = frozenset()  # with their descendants
    key_tenants: frozenset[str] = frozenset()  # whose those are
    parents: frozenset[Key] = frozenset()  # of those. A partial block under one may share their tokens, so it goes too

    def has_owner(self, owner: Owner) -> bool:
        return self.everything or owner.tenant in self.tenants or owner in self.owners

    def has_chain(self, owner: Owner, keys: Iterable[Key]) -> bool:
        """Whether it has any block of a chain, given from its start."""
        return self.has_owner(owner) or (bool(self.keys) and not self.keys.isdisjoint(keys))

    def may_have(self, owner: Owner) -> bool:
        return owner.tenant in self.key_tenants or self.has_owner(owner)

    def is_sibling(self, block: Block) -> bool:
        return (block.parent or NO_PARENT) in self.parents and block.owner.tenant in self.key_tenants

    def is_precaution(self, block: Block) -> bool:
        """Whether it may go only for the tokens that it could share. Then it is no sign that the prompt was held."""
        return is_partial(block.key) and self.is_sibling(block)

    def includes(self, other: "PurgeTarget") -> bool:
        named = self.tenants >= other.tenants and self.owners >= other.owners and self.keys >= other.keys
        return self.everything or (named and self.parents >= other.parents and not other.everything)

    def select(self, held: Sequence[Held]) -> Steps[list[Block]]:
        """Its blocks among these, children first.

        A block whose ancestors are not all here may descend from one of `keys`, and could be hit again once they are
        computed anew. So it is taken too, unless it is another tenant's.
        """
        by_depth: defaultdict[int, list[Block]] = defaultdict(list)
        for some in portions(held):
            for block in [item.block for item in some if self.may_have(item.block.owner)]:
                by_depth[block.depth].append(block)
            yield None
        selected: list[Block] = []
        spared: set[Key] = set()
        done = 0
        for depth in sorted(by_depth):
            above, spared = spared, set()
            for block in by_depth.pop(depth):
                untraced = block.parent and block.parent not in above
                if untraced or block.key in self.keys or self.has_owner(block.owner) or self.is_precaution(block):
                    selected.append(block)
                else:
                    spared.add(block.key)
                if (done := done + 1) % STEP_BLOCKS == 0:
                    yield None
        selected.reverse()
        return selected


EVERYTHING = PurgeTarget(everything=True)


def union(targets: Sequence[PurgeTarget]) -> PurgeTarget:
    if any(target.everything for target in targets):
        return EVERYTHING
    return PurgeTarget(
        tenants=frozenset().union(*(target.tenants for target in targets)),
        owners=frozenset().union(*(target.owners for target in targets)),
        keys=frozenset().union(*(target.keys for target in targets)),
        key_tenants=frozenset().union(*(target.key_tenants for target in targets)),
        parents=frozenset().union(*(target.parents for target in targets)),
    )


class PurgeFence:
    """What may not enter the cache: the targets of purges under way, by their ids, and retired generations.

    It also keeps blocks from moving between workers that have not had the same purges.
    """

    def __init__(self) -> None:
        self.targets: dict[int, PurgeTarget] = {}
        self.retired: frozenset[Owner] = frozenset()
        self.log_digest = NO_PURGES
        self.trusted_until = math.inf  # from then on, the worker may have missed a purge

    def may_serve_peer(self, log_digest: bytes, now: float) -> bool:
        return log_digest == self.log_digest and now < self.trusted_until

    def blocks_chain(self, owner: Owner, keys: Sequence[Key]) -> bool:
        return owner in self.retired or any(target.has_chain(owner, keys) for target in self.targets.values())

    def may_block(self, owner: Owner) -> bool:
        return owner in self.retired or any(target.may_have(owner) for target in self.targets.values())
