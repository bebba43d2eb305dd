"""JSON from outside, to checked values or a refusal that says where it is wrong."""

import re
from typing import Any, TypeVar

import msgspec

from kvtier.core.errors import one_line
from kvtier.runtime.refusal import invalid
from kvtier_router.tenancy.tally import current_tally, string_bytes

T = TypeVar("T")

_MAX_DEPTH = 64
_ESCAPE = re.compile(rb"\\u")
_NUMBER_BYTES = 10  # a text with fewer for each value is mostly numbers, whose digits are not kept
_SMALL_BYTES = 32 * 1024  # up to here, measuring the strings would cost more than a low estimate does


def parse_object(text: bytes | bytearray, name: str = "the body") -> dict[str, Any]:
    """No string in the result has a lone surrogate, and every number is finite."""
    (tally := current_tally()).count_json(text, name)
    try:
        parsed = msgspec.json.decode(text, type=dict[str, Any])
    except RecursionError:
        raise invalid(f"{name} is nested too deeply") from None
    except UnicodeError:
        raise invalid(f"{name} is not UTF-8") from None
    except msgspec.DecodeError as error:
        raise invalid(f"{name} is not a valid JSON object: {_brief(error)}") from None
    if len(text) <= _SMALL_BYTES:
        tally.text_bytes += len(text) * 2
    elif len(text) < tally.values * _NUMBER_BYTES or not text.isascii() or _ESCAPE.search(text):
        tally.text_bytes += string_bytes(parsed)
    else:
        tally.text_bytes += len(text)
    return parsed


def typed(value: object, kind: type[T], name: str = "the request") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise invalid(f"{name} has a wrong or unsupported value: {_brief(error)}") from None


def shallow(value: dict[str, Any], name: str) -> dict[str, Any]:
    """For free-form JSON on its way to code that recurses, such as a template or the grammar compiler."""
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return value
    raise invalid(f"{name} is nested more than {_MAX_DEPTH} levels deep")


def _brief(error: Exception) -> str:
    """msgspec quotes the value in full, and ends with the place."""
    text = str(error)
    return one_line(text if len(text) <= 300 else f"{text[:150]}...{text[-150:]}")
