"""A prompt from a file."""

import sys
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.core.text import decode
from kvtier.core.units import MIB, format_bytes

_MAX_BYTES = 32 * MIB  # what a router takes by default


def read_prompt(path: Path) -> str:
    """The file's text as it is, line ends included, since they change the tokens. Only a byte-order mark is dropped."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read the prompt file {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise SetupError(f"the prompt file {path} is above the limit of {format_bytes(_MAX_BYTES)}")
    return decode(data, f"the prompt file {path}")
