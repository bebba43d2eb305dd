"""A block as it is stored. This is a released format: see docs/internals/formats.md.

    "KVTR" | format u16 | header length u32 | xxh3-64 of the header | header (a msgpack map) | zeros | payload

The zeros put a large raw payload on a page boundary of the file, so that the drive can write it straight to its slot.
"""

import math
import struct
from typing import Annotated, Literal

import msgpack
import msgspec
import xxhash

from kvtier.core.blocks import Block
from kvtier.core.keys import KEY_BYTES, Key
from kvtier.format import codec as planes

FORMAT = 1
MAX_HEAD_BYTES = 1024
MAX_OWNER_BYTES = 320  # tenant and generation together; it keeps a head within MAX_HEAD_BYTES
ALIGNMENT = 4096  # of direct reads: offsets, lengths and addresses
PAGE_HEADER_BYTES = 16  # LMDB's, before a large value
ALIGNED_HEAD_BYTES = ALIGNMENT - PAGE_HEADER_BYTES

_MAGIC = b"KVTR"
_PREFIX = struct.Struct("<4sHI8s")
_STORED_NAMES = {"created_at": "created_s", "expires_at": "expires_s", "retention_ends_at": "retain_until_s"}

KeyBytes = Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Count = Annotated[int, msgspec.Meta(ge=0)]


class RecordError(Exception):
    """The bytes are not the record that was asked for."""


class Header(msgspec.Struct, frozen=True, rename=_STORED_NAMES):
    key: KeyBytes
    parent: KeyBytes | None
    depth: Count
    owner: str
    generation: str
    namespace: bytes
    created_at: float
    retention_ends_at: float | None
    codec: Literal["raw", "zstd"]
    block_bytes: Count
    payload_bytes: Count
    checksum: bytes
    expires_at: float | None = None
    value_bytes: Literal[1, 2, 4] = 1


def write_head(
    block: Block, namespace: bytes, data: memoryview, packed_bytes: int | None = None, value_bytes: int = 1
) -> bytes:
    """All that precedes the payload, which is `data`, or its packed form if that has a length."""
    fields: bytes = msgpack.packb(
        {
            "key": block.key,
            "parent": block.parent,
            "depth": block.depth,
            "owner": block.owner.tenant,
            "generation": block.owner.generation,
            "namespace": namespace,
            "created_s": block.created_at,
            "expires_s": block.expires_at if block.expires_at < math.inf else None,
            "retain_until_s": None,
            "codec": "raw" if packed_bytes is None else "zstd",
            "value_bytes": value_bytes,
            "block_bytes": len(data),
            "payload_bytes": packed_bytes or len(data),
            "checksum": _checksum(block.key, data),
        }
    )
    head = _PREFIX.pack(_MAGIC, FORMAT, len(fields), xxhash.xxh3_64_digest(fields)) + fields
    return head.ljust(ALIGNED_HEAD_BYTES, b"\0") if packed_bytes is None and len(data) % ALIGNMENT == 0 else head


def read_header(record: bytes | memoryview) -> tuple[Header, int]:
    """The header, and where it ends."""
    if len(record) < _PREFIX.size:
        raise RecordError("it is truncated")
    magic, version, length, digest = _PREFIX.unpack_from(record)
    if (magic, version) != (_MAGIC, FORMAT):
        raise RecordError(f"it is not of format {FORMAT}")
    end = _PREFIX.size + length
    if end > min(MAX_HEAD_BYTES, len(record)) or xxhash.xxh3_64_digest(record[_PREFIX.size : end]) != digest:
        raise RecordError("its header is damaged")
    try:
        return msgspec.convert(msgpack.unpackb(record[_PREFIX.size : end]), Header), end
    except (ValueError, TypeError, msgspec.ValidationError):
        raise RecordError("its header is malformed") from None


def decode(record: memoryview, key: Key, namespace: bytes, into: memoryview) -> None:
    """Fill `into` with exactly the bytes that were stored for this key and layout, or raise RecordError."""
    header, end = _header_for(record, key, namespace, len(into))
    start = len(record) - header.payload_bytes
    _check_padding(record, end, start)
    if header.codec == "zstd":
        try:
            planes.unpack(record[start:], header.value_bytes, into)
        except ValueError:
            raise RecordError("its payload is damaged") from None
    elif header.payload_bytes == len(into):
        into[:] = record[start:]
    else:
        raise RecordError("its payload has the wrong size")
    _check_data(header, into)


def check(head: memoryview, key: Key, namespace: bytes, data: memoryview) -> None:
    """As `decode`, for a raw payload that is in its place already."""
    header, end = _header_for(head, key, namespace, len(data))
    _check_padding(head, end, len(head))
    _check_data(header, data)


def _header_for(record: memoryview, key: Key, namespace: bytes, block_bytes: int) -> tuple[Header, int]:
    header, end = read_header(record)
    if (header.key, header.namespace, header.block_bytes) != (key, namespace, block_bytes):
        raise RecordError("it belongs to another key or layout")
    return header, end


def _check_padding(record: memoryview, start: int, end: int) -> None:
    if not start <= end <= ALIGNED_HEAD_BYTES or record[start:end].tobytes() != bytes(end - start):
        raise RecordError("its length or its padding is wrong")


def _check_data(header: Header, data: memoryview) -> None:
    if _checksum(Key(header.key), data) != header.checksum:
        raise RecordError("its checksum does not match")


def _checksum(key: Key, data: memoryview) -> bytes:
    digest = xxhash.xxh3_128(key)
    digest.update(data)
    return digest.digest()
