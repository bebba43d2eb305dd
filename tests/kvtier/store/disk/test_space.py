"""What goes from the disk, and what must stay."""

import math

import pytest

from kvtier.cache.entry import Entry
from kvtier.disk_process import messages as m
from kvtier.format.index_row import Stored
from kvtier.store.disk.inventory import Inventory
from kvtier.store.disk.space import DiskSpace
from tests.chains import chain

OLD, OTHER = chain("old", 4), chain("other", 4)


def space_with(namespace, first, second):
    """Two full environments."""
    space, found = DiskSpace(b"n", 10, (sent := []).append, lambda _: None), Inventory(b"n")
    found.add(0, [Stored(block, namespace, 10) for block in first])
    found.add(1, [Stored(block, b"n", 10) for block in second])
    list(space.open(m.Opened([40, 40]), found))
    return space, sent


def write(space, blocks, used_at):
    for block in blocks:
        environment = space.reserve(block, used_at, None)
        space.unreserve(block, environment)
        space.add(Entry(block, environment, used_at, 10))


@pytest.mark.parametrize("namespace", [b"n", b"foreign"])
def test_an_environment_loses_no_block_to_eviction_while_it_takes_no_writes(namespace):
    space, sent = space_with(namespace, OLD, OTHER)
    space.environments.pause(0)
    for number in range(3):
        write(space, chain(number, 4), number)
    assert [delete.environment for delete in sent] == [1] * 12
    space.environments.advance(60)
    write(space, chain("later", 4), 60)
    assert [delete.key for delete in sent[12:]] == [block.key for block in reversed(OLD)]


def test_a_tenants_limit_reaches_its_blocks_of_other_models_even_if_it_is_raised_again():
    space, sent = space_with(b"foreign", OLD, [])
    space.limit_age("another", -math.inf)
    for max_age_s in (10, 1000, 500):
        space.limit_age("acme", max_age_s)
    space.expire(OLD[0].created_at + 9)
    assert not sent
    space.expire(OLD[0].created_at + 11)
    assert {(delete.namespace, delete.key) for delete in sent} == {(b"foreign", block.key) for block in OLD}
