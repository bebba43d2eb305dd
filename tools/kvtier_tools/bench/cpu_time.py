"""The CPU time of another process."""

import sys
import time

import psutil


def cpu_s(process: psutil.Process) -> float:
    """User and system time so far, of all its threads."""
    if sys.platform == "linux":  # the clock of clock_getcpuclockid(3); /proc counts in steps of 10 ms
        return time.clock_gettime(~process.pid << 3 | 2)
    times = process.cpu_times()
    return times.user + times.system
