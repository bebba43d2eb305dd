"""`kvtier bench tiers`."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Option

from kvtier.core.errors import SetupError, quoted
from kvtier.core.units import MIB, format_bytes
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_workers.settings import DEFAULT_MODEL

_PARTS = ("disk", "copy", "compression", "startup")
_SPEEDS = (
    ("disk", "write", "Write, until durable"),
    ("disk", "unsynced_write", "Write, not durable"),
    ("disk", "read", "Read, page cache dropped"),
    ("copy", "to_device", "Host to device"),
)


def tiers(
    parts: Annotated[str, Option(help="What to measure, with commas between.")] = ",".join(_PARTS),
    data_dir: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="A folder on the disk to measure. Default: temporary."),
    ] = None,
    blocks: Annotated[int, Option(min=2, max=65536, help="Blocks of 2 MiB that disk and copy move in a round.")] = 512,
    rounds: Annotated[int, Option(min=1, max=100, help="Rounds; medians are reported.")] = 5,
    lmcache: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="A Python that has lmcache, to measure its disk backend too."),
    ] = None,
    model: Annotated[str, Option(help="The model whose KV is compressed: a hub name or a folder.")] = DEFAULT_MODEL,
    startup_blocks: Annotated[int, Option(min=10, max=10**8, help="Blocks in the larger store.")] = 1_000_000,
    keep_stores: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="A folder in which the filled stores stay, for the next run."),
    ] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Each tier beside its hardware: disk and copy speeds, compression, and the start-up of a large store."""
    from kvtier_tools.bench.tiers.run import TiersOptions, run_tiers

    folder = (data_dir or Path(tempfile.gettempdir())).absolute()
    stores = keep_stores.absolute() if keep_stores else None
    result = run_tiers(
        TiersOptions(_chosen(parts), folder, blocks, rounds, lmcache, model, startup_blocks, stores), progress
    )
    publish("tiers", result, _panels(result), _show, out=out, as_json=as_json)


def _chosen(parts: str) -> list[str]:
    names = [name.strip() for name in parts.split(",")]
    if unknown := [name for name in names if name not in _PARTS]:
        raise SetupError(f"--parts has {quoted(unknown[0])}; choose from {', '.join(_PARTS)}")
    return [name for name in _PARTS if name in names]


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
    return panels


def _show(result: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    if "disk" in result or "copy" in result:
        console.print(_speed_table(result), "")
    if sizes := result.get("compression"):
        raw, stored, files = (format_bytes(sizes[f"{name}_bytes"]) for name in ("raw", "stored", "file"))
        print(f"{sizes['tokens']:,} tokens of bf16 KV: {raw} raw, {stored} in the disk tier, {files} of files.\n")
    if "startup" in result:
        for store in result["startup"]["stores"]:
            memory = f", holding {format_bytes(store['memory_bytes'])}" if store["memory_bytes"] else ""
            print(f"A store of {store['blocks']:,} blocks is ready in {store['ready_s']:.2f} s{memory}.")
        print()
    console.print(_target_table(result["targets"]))
    for note in result["notes"]:
        print(f"\n{note}")


def _speed_table(result: dict[str, Any]) -> Table:
    table = Table("", "contender", box=None)
    for name in ("GB/s", "range"):
        table.add_column(name, justify="right")
    for part, kind, title in _SPEEDS:
        for row, (name, speed) in enumerate(result[part][kind].items() if part in result else ()):
            low, high = (result[part]["size_bytes"] / pick(speed["samples_s"]) / 1e9 for pick in (max, min))
            table.add_row("" if row else title, name, f"{speed['bytes_per_s'] / 1e9:.2f}", f"{low:.2f}-{high:.2f}")
    return table


def _target_table(targets: list[dict[str, Any]]) -> Table:
    table = Table("", box=None)
    table.add_column("measured", justify="right")
    table.add_column("target")
    table.add_column("")
    for target in targets:
        unit = {"x": "x", "s": " s"}[target["unit"]]
        bounds = [f"{side.replace('_', ' ')} {target[side]:g}{unit}" for side in target if side.startswith("at_")]
        verdict = {True: "met", False: "MISSED", None: ""}[target.get("met")]
        table.add_row(target["name"], f"{target['value']:.2f}{unit}", "".join(bounds), verdict)
    return table
