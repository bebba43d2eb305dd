from kvtier.cache.directory import Lease
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Tier
from tests.chains import chain


def filled(*chains):
    removed = []
    pool = Pool(Tier.HOST, sum(map(len, chains)), lambda change: change.removed and removed.append(change.block))
    for used_at, blocks in enumerate(chains):
        for block in blocks:
            pool.publish(block, pool.take("acme"), used_at)
    return pool, removed


def drain(pool):
    while pool.available:
        pool.take("acme")


def test_the_oldest_chain_goes_first_and_from_its_tail():
    old, new = chain("old", 3), chain("new", 2)
    pool, removed = filled(old, new)
    drain(pool)
    assert removed == old[::-1] + new[::-1]


def test_a_prefix_that_is_used_again_outlives_its_tail():
    old, new = chain("old", 3), chain("new", 1)
    pool, removed = filled(old, new)
    pool.directory.touch([block.key for block in old[:2]], 5)
    drain(pool)
    assert removed == [old[2], new[0], old[1], old[0]]


def test_a_block_stays_until_its_last_lease_is_released():
    blocks = chain("a", 2)
    pool, removed = filled(blocks)
    first, second = (Lease(pool.directory, pool.directory.match([blocks[0].key])) for _ in range(2))
    first.release()
    first.release()
    drain(pool)
    assert removed == [blocks[1]]
    second.release()
    drain(pool)
    assert removed == blocks[::-1]


def test_publishing_a_block_twice_frees_the_second_slot():
    pool = Pool(Tier.HOST, 2, lambda _: None)
    (block,) = chain("a", 1)
    assert pool.publish(block, pool.take("acme"), 0) is pool.publish(block, pool.take("acme"), 1)
    assert len(pool.free) == 1
