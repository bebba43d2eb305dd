import dataclasses
import hashlib
import json
from pathlib import Path

import pytest

from kvtier.core.keys import Scope, block_keys, pack_tokens, tenant_salt, unpack_tokens

GOLDEN = json.loads((Path(__file__).parents[2] / "fixtures/format-1/keys.json").read_text())
SCOPE = Scope(b"f" * 32, 4, b"s" * 32, "salt", b"")


@pytest.mark.parametrize("vector", GOLDEN)
def test_keys_equal_the_golden_vectors(vector):
    salt = tenant_salt(vector["secret"].encode(), vector["tenant"], vector["generation"])
    fingerprint, adapter = bytes.fromhex(vector["fingerprint"]), bytes.fromhex(vector["adapter"])
    root = Scope(fingerprint, vector["block_size"], salt, vector["cache_salt"], adapter).root()
    extras = {int(index): bytes.fromhex(extra) for index, extra in vector["extras"].items()}
    keys = block_keys(root, pack_tokens(vector["tokens"]), vector["block_size"], extras)
    assert [salt.hex(), root.hex(), [key.hex() for key in keys]] == [vector[n] for n in ("salt", "root", "keys")]


def test_a_key_is_the_hash_of_its_parent_and_its_tokens():
    first, second = block_keys(b"r" * 32, pack_tokens([1, 2, 3, 256, 9]), 2)
    assert first == hashlib.sha256(b"r" * 32 + b"\1\0\0\0\2\0\0\0").digest()
    assert second == hashlib.sha256(first + b"\3\0\0\0\0\1\0\0").digest()


@pytest.mark.parametrize(
    "change",
    [
        {"fingerprint": b"g" * 32},
        {"block_size": 8},
        {"tenant_salt": b"t" * 32},
        {"cache_salt": ""},
        {"adapter_digest": b"a"},
        {"cache_salt": "", "adapter_digest": b"salt"},
        {"tenant_salt": b"s" * 32 + b"sa", "cache_salt": "lt"},
    ],
)
def test_no_field_of_a_scope_is_ignored_or_can_pass_for_another(change):
    assert dataclasses.replace(SCOPE, **change).root() != SCOPE.root()


def test_a_tenants_id_cannot_pass_for_a_generation():
    assert tenant_salt(b"secret", "ab", "c") != tenant_salt(b"secret", "a", "bc")


def test_tokens_survive_packing():
    assert unpack_tokens(pack_tokens([0, 70_000, 2**32 - 1])) == [0, 70_000, 2**32 - 1]


def test_with_a_draft_a_key_also_covers_the_tokens_that_it_reads_ahead():
    first, second = block_keys(b"r" * 32, pack_tokens([1, 2, 3, 4, 5, 6]), 2, lookahead=1)
    assert first == hashlib.sha256(b"r" * 32 + pack_tokens([1, 2, 3])).digest()
    assert second == hashlib.sha256(first + pack_tokens([3, 4, 5])).digest()
