"""What a start must know of a record, stored apart from it. This is a released format: see docs/internals/formats.md.

    xxh3-64 of the record's name and the row | row (a msgpack array)

Retention is kept here alone, so that renewing it rewrites no payload.
"""

import math

import msgspec
import xxhash
from msgspec import Struct

from kvtier.core.blocks import Block, Owner
from kvtier.core.keys import KEY_BYTES, Key
from kvtier.format.record import Count, KeyBytes, RecordError

_DIGEST_BYTES = 8


class Stored(Struct, array_like=True, gc=False):
    """A record, as its row describes it."""

    block: Block
    namespace: bytes
    size_bytes: int
    retention_ends_at: float = 0.0
    retain_for_s: float = 0.0


class _Row(msgspec.Struct, array_like=True, gc=False):
    parent: KeyBytes | None
    depth: Count
    owner: Owner
    created_at: float
    size_bytes: Count
    expires_at: float | None = None
    retention_ends_at: float | None = None
    retain_for_s: float | None = None


_decode = msgspec.msgpack.Decoder(_Row).decode


def write_row(stored: Stored) -> bytes:
    block = stored.block
    row = _Row(block.parent, block.depth, block.owner, block.created_at, stored.size_bytes)
    if block.expires_at < math.inf:
        row.expires_at = block.expires_at
    if stored.retention_ends_at:
        row.retention_ends_at, row.retain_for_s = stored.retention_ends_at, stored.retain_for_s
    body = msgspec.msgpack.encode(row)
    return xxhash.xxh3_64_digest(stored.namespace + block.key + body) + body


def read_row(name: bytes, value: bytes) -> Stored:
    """`name` is the namespace, then the key."""
    body = value[_DIGEST_BYTES:]
    if xxhash.xxh3_64_digest(name + body) != value[:_DIGEST_BYTES]:
        raise RecordError("its row in the index is damaged")
    try:
        row = _decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise RecordError("its row in the index is malformed") from None
    key: Key = name[-KEY_BYTES:]  # type: ignore[assignment]  # a call of Key would be a tenth of a start
    parent: Key | None = row.parent  # type: ignore[assignment]
    block = Block(key, parent, row.depth, row.owner, row.created_at, row.expires_at or math.inf)
    return Stored(block, name[:-KEY_BYTES], row.size_bytes, row.retention_ends_at or 0.0, row.retain_for_s or 0.0)
