"""`kvtier bench tiers`."""

from collections.abc import Iterator
from typing import Any

from kvtier.core.units import MIB, format_bytes
from kvtier_tools.bench.options import TiersOptions
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.flags import Measured, benchmark
from kvtier_tools.cli.bench.output import show_table

_SPEEDS = (
    ("disk", "write", "Write, until durable"),
    ("disk", "unsynced_write", "Write, not durable"),
    ("disk", "read", "Read, page cache dropped"),
    ("copy", "to_device", "Host to device"),
    ("encryption", "write", "Write, with and without a key"),
    ("encryption", "read", "Read, with and without a key"),
)


@benchmark
def tiers(options: TiersOptions) -> Measured:
    """Each tier beside its hardware: disk and copy speeds, compression, encryption, and a large store's start."""
    from kvtier_tools.bench.tiers.run import run_tiers

    result = run_tiers(options)
    return Measured("tiers", result, _panels(result), _show)


def _panels(result: dict[str, Any]) -> list[Panel]:
    panels = [
        Panel(title, "GB/s", {name: speed["bytes_per_s"] / 1e9 for name, speed in result[part][kind].items()})
        for part, kind, title in _SPEEDS
        if part in result
    ]
    if sizes := result.get("compression"):
        names = {"raw": "raw_bytes", "in the disk tier": "stored_bytes", "its files": "file_bytes"}
        panels.append(Panel("Real bf16 KV", "MiB", {name: sizes[field] / MIB for name, field in names.items()}))
    if "startup" in result:
        stores = {f"{store['blocks']:,} blocks": store for store in result["startup"]["stores"]}
        memory = {name: store["memory_bytes"] / MIB for name, store in stores.items() if store["memory_bytes"]}
        panels.append(Panel("Start-up", "s", {name: store["ready_s"] for name, store in stores.items()}))
        panels.append(Panel("Memory after start-up", "MiB", memory))
    if hits_ms := _hits_ms(result):
        panels.append(Panel("TTFT of a disk hit", "ms", hits_ms))
    return panels


def _hits_ms(result: dict[str, Any]) -> dict[str, float]:
    groups = result["encrypted-hit"]["groups"] if "encrypted-hit" in result else {}
    return {name: group["median_ttft_ms"] for name, group in groups.items()}


def _show(result: dict[str, Any]) -> None:
    if rows := list(_speed_rows(result)):
        show_table(["", "contender", "GB/s", "range"], rows, text_columns=(0, 1))
        print()
    if sizes := result.get("compression"):
        raw, stored, files = (format_bytes(sizes[f"{name}_bytes"]) for name in ("raw", "stored", "file"))
        print(f"{sizes['tokens']:,} tokens of bf16 KV: {raw} raw, {stored} in the disk tier, {files} of files.\n")
    if "startup" in result:
        for store in result["startup"]["stores"]:
            memory = f", holding {format_bytes(store['memory_bytes'])}" if store["memory_bytes"] else ""
            print(f"A store of {store['blocks']:,} blocks is ready in {store['ready_s']:.2f} s{memory}.")
        print()
    if hits_ms := _hits_ms(result):
        show_table(["disk hit", "median TTFT"], ([name, f"{ms:,.0f} ms"] for name, ms in hits_ms.items()))
        print()
    show_table(["", "ratio"], ([name, f"{ratio:.2f}x"] for name, ratio in result["ratios"].items()))
    for note in result["notes"]:
        print(f"\n{note}")


def _speed_rows(result: dict[str, Any]) -> Iterator[list[str]]:
    for part, kind, title in _SPEEDS:
        for row, (name, speed) in enumerate(result[part][kind].items() if part in result else ()):
            low, high = (result[part]["size_bytes"] / pick(speed["samples_s"]) / 1e9 for pick in (max, min))
            yield ["" if row else title, name, f"{speed['bytes_per_s'] / 1e9:.2f}", f"{low:.2f}-{high:.2f}"]
