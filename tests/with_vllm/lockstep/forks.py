"""Forks the tiers from a process that has imported them. The tests start hundreds, and imports are most of a start."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import psutil

from tests.with_vllm.lockstep import tiers


@contextlib.contextmanager
def fork_server():
    """Gives what stands in for `psutil.Popen`."""

    def popen(command, *, pass_fds, **_):
        fds, arguments = [1, 2, *pass_fds], command[command.index(tiers.MODULE) + 1 :]
        socket.send_fds(ours, [json.dumps([fds, arguments, dict(os.environ)]).encode()], fds)
        return psutil.Process(int(ours.recv(16)))

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with subprocess.Popen([sys.executable, "-P", tiers.__file__], stdin=theirs), ours:
        theirs.close()
        yield popen


def all_tiers():
    """Forked or spawned. A zombie has no command line."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            command = child.cmdline()
            found += child.children() if tiers.__file__ in command else [child] * (tiers.MODULE in command)
    return found


def tiers_process():
    (found,) = all_tiers()
    return found
