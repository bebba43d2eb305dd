"""Ending vLLM by force. Its processes are the group that the worker's engine process leads."""

import contextlib
import os

import psutil


def kill_group(leader: int) -> None:
    """Python's resource tracker is spared: it removes vLLM's files from /dev/shm once the others are gone, and exits.

    A caller that is in the group is spared too.
    """
    killed = {os.getpid()}
    while members := [
        process for process in psutil.process_iter() if process.pid not in killed and _dies(process, leader)
    ]:
        for process in members:
            killed.add(process.pid)
            with contextlib.suppress(psutil.Error):
                process.kill()


def _dies(process: psutil.Process, leader: int) -> bool:
    try:
        return os.getpgid(process.pid) == leader and "multiprocessing.resource_tracker" not in " ".join(
            process.cmdline()
        )
    except (OSError, psutil.Error):
        return False
