"""`kvtier bench index`."""

from typing import Annotated, Any

from typer import Option

from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.table import count, show_table


def index(
    workers: Annotated[int, Option(min=1, max=1024, help="Workers in the index.")] = 256,
    entries: Annotated[int, Option(min=1000, max=100_000_000, help="Blocks that they hold together.")] = 10_000_000,
    prompt_blocks: Annotated[int, Option(min=1, max=16_384, help="Keys in a lookup, of 32 tokens each.")] = 3125,
    lookups: Annotated[int, Option(min=1, max=100_000, help="Lookups in each case.")] = 500,
    events: Annotated[int, Option(min=1, max=10_000_000, help="Block events in each case.")] = 1_000_000,
    snapshot_blocks: Annotated[int, Option(min=1, max=4_000_000, help="Blocks of the worker that joins.")] = 1_000_000,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """The router's index in a large fleet: lookups, events, memory, and routing during a snapshot."""
    from kvtier_tools.bench.index.run import IndexOptions, run_index_bench

    result = run_index_bench(IndexOptions(workers, entries, prompt_blocks, lookups, events, snapshot_blocks), progress)
    lookup_bars = {f"{c['shape']}, {c['workers']} workers, {c['caches']}": c["p99_ms"] for c in result["lookups"]}
    event_bars = {f"{case['keys_each']} to an event": case["blocks_per_s"] for case in result["events"]}
    panels = [
        Panel(f"A lookup of {prompt_blocks:,} keys, p99", "ms", lookup_bars),
        Panel("Block events", "blocks a second", event_bars),
        Panel("Memory for an entry", "bytes", result["entry_bytes"]),
    ]
    publish("index", result, panels, _show, out=out, as_json=as_json)


def _show(result: dict[str, Any]) -> None:
    show_table(
        ["lookup", "workers", "CPU caches", "p50 ms", "p99 ms"],
        (
            [c["shape"], str(c["workers"]), c["caches"], f"{c['p50_ms']:.3f}", f"{c['p99_ms']:.3f}"]
            for c in result["lookups"]
        ),
    )
    print()
    show_table(
        ["keys in an event", "events in an update", "blocks a second"],
        ([count(case[name]) for name in ("keys_each", "events_each", "blocks_per_s")] for case in result["events"]),
    )
    snapshot, delay = result["snapshot"], result["snapshot"]["lookup_delay"]
    sizes = ", ".join(f"{size_bytes:.0f} bytes {stage}" for stage, size_bytes in result["entry_bytes"].items())
    print(f"\nEach of {result['entries']:,} entries takes {sizes}.")
    print(f"A snapshot of {snapshot['blocks']:,} blocks took {snapshot['seconds']:.2f} s.", end=" ")
    print(f"Lookups were done {delay['p50_ms']:.2f} ms after they fell due, and {delay['p99_ms']:.2f} ms at p99.\n")
    show_table(["worst case of", "measured", "target", "met"], map(_target_row, result["targets"]))


def _target_row(target: dict[str, Any]) -> list[str]:
    bound = f"at most {target['at_most']:,g}" if "at_most" in target else f"at least {target['at_least']:,}"
    return [target["name"], f"{target['value']:,} {target['unit']}", bound, "yes" if target["met"] else "NO"]
