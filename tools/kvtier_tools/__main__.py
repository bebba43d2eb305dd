"""The entry point. It imports nothing slow before it handles signals."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator


def _interrupt(*_: object) -> None:
    """Unwind as for Ctrl-C, once: a second signal must not break off the clean-up, which has its own time limits."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Around all that a command does."""
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # our children exec at once, and need no fork handlers
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or each failed TLS handshake logs a line, twice a second
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _interrupt)
        yield
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    with unwinding_on_signals():
        if sys.argv[1:2] == ["admin"]:  # the other commands' settings would double the time that it takes to start
            from kvtier_tools.cli.admin.app import admin

            admin(sys.argv[2:], prog_name="kvtier admin")
        else:
            from kvtier_tools.cli.main import run

            run()


if __name__ == "__main__":
    main()
