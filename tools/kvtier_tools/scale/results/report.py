"""A result for people: a table for the terminal, and one HTML file, which loads nothing and runs nothing."""

import base64
from collections.abc import Iterable
from importlib.resources import files

import jinja2

from kvtier_tools.scale.results import charts
from kvtier_tools.scale.results.result import Result, RunResult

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


def html_report(result: Result) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["image"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    template = environment.from_string((files(__package__) / "report.html.jinja").read_text("utf-8"))
    varied = [axis for axis in ("workers", "rate") if len({getattr(run, axis) for run in result.runs}) > 1]
    headings, rows = table(result.runs)
    return template.render(result=result, headings=headings, rows=rows, axes=varied or ["workers"], charts=charts)


def table(runs: list[RunResult], figures: Iterable[str] = COLUMNS) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. A figure that no run has is left out."""
    shown = [name for name in figures if any(getattr(run, name) is not None for run in runs)]
    rows = [[run.label, *(_cell(name, getattr(run, name)) for name in shown)] for run in runs]
    return ["run", *(COLUMNS[name][0] for name in shown)], rows


def _cell(name: str, value: float | None) -> str:
    return "-" if value is None else COLUMNS[name][1].format(value)
