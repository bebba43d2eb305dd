"""Chains of blocks for tests that need no model."""

from kvtier.core.blocks import Block, Owner
from kvtier.core.keys import Scope, block_keys, pack_tokens


def chain(name, length):
    keys = block_keys(Scope(b"model", 1, b"salt", str(name)).root(), pack_tokens(range(length)), 1)
    return [
        Block(key, keys[depth - 1] if depth else None, depth, Owner("acme", "g1")) for depth, key in enumerate(keys)
    ]
