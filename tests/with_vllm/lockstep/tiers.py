"""The real tiers, which send a ping back only once they and their disk have done all that they can.

As a script it is their fork server, whose standard input is a socket (see `forks`).
"""

import asyncio
import fcntl
import importlib
import json
import os
import runpy
import signal
import socket
import sys

import psutil

from kvtier.store import fetches, offers
from kvtier_workers import messages as m
from kvtier_workers.service.tiers.tiers import Tiers
from kvtier_workers.vllm.standalone.replicas import Replicas

MODULE = "kvtier_workers.vllm.standalone.tiers"
_QUIET_TURNS = 8  # of the event loop: one task may have to wake another
_POLL_S = 0.005
_start, _join, _running, _echoes = Tiers.start, Replicas.join, [], set()


def is_stopped(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


async def _come_to_rest(tiers):
    quiet_turns = 0
    while quiet_turns < _QUIET_TURNS:
        quiet_turns = 0 if tiers._slicer._lock.locked() or tiers._next_step else quiet_turns + 1
        await asyncio.sleep(0)
        while (tiers._disk.busy or tiers._disk._syncs._waits) and not is_stopped(tiers._supervisor._child._process.pid):
            quiet_turns = 0
            await tiers._changed.wait(_POLL_S)


async def start(tiers):
    _running.append(tiers)
    await _start(tiers)


def join(replicas, send):
    async def echo(ping):
        await _come_to_rest(*_running)
        send(ping)

    def send_in_turn(message):
        if isinstance(message, m.Ping):
            _echoes.add(task := asyncio.create_task(echo(message)))
            task.add_done_callback(_echoes.discard)
        else:
            send(message)

    return _join(replicas, send_in_turn)


def _fork_when_asked():
    """Returns only in a child, with its arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps them
    caller = socket.socket(fileno=0)
    while (asked := socket.recv_fds(caller, 1 << 20, 8))[0]:
        if not (pid := os.fork()):
            break
        caller.send(str(pid).encode())
        for fd in asked[1]:
            os.close(fd)
    else:
        sys.exit()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    numbers, arguments, variables = json.loads(asked[0])
    numbers, fds = [caller.detach(), *numbers], [os.open(os.devnull, os.O_RDONLY), *asked[1]]
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.environ.clear()
    os.environ.update(variables)
    return arguments


if __name__ == "__main__":
    Tiers.start, Replicas.join = start, join
    offers.OFFER_WAIT_S = fetches.FETCH_STALL_S = 3600  # the engine's time is in steps, however long one takes
    importlib.import_module(MODULE)
    del sys.modules[MODULE]
    sys.argv[1:] = _fork_when_asked()
    runpy.run_module(MODULE, run_name="__main__")
