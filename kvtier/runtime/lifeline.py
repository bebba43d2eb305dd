"""No orphans. A child's stdin is a pipe that its parent never writes to, so it closes when the parent dies."""

import os
import signal
import sys
import threading
from collections.abc import Callable


def module_command(module: str, *arguments: object) -> list[str]:
    """The command for a child. `-P` keeps files in the current folder from shadowing installed packages."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def when_parent_dies(action: Callable[[], object]) -> None:
    def wait() -> None:
        while os.read(0, 1):
            pass
        action()

    threading.Thread(target=wait, name="lifeline", daemon=True).start()


def obey_parent(end: Callable[[], object] = lambda: os._exit(1)) -> None:
    """Make this process a part of its parent, which alone decides when it stops.

    Terminals and init systems signal a whole group. A part that died then would lose blocks not yet flushed,
    so it passes SIGTERM on instead.
    """
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(parent, signal.SIGTERM) if os.getppid() == parent else None)
    when_parent_dies(end)
