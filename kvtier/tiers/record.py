"""A block as it is stored. This is a released format: see docs/formats.md.

    "KVTR" | format u16 | header length u32 | xxh3-64 of the header | header (a msgpack map) | payload

The head, which is all but the payload, checks itself, so the index can keep a copy of it alone.
"""

import math
import struct
from typing import Annotated, Literal

import msgpack
import msgspec
import xxhash
import zstandard

from kvtier.blocks import Block, Owner
from kvtier.keys import KEY_BYTES, Key

FORMAT = 1
MAX_HEAD_BYTES = 1024
MAX_OWNER_BYTES = 320  # tenant and generation together; it keeps a head within MAX_HEAD_BYTES

_MAGIC = b"KVTR"
_PREFIX = struct.Struct("<4sHI8s")
_SAMPLE_BYTES = 1 << 16
_MIN_SAVING = 1 / 8  # below this, as with fp32, unpacking costs a hit more than the space is worth

_KeyBytes = Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class RecordError(Exception):
    """The bytes are not the record that was asked for."""


class Header(msgspec.Struct, frozen=True):
    key: _KeyBytes
    parent: _KeyBytes | None
    depth: _Count
    owner: str
    generation: str
    namespace: bytes
    created_s: float
    retain_until_s: float | None
    codec: Literal["raw", "zstd"]
    block_bytes: _Count
    payload_bytes: _Count
    checksum: bytes
    retain_for_s: float | None = None
    expires_s: float | None = None

    def block(self) -> Block:
        parent = Key(self.parent) if self.parent else None
        expires_s = math.inf if self.expires_s is None else self.expires_s
        return Block(Key(self.key), parent, self.depth, Owner(self.owner, self.generation), self.created_s, expires_s)


def encode(block: Block, namespace: bytes, data: bytes) -> tuple[bytes, bytes]:
    """The head and the payload of a record."""
    packed = _compress(data)
    payload = packed or data
    header = Header(
        key=block.key,
        parent=block.parent,
        depth=block.depth,
        owner=block.owner.tenant,
        generation=block.owner.generation,
        namespace=namespace,
        created_s=block.created_s,
        expires_s=block.expires_s if block.expires_s < math.inf else None,
        retain_until_s=None,
        codec="zstd" if packed else "raw",
        block_bytes=len(data),
        payload_bytes=len(payload),
        checksum=_checksum(block.key, data),
    )
    return write_head(header), payload


def write_head(header: Header) -> bytes:
    fields: bytes = msgpack.packb(msgspec.structs.asdict(header))
    return _PREFIX.pack(_MAGIC, FORMAT, len(fields), xxhash.xxh3_64_digest(fields)) + fields


def read_head(record: bytes | memoryview) -> tuple[Header, int]:
    """The header, and the length of the head."""
    if len(record) < _PREFIX.size:
        raise RecordError("it is truncated")
    magic, version, length, digest = _PREFIX.unpack_from(record)
    if (magic, version) != (_MAGIC, FORMAT):
        raise RecordError(f"it is not of format {FORMAT}")
    end = _PREFIX.size + length
    if end > MAX_HEAD_BYTES or xxhash.xxh3_64_digest(record[_PREFIX.size : end]) != digest:
        raise RecordError("its header is damaged")
    try:
        return msgspec.convert(msgpack.unpackb(record[_PREFIX.size : end]), Header), end
    except (ValueError, msgspec.ValidationError):
        raise RecordError("its header is malformed") from None


def decode(record: bytes | memoryview, key: Key, namespace: bytes, block_bytes: int) -> bytes | memoryview:
    """Exactly the bytes that were stored for this key and layout, or RecordError."""
    header, start = read_head(record)
    if (header.key, header.namespace, header.block_bytes) != (key, namespace, block_bytes):
        raise RecordError("it belongs to another key or layout")
    data: bytes | memoryview = memoryview(record)[start:]
    if header.codec == "zstd":
        try:
            if zstandard.frame_content_size(data) != block_bytes:  # checked first: it decides the allocation
                raise RecordError("its payload has the wrong size")
            data = zstandard.ZstdDecompressor().decompress(data)
        except zstandard.ZstdError:
            raise RecordError("its payload is damaged") from None
    if len(data) != block_bytes or _checksum(key, data) != header.checksum:
        raise RecordError("its checksum does not match")
    return data


def _checksum(key: Key, data: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(key)
    digest.update(data)
    return digest.digest()


def _compress(data: bytes) -> bytes | None:
    """The zstd frame, if it saves enough. A sample is tried first, to spare the work where it does not."""
    compressor = zstandard.ZstdCompressor(level=1)
    middle = max(0, len(data) - _SAMPLE_BYTES) // 2
    for part in (data[middle : middle + _SAMPLE_BYTES], data):
        packed = compressor.compress(part)
        if len(packed) > len(part) * (1 - _MIN_SAVING):
            return None
    return packed
