"""Length-prefixed msgpack, as it travels between a worker's processes and between workers. Nothing is pickled."""

import struct

import msgspec

_LENGTH = struct.Struct("<I")
PREFIX_BYTES = _LENGTH.size


def frame(value: object) -> bytes:
    body = msgspec.msgpack.encode(value)
    return _LENGTH.pack(len(body)) + body


def body_bytes(start: bytearray | memoryview) -> int:
    """The length of the body, for a frame that begins like this."""
    length: int = _LENGTH.unpack_from(start)[0]
    return length
