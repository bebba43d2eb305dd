"""The memory of a worker's mask processes. It comes out of the sixteenth that `auto` sizes leave free."""

import contextlib
import resource
from pathlib import Path

from kvtier.core.units import GIB, MIB
from kvtier.runtime.resources import usable_memory

_LEAST_BYTES, _MOST_BYTES = 256 * MIB, GIB
_COPIED_BYTES = 2 * MIB  # pages of the fork server that a process writes to, which do not add to its size


def total_bytes() -> int:
    return min(max(usable_memory().total_bytes // 16, _LEAST_BYTES), _MOST_BYTES)


def own_bytes(pids: list[int], server_pid: int) -> list[int]:
    """What each has beyond the pages that it shares with the fork server."""
    inherited = _anonymous_bytes(server_pid)
    return [max(_anonymous_bytes(pid) - inherited, 0) + _COPIED_BYTES for pid in pids]


def die_first() -> None:
    """Should memory run out even so, the kernel kills this process and not the engine."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _anonymous_bytes(pid: int) -> int:
    try:
        _, resident, of_files, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(of_files)) * resource.getpagesize()
