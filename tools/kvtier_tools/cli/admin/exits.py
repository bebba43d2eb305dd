"""The exit statuses of `kvtier admin`. Scripts depend on them (docs/operating/admin.md)."""

import enum
import sys
from typing import NoReturn

from kvtier.core.errors import one_line


class Exit(enum.IntEnum):
    FAILED = 1
    USAGE = 2
    UNCONFIRMED = 3  # the call was answered, but the answer reports a problem
    NOT_FOUND = 4
    UNREACHABLE = 5
    DENIED = 6


class AdminError(Exception):
    """A failure, with the exit status that it gets."""

    def __init__(self, status: Exit, message: str) -> None:
        super().__init__(message)
        self.status = status

    def exit(self) -> NoReturn:
        print(f"error: {one_line(self)}", file=sys.stderr)
        sys.exit(self.status)
