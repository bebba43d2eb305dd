"""Slows the disk tier of a benchmark's own worker from outside, by stopping and continuing its disk process."""

import contextlib
import threading
import time
from collections.abc import Iterator

import psutil

from kvtier.core.errors import SetupError
from kvtier_tools.bench.cpu_time import cpu_s

_DISK_MODULE = "kvtier.disk_process.process"
_TICK_S = 0.02
_SLICE_S = 0.0002  # short, so that blocks trickle in, as from a slow disk, and do not come in bursts


def disk_process(worker_pid: int) -> psutil.Process:
    for child in psutil.Process(worker_pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if _DISK_MODULE in child.cmdline():
                return child
    raise SetupError("the worker has no disk process; its log says why")


@contextlib.contextmanager
def throttled(process: psutil.Process, cpu_share: float) -> Iterator[None]:
    """It runs for a moment whenever it has had less than `cpu_share` of a core so far, and freely afterwards."""
    done = threading.Event()

    def ration() -> None:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):  # the worker may end a process that is so slow
            started_at, used_s = time.monotonic(), cpu_s(process)
            while not done.wait(_TICK_S):
                if cpu_s(process) - used_s < cpu_share * (time.monotonic() - started_at):
                    process.resume()
                    time.sleep(_SLICE_S)
                    process.suspend()

    thread = threading.Thread(target=ration, name="throttle")
    thread.start()
    try:
        process.suspend()
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
