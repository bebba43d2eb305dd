"""The keys of leaves are a stored format. These vectors follow docs/internals/formats.md."""

import pytest

from kvtier.core.groups import (
    PARTIAL,
    group_of,
    is_leaf,
    is_partial,
    leaf_key,
    partial_in_group,
    partial_key,
    partial_keys,
    partial_tokens,
)
from kvtier.core.keys import Key, pack_tokens

PARENT = Key(bytes(range(32)))
TOKENS = pack_tokens([1, 2, 70000])


def test_a_groups_leaf_keeps_its_stored_key():
    assert leaf_key(PARENT, 3).hex() == "3f75dd7e2868a0dd08090a0b0c0d0e0f1011121314151617ff6b766c65616603"


@pytest.mark.parametrize(
    ("group", "extras", "expected"),
    [
        (0, b"", "fcede6eeea2e026a83a3ecc1368b0b9df37b4a6675200300ff6b766c65616680"),
        (3, b"", "c3993993c643a4b083a3ecc1368b0b9df37b4a6675200300ff6b766c65616683"),
        (0, b"image", "6b0ed667e5f71b7009dfab037fd8d643e1c2ac6919b60300ff6b766c65616680"),
    ],
)
def test_a_partial_block_keeps_its_stored_key(group, extras, expected):
    assert partial_key(PARENT, TOKENS, group, extras).hex() == expected


def test_a_partial_key_tells_its_kind_group_and_length():
    key = partial_key(PARENT, TOKENS, 3)
    assert (is_leaf(key), is_partial(key), group_of(key)) == (True, True, PARTIAL | 3)
    assert key == partial_in_group(partial_key(PARENT, TOKENS), 3)
    assert partial_tokens(key) == 3
    assert not is_partial(leaf_key(PARENT, 3))
    assert not is_partial(PARENT)


def test_the_keys_of_all_lengths_are_those_of_each():
    assert list(partial_keys(PARENT, TOKENS)) == [partial_key(PARENT, TOKENS[:end]) for end in (4, 8, 12)]


def test_extras_cannot_pass_for_tokens():
    assert partial_key(PARENT, TOKENS[:8], 0, TOKENS[8:]) != partial_key(PARENT, TOKENS)
