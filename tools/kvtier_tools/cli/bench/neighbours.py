"""`kvtier bench neighbours`."""

from typing import Any

from kvtier.core.errors import one_line
from kvtier.core.units import MIB
from kvtier_tools.bench.options import NeighboursOptions
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.flags import Measured, benchmark
from kvtier_tools.cli.bench.output import count, show_table


@benchmark
def neighbours(options: NeighboursOptions) -> Measured:
    """A quiet tenant's time to first token, and the router's memory, while another tenant sends the worst it can."""
    from kvtier_tools.bench.neighbours.run import run_neighbours

    result = run_neighbours(options)
    cases = result["cases"].items()
    panels = [
        Panel("The quiet tenant's worst TTFT", "ms", {name: 1000 * case["worst_s"] for name, case in cases}),
        Panel("The router's peak memory", "MiB", {name: case["router_peak_bytes"] / MIB for name, case in cases}),
    ]
    missed = [f"{name} ({', '.join(case['missed'])})" for name, case in cases if case["missed"]]
    return Measured(
        "neighbours", result, panels, _show, f"targets were missed: {', '.join(missed)}" if missed else None
    )


def _show(result: dict[str, Any]) -> None:
    rows = []
    for name, case in result["cases"].items():
        times = (case[figure] for figure in ("alone_median_s", "median_s", "worst_s", "new_key_s"))
        figures = [*(seconds and 1000 * seconds for seconds in times), case["router_peak_bytes"] / MIB]
        rows.append([name, *map(count, figures), ", ".join(case["missed"]) or "none"])
    headings = ["case", "TTFT alone ms", "median ms", "worst ms", "new key ms", "router MiB", "targets missed"]
    show_table(headings, rows, text_columns=(0, 6))
    print("\nThe targets: TTFT within twice its own plus a second, the router under 1 GiB, and a clear error.")
    for name, case in result["cases"].items():
        print(f"\n{name}: the noisy tenant got")
        for outcome, times in case["told"].items():
            print(f"{times:>7,} x {one_line(outcome)}")
        for failure in case["quiet_failures"][:3]:
            print(f"  The quiet tenant failed with: {one_line(failure)}")
