"""The one decoder of the files that users write: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

import codecs
import json
from pathlib import Path
from typing import cast

from kvtier.core.errors import SetupError

# The error handler for a file of many records. Bytes that are not text become a lone surrogate, which no request may
# hold, so only their own record is refused.
MARK_DAMAGE = "kvtier.mark_damage"
codecs.register_error(MARK_DAMAGE, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def encoding_of(start: bytes) -> str:
    """The codec of a file that begins with these bytes. Four are enough."""
    return json.detect_encoding(start)


def decode(data: bytes, source: str) -> str:
    """`source` names the file in an error, as in "the trace a.jsonl". No byte is guessed at or replaced."""
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise not_text(source, error.start) from None


def not_text(source: str, offset: int | None = None) -> SetupError:
    where = "" if offset is None else f" (at byte {offset})"
    return SetupError(f"{source} is not UTF-8 text{where}; save it as UTF-8")


def read_bytes(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read the {what} {path}: {error.strerror}") from None


def read_text(path: Path, what: str) -> str:
    return decode(read_bytes(path, what), f"the {what} {path}")
