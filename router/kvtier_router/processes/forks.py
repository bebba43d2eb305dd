"""Forks and reaps a router's secondary processes. None outlives the primary."""

import contextlib
import functools
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from kvtier.core.errors import SetupError
from kvtier.runtime.children import STOP_SIGNAL, obey_parent

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ForkedProcess:
    number: int
    pid: int
    end: socket.socket  # the primary's, of a pair

    def ending(self) -> str:
        """How the process ended, in words. Ask once its socket has closed."""
        result = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert result
        how = "exited with status" if result.si_code == os.CLD_EXITED else "was killed by signal"
        return f"the router's process {self.number} (pid {self.pid}) {how} {result.si_status}"


@contextlib.contextmanager
def forked(numbers: range, main: Callable[[int, socket.socket], None]) -> Iterator[list[ForkedProcess]]:
    """Each runs `main` with its number and its end of a socket pair. Those still there afterwards are killed."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the kernel keeps no exit status
    lifeline, held = os.pipe()
    forks: list[ForkedProcess] = []
    try:
        for number in numbers:
            with _signals_deferred():
                try:
                    ours, theirs = socket.socketpair()
                    pid = os.fork()
                except OSError as error:
                    message = f"cannot start the router's process {number}: {error.strerror}; lower --processes"
                    raise SetupError(message) from None
                if not pid:
                    inherited = [held, ours.detach(), *(fork.end.detach() for fork in forks)]
                    _run(functools.partial(main, number, theirs), lifeline, inherited)
                forks.append(ForkedProcess(number, pid, ours))
                theirs.close()
        yield forks
    finally:
        for fork in forks:
            os.kill(fork.pid, signal.SIGKILL)
            os.waitpid(fork.pid, 0)
            fork.end.close()
        os.close(lifeline)
        os.close(held)


def _run(main: Callable[[], None], lifeline: int, inherited: list[int]) -> NoReturn:
    """A fork must never return, for the stack above is the primary's. So are the `inherited` descriptors."""
    try:
        for fd in inherited:
            os.close(fd)
        os.dup2(lifeline, 0)
        obey_parent(passing=STOP_SIGNAL)
        main()
        os._exit(0)
    except SetupError as error:
        log.error("%s", error)
    except Exception:
        log.exception("the process failed")
    finally:
        os._exit(1)


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Python drops what a signal's handler raises during a fork's hooks, and the router would run on."""
    came: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: came.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if came:
            signal.raise_signal(came[0])
