"""A replay's result as a table and a chart: a column or a bar for each policy, and for each prediction."""

from typing import Any

from kvtier.core.errors import one_line
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.table import count, show_table

_TIMES = {
    "ttft_mean_s": "mean TTFT",
    "ttft_p90_s": "p90 TTFT",
    "ttft_p99_s": "p99 TTFT",
    "tbt_p99_s": "p99 time between tokens",
    "late_max_s": "sent late by at most",
}


def _columns(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    kinds = {"measured": "", "simulated": ", simulated"}
    runs = result["policies"].items()
    return {policy + label: run[kind] for policy, run in runs for kind, label in kinds.items() if kind in run}


def panels(result: dict[str, Any]) -> list[Panel]:
    def bars(figure: str, factor: int) -> dict[str, float]:
        return {name: factor * column[figure] for name, column in _columns(result).items() if column["requests"]}

    return [
        Panel("Prompt tokens that were cached", "%", bars("hit_rate", 100)),
        Panel("Time to first token", "ms, mean", bars("ttft_mean_s", 1000)),
        Panel("Time to first token", "ms, p99", bars("ttft_p99_s", 1000)),
    ]


def show(result: dict[str, Any]) -> None:
    named, traffic = _columns(result), result["traffic"]
    columns = list(named.values())
    rows = [["hit rate", *(_percent(column["hit_rate"]) for column in columns)]]
    for tier in dict.fromkeys(tier for column in columns for tier in column["hit_rate_by_tier"]):
        rows.append([f"  from {tier}", *(_percent(column["hit_rate_by_tier"].get(tier)) for column in columns)])
    for figure, label in _TIMES.items():
        rows.append([f"{label}, ms", *(_ms(column.get(figure)) for column in columns)])
    for worker in dict.fromkeys(worker for column in columns for worker in column["requests_by_worker"]):
        counts = (count(column["requests_by_worker"].get(worker, 0)) for column in columns)
        rows.append([f"requests at {one_line(worker)}", *counts])
    rows.append(["failed", *(count(column.get("failed")) for column in columns)])
    show_table(["", *named], rows)
    print(
        f"\n{traffic['requests']:,} of the trace's {traffic['trace_requests']:,} requests, with "
        f"{traffic['prompt_tokens']:,} prompt tokens over {traffic['span_s']:,.0f} s. "
        f"A cache without bounds would hit {traffic['reuse']:.1%}, and {traffic['trace_reuse']:.1%} in the whole trace."
    )
    if cut := traffic["cut_prompts"]:
        print(f"Prompts that were too long, and were cut: {cut:,}. A lower --block-tokens keeps them whole.")
    for policy, run in result["policies"].items():
        if off := run.get("difference"):
            print(
                f"{policy}: the simulator is off by {off['hit_rate_points']:+.1f} points of hit rate "
                f"(target {off['hit_rate_target_points']}) and {off['ttft_mean_share']:+.0%} of mean TTFT "
                f"(target {off['ttft_mean_target_share']:.0%}): {'met' if off['within_targets'] else 'missed'}."
            )


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _ms(seconds: float | None) -> str:
    return count(seconds and 1000 * seconds)
