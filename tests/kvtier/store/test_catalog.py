import itertools
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvtier.core.blocks import Change, RemovalCause, Tier
from kvtier.core.groups import leaf_key
from kvtier.store.catalog import Catalog
from tests.chains import chain
from tests.mirrors import digest_of, holds, mirror_of

BLOCKS = chain("a", 4)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(BLOCKS),
            st.sampled_from([Tier.DEVICE, Tier.HOST, Tier.DISK]),
            st.sampled_from([None, RemovalCause.EVICTED]),
        )
    )
)
def test_an_index_fed_by_adverts_holds_exactly_the_blocks_whose_ancestors_are_held(changes):
    catalog, index, held = Catalog(), mirror_of([]), {block.key: set() for block in BLOCKS}
    for block, tier, removed in changes:
        (held[block.key].discard if removed else held[block.key].add)(tier)
        catalog.apply(Change(block, tier, removed))
        mirror_of(catalog.take_adverts(), index)
        reachable = next((depth for depth, tiers in enumerate(held.values()) if not tiers), len(BLOCKS))
        assert holds(index, {block.key: sum(held[block.key]) for block in BLOCKS[:reachable]})
        assert holds(index, {key: advert.tiers for advert in catalog.snapshot() for key in advert.keys})
        assert catalog.digest == digest_of(index)


TREE = [*BLOCKS, *(replace(block, parent=BLOCKS[1].key, depth=2) for block in chain("b", 2))]


@given(st.lists(st.sampled_from(TREE)), st.lists(st.sampled_from(TREE), unique=True), st.sampled_from(TREE))
def test_adding_many_blocks_at_once_equals_adding_each(held, added, removed):
    results = []
    for at_once in (True, False):
        catalog = Catalog()
        for block in held:
            catalog.apply(Change(block, Tier.HOST))
        catalog.add_all(added * at_once, Tier.DISK)
        for block in added * (not at_once):
            catalog.apply(Change(block, Tier.DISK))
        catalog.apply(Change(removed, Tier.DISK, RemovalCause.EVICTED))
        index = mirror_of(catalog.take_adverts())
        assert catalog.digest == digest_of(index)
        results.append([index.tiers_of(block.key) for block in TREE])
    assert results[0] == results[1]


def test_a_removal_names_its_cause():
    catalog = Catalog()
    for block in BLOCKS[:2]:
        catalog.apply(Change(block, Tier.DISK))
    catalog.take_adverts()
    catalog.apply(Change(BLOCKS[0], Tier.DISK, RemovalCause.FAILED))
    assert [(advert.tiers, advert.cause) for advert in catalog.take_adverts()] == [
        (0, RemovalCause.FAILED),
        (0, RemovalCause.ORPHANED),
    ]


def test_the_digest_tells_which_block_is_in_which_tier():
    digests = set()
    for tiers in itertools.permutations([Tier.DEVICE, Tier.HOST, Tier.DISK]):
        catalog = Catalog()
        for block, tier in zip(BLOCKS, tiers, strict=False):
            catalog.apply(Change(block, tier))
        digests.add(catalog.digest)
    assert len(digests) == 6


@given(st.lists(st.none() | st.tuples(st.sampled_from(TREE), st.sampled_from([None, None, RemovalCause.EVICTED]))))
def test_descendants_that_are_moved_in_steps_end_up_as_if_moved_at_once(steps):
    results = []
    for moves in (1, 1000):
        with mock.patch("kvtier.store.catalog._MOVES_AT_ONCE", moves):
            catalog = Catalog()
            for step in steps:
                catalog.apply(Change(step[0], Tier.HOST, step[1])) if step else catalog.settle()
            while not catalog.is_settled:
                catalog.settle()
        adverts = catalog.take_adverts()
        index, has_child = mirror_of(adverts), {}
        assert catalog.digest == digest_of(index)
        for advert in adverts:
            has_child |= dict.fromkeys(advert.keys if not advert.tiers else (), False)
            has_child |= dict.fromkeys(advert.parents, advert.tiers > 0)
        results.append([(tiers := index.tiers_of(b.key), tiers and has_child.get(b.key, False)) for b in TREE])
    assert results[0] == results[1]


def test_a_leaf_does_not_make_its_block_a_parent():
    first, second = BLOCKS[:2]
    leaves = [replace(second, key=leaf_key(first.key, group)) for group in (1, 2)]
    catalog = Catalog()

    def parents(adverts):
        return [(key, advert.tiers > 0) for advert in adverts for key in advert.parents]

    catalog.add_all([first, leaves[0]], Tier.DISK)
    catalog.apply(Change(leaves[1], Tier.HOST))
    assert parents(catalog.take_adverts()) == parents(catalog.snapshot()) == []
    catalog.apply(Change(second, Tier.HOST))
    assert parents(catalog.take_adverts()) == parents(catalog.snapshot()) == [(first.key, True)]
    catalog.apply(Change(second, Tier.HOST, RemovalCause.EVICTED))
    assert parents(catalog.take_adverts()) == [(first.key, False)]
