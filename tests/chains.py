"""Chains of blocks for tests that need no model."""

from msgspec.structs import replace

from kvtier.core.blocks import Block, Owner
from kvtier.core.groups import leaf_key, pages_to_resume
from kvtier.core.keys import Scope, block_keys, pack_tokens


def chain(name, length):
    keys = block_keys(Scope(b"model", 1, b"salt", str(name)).root(), pack_tokens(range(length)), 1)
    return [
        Block(key, keys[depth - 1] if depth else None, depth, Owner("acme", "g1")) for depth, key in enumerate(keys)
    ]


def leaves_at(spine, end, groups, **fields):
    """The pages that are needed to resume after `end` blocks. They are as old as their parents, unless told."""
    pages = [(group, spine[depth]) for group, depth in pages_to_resume(groups, end)]
    return [
        replace(parent, key=leaf_key(parent.key, group), parent=parent.key, depth=parent.depth + 1, **fields)
        for group, parent in pages
    ]
