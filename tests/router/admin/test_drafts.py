"""A model whose draft reads ahead, so that a block's key also covers the tokens after it."""

import pytest

from kvtier.core.keys import Scope, block_keys, pack_tokens
from kvtier.v1 import admin_pb2 as pb


def prompt(count):
    return pb.Prompt(tokens={"ids": range(count)})


@pytest.mark.parametrize("lookahead", [1, 3])
async def test_a_purge_from_any_token_starts_at_the_first_block_that_was_made_from_it(admin_rig, lookahead):
    worker = await admin_rig.worker("w", lookahead_tokens=lookahead)
    admin = (await admin_rig.router(worker)).admin
    await admin.Warm(prompt=prompt(1))
    root = Scope(b"f", 4, worker.requests[0].tenant_salt, "").root()
    for count in (7, 8, 9):
        keys = block_keys(root, pack_tokens(range(count)), 4, lookahead=lookahead)
        for token in range(count):
            await admin.Purge(prefix=prompt(count), from_token=token)
            first = min(next(depth for depth in range(3) if token < 4 * (depth + 1) + lookahead), len(keys) - 1)
            assert (worker.purges("key")[-1], worker.purges("parent")[-1]) == (keys[first], [b"", *keys][first])


async def test_a_block_without_its_next_tokens_is_not_reusable(admin_rig):
    admin = (await admin_rig.router(await admin_rig.worker("w", lookahead_tokens=3))).admin
    assert [(await admin.Lookup(prompt=prompt(count))).reusable_tokens for count in (2, 6, 7, 10)] == [0, 0, 4, 4]
