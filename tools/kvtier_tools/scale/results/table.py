"""The runs' figures as rows of text, for the terminal and the report."""

from collections.abc import Iterable

from kvtier_tools.scale.results.result import RunResult

# A figure's heading and format.
COLUMNS = {
    "requests": ("requests", "{:,}"),
    "failed": ("failed", "{:,}"),
    "failovers": ("failovers", "{:,}"),
    "lost_workers": ("lost workers", "{:,}"),
    "hit_rate": ("hit rate", "{:.1%}"),
    "ttft_p50_s": ("TTFT p50", "{:.3f} s"),
    "ttft_p90_s": ("p90", "{:.3f} s"),
    "ttft_p99_s": ("p99", "{:.3f} s"),
    "imbalance": ("imbalance", "{:.2f}"),
    "router_cpu_ms": ("router CPU", "{:.2f} ms"),
    "router_cpu_ratio": ("over smallest fleet", "{:.2f}"),
    "router_memory_growth": ("router memory growth", "{:+.1%}"),
    "worker_memory_growth": ("worker memory growth", "{:+.1%}"),
    "late_p99_s": ("sent late p99", "{:.3f} s"),
}
BRIEF = ("requests", "failed", "failovers", "hit_rate", "ttft_p50_s", "ttft_p99_s", "imbalance", "router_cpu_ms")


def table(runs: list[RunResult], figures: Iterable[str] = COLUMNS) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. A figure that no run has is left out."""
    shown = [name for name in figures if any(getattr(run, name) is not None for run in runs)]
    rows = [[run.label, *(_cell(name, getattr(run, name)) for name in shown)] for run in runs]
    return ["run", *(COLUMNS[name][0] for name in shown)], rows


def _cell(name: str, value: float | None) -> str:
    return "-" if value is None else COLUMNS[name][1].format(value)
