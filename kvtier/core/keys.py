"""Block keys: the one function that names cached KV, for every tier and the router.

The bytes hashed here are a stored format (docs/internals/formats.md). Changing them loses users' disk tiers.
"""

import hashlib
import hmac
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NewType

Key = NewType("Key", bytes)

KEY_BYTES = 32
TOKEN_BYTES = 4
_KEY_FORMAT = 1


def digest_fields(**fields: bytes) -> bytes:
    """SHA-256 over tagged, length-prefixed fields in the order given, so that no two field lists collide."""
    return hashlib.sha256(_framed(fields)).digest()


def _framed(fields: Mapping[str, bytes]) -> bytes:
    parts = (part for tag, value in fields.items() for part in (tag.encode(), value))
    return b"".join(struct.pack("<I", len(part)) + part for part in parts)


def pack_tokens(token_ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(token_ids)}I", *token_ids)


def unpack_tokens(packed: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(packed) // TOKEN_BYTES}I", packed))


def split_keys(joined: bytes) -> list[Key]:
    return [Key(joined[start : start + KEY_BYTES]) for start in range(0, len(joined), KEY_BYTES)]


def tenant_salt(secret: bytes, tenant_id: str, generation: str) -> bytes:
    return hmac.digest(secret, _framed({"tenant": tenant_id.encode(), "generation": generation.encode()}), "sha256")


@dataclass(frozen=True, slots=True, repr=False)
class Scope:
    """Everything besides the tokens that decides whether two requests may share a block."""

    fingerprint: bytes
    block_size: int
    tenant_salt: bytes
    cache_salt: str
    adapter_digest: bytes = b""

    def root(self) -> Key:
        return Key(
            digest_fields(
                format=struct.pack("<I", _KEY_FORMAT),
                model=self.fingerprint,
                block_size=struct.pack("<I", self.block_size),
                tenant_salt=self.tenant_salt,
                cache_salt=self.cache_salt.encode(),
                adapter=self.adapter_digest,
            )
        )


def block_keys(
    parent: Key, packed_tokens: bytes, block_size: int, extras: Mapping[int, bytes] | None = None, lookahead: int = 0
) -> list[Key]:
    """The keys of the full blocks that follow `parent`, which is a root or the key of the block before.

    `extras` maps a block's index in `packed_tokens` to anything else that shaped its KV, such as an image's digest.
    They need no framing, because the root fixes the length of what comes before them.

    A draft model reads ahead. A key then covers `lookahead` tokens after its block too, and needs them to be there.
    """
    step, ahead = block_size * TOKEN_BYTES, lookahead * TOKEN_BYTES
    keys = []
    for start in range(0, len(packed_tokens) - step - ahead + 1, step):
        extra = extras.get(start // step, b"") if extras else b""
        parent = Key(hashlib.sha256(parent + packed_tokens[start : start + step + ahead] + extra).digest())
        keys.append(parent)
    return keys


def reusable_blocks(token_count: int, block_size: int) -> int:
    """How many blocks of a prompt a hit can cover. Its last token is always computed, to get logits."""
    return (token_count - 1) // block_size
