"""A prompt from a file."""

import sys
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.core.units import MIB, format_bytes

_MAX_BYTES = 32 * MIB  # what a router takes by default


def read_prompt(path: Path) -> str:
    """The file's text as it is, line ends included, since they change the tokens. Only a byte-order mark is dropped."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise SetupError(f"the prompt file {path} is above the limit of {format_bytes(_MAX_BYTES)}")
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read the prompt file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SetupError(
            f"the prompt file {path} is not UTF-8 text (at byte {error.start}); save it as UTF-8"
        ) from None
