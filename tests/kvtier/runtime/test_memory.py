import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB, MIB
from kvtier.runtime import host_memory
from kvtier.runtime.resources import Memory, usable_memory
from tests.containers import V1, V2, container

MACHINE = Memory(512 * GIB, 400 * GIB)
NO_V1_LIMIT = 9223372036854771712


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB, available=400 * GIB))


def v2(group, limit, used=0, high="max", **stat):
    files = {"max": limit, "high": high, "current": used, "stat": "\n".join(f"{k} {v}" for k, v in stat.items())}
    return {f"{group}/memory.{name}": text for name, text in files.items()}


def v1(group, limit, used=0, **stat):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": "\n".join(f"{k} {v}" for k, v in stat.items())}
    return {f"{group}/memory.{name}": text for name, text in files.items()}


def limited(total_gib, free_gib):
    return Memory(total_gib * GIB, free_gib * GIB, limited=True)


UNIFIED = [(V2, "/", "cg")]
HYBRID = [(V2, "/", "cg"), (V1, "/", "cpu"), (V1, "/", "memory")]
CASES = {
    "no limit": ("0::/", UNIFIED, v2("cg", "max", 9 * GIB), MACHINE),
    "a limit above the machine's memory": ("0::/", UNIFIED, v2("cg", 999 * GIB), MACHINE),
    "v2": ("0::/", UNIFIED, v2("cg", 24 * GIB, 4 * GIB), limited(24, 20)),
    "v2, throttled": ("0::/", UNIFIED, v2("cg", 24 * GIB, 4 * GIB, high=16 * GIB), limited(16, 12)),
    "v2, over its limit": ("0::/", UNIFIED, v2("cg", "max", 17 * GIB, high=16 * GIB), limited(16, 0)),
    "the page cache is free, shared memory is not": (
        "0::/",
        UNIFIED,
        v2("cg", 24 * GIB, 23 * GIB, file=20 * GIB, shmem=5 * GIB, active_file=7 * GIB, inactive_file=8 * GIB),
        limited(24, 16),
    ),
    "the machine has less free": ("0::/", UNIFIED, v2("cg", 500 * GIB, GIB), limited(500, 400)),
    "nested, with a sibling that fills the parent": (
        "0::/pod/a:b/c",
        UNIFIED,
        v2("cg/pod", 64 * GIB, 58 * GIB) | v2("cg/pod/a:b", 24 * GIB, GIB) | v2("cg/pod/a:b/c", "max", GIB),
        limited(24, 6),
    ),
    "a mount with a space": ("0::/", [(V2, "/", "c g")], v2("c g", 8 * GIB), limited(8, 8)),
    "the mount is of another group": ("0::/../other", UNIFIED, v2("cg", GIB) | v2("other", GIB), MACHINE),
    "v1, no limit": ("4:memory:/a\n0::/", HYBRID, v1("memory/a", NO_V1_LIMIT, GIB), MACHINE),
    "v1, nested": (
        "5:cpu:/\n4:memory:/a/b\n0::/",
        HYBRID,
        v1("memory/a/b", NO_V1_LIMIT) | v1("memory/a", 8 * GIB, 7 * GIB, inactive_file=0, total_inactive_file=2 * GIB),
        limited(8, 3),
    ),
    "v1, with only the container's group mounted": (
        "4:memory:/docker/1f",
        [(V1, "/docker/1f", "memory")],
        v1("memory", 8 * GIB, GIB),
        limited(8, 7),
    ),
    "v1, limited by a hidden group": (
        "4:memory:/pod/1f",
        [(V1, "/pod/1f", "memory")],
        v1("memory", NO_V1_LIMIT, GIB, hierarchical_memory_limit=6 * GIB),
        limited(6, 5),
    ),
    "nothing is mounted": ("0::/a", [], {}, MACHINE),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "memory"), CASES.values(), ids=CASES)
def test_memory_is_the_machines_within_every_limit(groups, mounts, files, memory, tmp_path):
    assert usable_memory(container(tmp_path, groups, mounts, files)) == memory


def test_a_system_without_proc_has_the_machines_memory(tmp_path):
    assert usable_memory(tmp_path) == MACHINE


def test_a_refusal_names_the_containers_limit():
    limited(8, 3).require("--host-cache", 3 * GIB)
    with pytest.raises(SetupError, match=r"--host-cache is 4 GiB, but only 3 GiB .* the container's limit of 8 GiB"):
        limited(8, 3).require("--host-cache", 4 * GIB)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the file is not memory")
def test_the_host_file_stops_growing_when_another_worker_takes_the_memory(monkeypatch):
    fd = host_memory.create_host_file()

    def memory():  # the other takes as much as this one
        return Memory(GIB, 30 * MIB - 2 * os.fstat(fd).st_blocks * 512)

    monkeypatch.setattr(host_memory, "usable_memory", memory)
    monkeypatch.setattr(host_memory, "_STEP_BYTES", 2 * MIB)
    assert host_memory.grow_host_file(fd, 20 * MIB, MIB, keep_free_bytes=10 * MIB) == 10 * MIB == os.fstat(fd).st_size
    os.close(fd)
