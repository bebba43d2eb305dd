"""What the tiers aim at, and how a run of `kvtier bench tiers` compares."""

from collections.abc import Iterator
from typing import Any

from kvtier_tools.bench.tiers.lmcache import LMCACHE
from kvtier_tools.probes.disk import PLAIN, TIER

_Target = dict[str, Any]


def targets(parts: dict[str, Any]) -> list[_Target]:
    """Each has a name, a value, a unit, `at_least` or `at_most` if it has a bound, and then `met`."""
    judges = {"disk": _disk, "copy": _copy, "compression": _compression, "startup": _startup}
    return [target for name, part in parts.items() for target in judges[name](part)]


def _at_least(name: str, value: float, bound: float) -> _Target:
    return {"name": name, "value": value, "unit": "x", "at_least": bound, "met": value >= bound}


def _at_most(name: str, value: float, bound: float, unit: str = "x") -> _Target:
    return {"name": name, "value": value, "unit": unit, "at_most": bound, "met": value <= bound}


def _best(speeds: dict[str, Any], prefix: str) -> float:
    """A rival counts at its best setting, chosen anew for each comparison."""
    return float(max(speed["bytes_per_s"] for name, speed in speeds.items() if name.startswith(prefix)))


def _disk(part: dict[str, Any]) -> Iterator[_Target]:
    write, read = _best(part["write"], TIER), _best(part["read"], TIER)
    yield _at_least("disk write / plain file with fsync", write / _best(part["write"], PLAIN), 0.7)
    yield _at_least("disk read / plain file", read / _best(part["read"], PLAIN), 0.7)
    if part["lmcache_version"]:
        yield _at_least("disk write / LMCache with a sync", write / _best(part["write"], LMCACHE), 1)
        unsynced = write / _best(part["unsynced_write"], LMCACHE)
        yield {"name": "disk write / LMCache as it is, not durable", "value": unsynced, "unit": "x"}
        yield _at_least("disk read / LMCache", read / _best(part["read"], LMCACHE), 1)


def _copy(part: dict[str, Any]) -> Iterator[_Target]:
    speeds = part["to_device"]
    yield _at_least("host to device / plain copy", _best(speeds, TIER) / _best(speeds, "plain"), 0.8)


def _compression(part: dict[str, Any]) -> Iterator[_Target]:
    yield _at_least("compression of bf16 KV, bit-exact", part["ratio"], 1.4)


def _startup(part: dict[str, Any]) -> Iterator[_Target]:
    small, large = part["stores"]
    yield _at_most(f"start-up of {large['blocks']:,} blocks", large["ready_s"], 10, "s")
    yield _at_most("start-up time / that of a tenth", large["ready_s"] / small["ready_s"], 10)
    if large["memory_bytes"] and small["memory_bytes"]:
        yield _at_most("start-up memory / that of a tenth", large["memory_bytes"] / small["memory_bytes"], 10)
