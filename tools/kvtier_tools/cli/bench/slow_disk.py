"""`kvtier bench slow-disk`."""

from typing import Any

from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench import flags
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.table import count, show_table
from kvtier_workers.settings import DEFAULT_MODEL


def slow_disk(
    model: flags.Model = DEFAULT_MODEL,
    dtype: flags.Dtype = "auto",
    prefix_tokens: flags.PrefixTokens = 4000,
    repeats: flags.Repeats = 3,
    data_dir: flags.DataDir = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Time to first token with the disk throttled far below the speed of recomputing, against cold."""
    from kvtier_tools.bench.slow_disk import SlowDiskOptions, run_slow_disk

    result = run_slow_disk(flags.read_local(model, dtype, data_dir), SlowDiskOptions(prefix_tokens, repeats), progress)
    bars = {
        f"{name} ({number})": sample["ttft_ms"]
        for name, group in result["groups"].items()
        for number, sample in enumerate(group["samples"], 1)
    }
    panel = Panel(f"Time to first token, a prefix of {prefix_tokens:,} tokens", "ms", bars)
    publish("slow-disk", result, [panel], _show, out=out, as_json=as_json)


def _show(result: dict[str, Any]) -> None:
    rows = [
        [name, *map(count, (len(group["samples"]), group["median_cached_tokens"], group["median_ttft_ms"]))]
        for name, group in result["groups"].items()
    ]
    show_table(["prefix", "runs", "cached", "median TTFT ms"], rows)
    print(
        f"\nWith the disk throttled, a request takes {result['median_over_cold']:.2f}x the time of a cold one, "
        f"and {result['worst_over_cold']:.2f}x at worst.\n"
        f"The throttle aims at {result['intended_disk_over_recompute']:.0%} of the speed of recomputing. "
        f"Over a whole request the disk gave at most {result['disk_over_recompute']:.0%}."
    )
