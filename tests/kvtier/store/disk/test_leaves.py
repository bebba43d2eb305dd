"""Groups' pages and partial blocks, with the real disk process."""

import pytest
from msgspec.structs import replace

from kvtier.core.groups import STATE, Group, partial_key
from kvtier.core.keys import pack_tokens
from kvtier.core.purge_target import PurgeTarget
from kvtier.core.steps import at_once
from tests.chains import chain, leaves_at
from tests.kvtier.store.disk.rig import disk, save, traces
from tests.kvtier.store.disk.test_encryption import OLD, gives_nothing

GROUPS = (STATE, Group("window", 2))
SPINE = [replace(block, created_at=100.0 if block.depth < 2 else 300.0) for block in chain("a", 5)]
SHARED, LAST = leaves_at(SPINE, 2, GROUPS), leaves_at(SPINE, 5, GROUPS)
TAIL = replace(SPINE[-1], key=partial_key(SPINE[-1].key, pack_tokens([7])), parent=SPINE[-1].key, depth=5)
BLOCKS = [*SPINE, *SHARED, *LAST, TAIL]
OTHER = [replace(block, created_at=200.0) for block in chain("b", 3)]


@pytest.mark.parametrize("secrets", [(), (OLD,)], ids=["plain", "encrypted"])
async def test_leaves_outlast_a_restart_are_as_new_as_their_kv_and_go_with_a_purged_prefix(tmp_path, secrets):
    await save(tmp_path, BLOCKS + OTHER, secrets=secrets)
    assert gives_nothing(tmp_path, BLOCKS) == bool(secrets)
    async with disk(tmp_path, secrets=secrets) as store:
        directory = store.tier.directory
        assert [directory.get(block.key).block for block in BLOCKS] == BLOCKS
        assert set(directory.leaves.of(block.key for block in SPINE)) == {block.key for block in SHARED + LAST}
        assert store.advertised() == {block.key for block in BLOCKS + OTHER}
        assert directory.order.first(None).block == OTHER[-1]
        assert await store.hits(BLOCKS) == len(BLOCKS)
        target = PurgeTarget(keys=frozenset([SPINE[2].key]), key_tenants=frozenset(["acme"]))
        store.remove(at_once(target.select(list(directory))))
        assert await store.sync() is None
    async with disk(tmp_path, secrets=secrets) as store:
        assert {entry.block.key for entry in store.tier.directory} == {b.key for b in SPINE[:2] + SHARED + OTHER}
    assert not traces(tmp_path, SPINE[2:] + LAST + [TAIL])
