"""Parses a protobuf message, after counting its fields in the raw bytes: two of those can become 300 in memory."""

import functools
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from kvtier.runtime.refusal import invalid
from kvtier_router.tenancy.tally import MAX_PARTS, MAX_VALUES, Tally, current_tally

_Message = TypeVar("_Message", bound=Message)

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_CONTINUING = bytes(range(0x80, 0x100))  # the bytes of a varint before its last
_MESSAGE_PARTS = 3  # a dict is made of it, with keys that are not on the wire


def parse_message(kind: type[_Message], raw: bytes) -> _Message:
    tally = current_tally()
    try:
        _count(raw, 0, len(raw), kind.DESCRIPTOR, tally)
        message = kind.FromString(raw)
    except (DecodeError, IndexError, RecursionError):
        raise invalid(f"the request is not a valid {kind.DESCRIPTOR.name}") from None
    tally.text_bytes += len(raw)
    return message


def _count(raw: bytes, at: int, end: int, descriptor: Any, tally: Tally) -> None:
    messages, packed = _layout(descriptor)
    while at < end:
        tag, at = _varint(raw, at)
        number, wire_type = tag >> 3, tag & 7
        tally.parts += 1
        if wire_type == _SIZED:
            size, start = _varint(raw, at)
            if (at := start + size) > end:
                raise DecodeError
            if number in messages:
                tally.parts += _MESSAGE_PARTS - 1
                _count(raw, start, at, messages[number], tally)
            elif number in packed:
                tally.values += len(raw[start:at].translate(None, _CONTINUING))
        elif wire_type == _VARINT:
            at = _varint(raw, at)[1]
        elif wire_type in (_FIXED_64, _FIXED_32):
            at += 8 if wire_type == _FIXED_64 else 4
        else:
            raise DecodeError
        if tally.parts > MAX_PARTS or tally.values > MAX_VALUES:
            field = descriptor.fields_by_number.get(number)
            tally.check(f"the request, with its {field.name if field else 'unknown fields'},")


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    if (value := raw[at]) < 0x80:
        return value, at + 1
    value = 0
    for place in range(10):
        value |= (raw[at + place] & 0x7F) << 7 * place
        if raw[at + place] < 0x80:
            return value, at + place + 1
    raise DecodeError


@functools.cache
def _layout(descriptor: Any) -> tuple[dict[int, Any], set[int]]:
    """By number: the fields that are messages, and those that are lists of numbers if they come with a size."""
    messages = {field.number: field.message_type for field in descriptor.fields if field.message_type}
    texts = {field.number for field in descriptor.fields if field.type in (field.TYPE_STRING, field.TYPE_BYTES)}
    return messages, {field.number for field in descriptor.fields} - texts - messages.keys()
