"""The keys of leaves are a stored format. These vectors follow docs/internals/formats.md."""

import pytest

from kvtier.core.groups import PARTIAL, group_of, is_leaf, is_partial, leaf_key, partial_in_group, partial_key
from kvtier.core.keys import Key, pack_tokens

PARENT = Key(bytes(range(32)))
TOKENS = pack_tokens([1, 2, 70000])


def test_a_groups_leaf_keeps_its_stored_key():
    assert leaf_key(PARENT, 3).hex() == "3f75dd7e2868a0dd08090a0b0c0d0e0f1011121314151617ff6b766c65616603"


@pytest.mark.parametrize(
    ("group", "extras", "expected"),
    [
        (0, b"", "1624e51b70c500ff975ce7ee6bf4144925cedc293ac32ae8ff6b766c65616680"),
        (3, b"", "29503a665ca8a625975ce7ee6bf4144925cedc293ac32ae8ff6b766c65616683"),
        (0, b"image", "e4dd59bbea1ccd853275f3f0f9425703dfc390991628a74aff6b766c65616680"),
    ],
)
def test_a_partial_block_keeps_its_stored_key(group, extras, expected):
    assert partial_key(PARENT, TOKENS, group, extras).hex() == expected


def test_a_partial_key_tells_its_kind_and_group():
    key = partial_key(PARENT, TOKENS, 3)
    assert (is_leaf(key), is_partial(key), group_of(key)) == (True, True, PARTIAL | 3)
    assert key == partial_in_group(partial_key(PARENT, TOKENS), 3)
    assert not is_partial(leaf_key(PARENT, 3))
    assert not is_partial(PARENT)


def test_extras_cannot_pass_for_tokens():
    assert partial_key(PARENT, TOKENS[:8], 0, TOKENS[8:]) != partial_key(PARENT, TOKENS)
