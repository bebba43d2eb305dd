"""The report's charts, as SVG. Text from outside stays out of them."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from kvtier.core.units import MIB
from kvtier_tools.scale.results.result import RunResult
from kvtier_tools.scale.results.stats import TIERS

_WIDTH_INCHES = 12.0
_ROW_INCHES = 2.7
_BAR_INCHES = 0.3
_LOG_FROM = 50  # times between the least and the greatest value
_COLORS = {"kvtier": "#1f6fb5", "round-robin": "#d9822b"}
_MARKERS: dict[str, dict[str, Any]] = {
    "kvtier": {"markersize": 5},
    "round-robin": {"markersize": 9, "fillstyle": "none"},
}  # both show where equal
_TIER_COLORS = dict(zip(TIERS, ("#1f6fb5", "#56b4e9", "#009e73", "#cc79a7"), strict=True))
_EVENT_COLORS = {"kill": "#c0392b", "lost": "#c0392b", "drain": "#7b4fa3", "add": "#1e7e45"}
_AXES = {"workers": "workers", "rate": "requests a second"}
_PANELS: dict[str, Callable[[RunResult], float | None]] = {
    "TTFT p50, seconds": lambda run: run.ttft_p50_s,
    "TTFT p90, seconds": lambda run: run.ttft_p90_s,
    "TTFT p99, seconds": lambda run: run.ttft_p99_s,
    "Hit rate": lambda run: run.hit_rate,
    "Hit rate on the device": lambda run: run.hit_rate_by_tier["device"],
    "Busiest worker over the mean": lambda run: run.imbalance,
    "Failed requests": lambda run: run.failed,
    "Router CPU a request, ms": lambda run: run.router_cpu_ms,
}


def against(runs: list[RunResult], axis: str) -> bytes:
    """The figures against `workers` or `rate`, with a line for each policy and each value of the other."""
    (other,) = _AXES.keys() - {axis}
    ticks, others = (sorted({getattr(run, name) for run in runs}) for name in (axis, other))
    lines: defaultdict[tuple[str, float], list[RunResult]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: getattr(run, axis)):
        lines[run.policy, getattr(run, other)].append(run)
    figure = Figure((_WIDTH_INCHES, 2 * _ROW_INCHES + 0.4), layout="constrained")
    for axes, (title, read) in zip(figure.subplots(2, 4).flat, _PANELS.items(), strict=True):
        for (policy, value), line in lines.items():
            rank, places = others.index(value), [ticks.index(getattr(run, axis)) for run in line]
            style = ("-", "--", ":", "-.")[rank % 4] + "os^Dv"[rank % 5]
            label = f"{policy}, {value:g} {_AXES[other]}"
            looks: dict[str, Any] = {"color": _COLORS[policy], "label": label, "clip_on": False, **_MARKERS[policy]}
            axes.plot(places, _gaps([read(run) for run in line]), style, **looks)
        axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
        axes.set_xlim(-0.3, len(ticks) - 0.7)
        _finish(axes, title, _AXES[axis])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=4, frameon=False)
    return _svg(figure)


def tiers(runs: list[RunResult]) -> bytes:
    figure = Figure((_WIDTH_INCHES, 0.9 + _BAR_INCHES * len(runs)), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(runs)
    for tier, color in _TIER_COLORS.items():
        shares = [run.hit_rate_by_tier[tier] for run in runs]
        axes.barh(range(len(runs)), shares, 0.7, ends, color=color, label=tier, tick_label=[run.label for run in runs])
        ends = [end + share for end, share in zip(ends, shares, strict=True)]
    axes.bar_label(axes.containers[-1], [f"{end:.1%}" for end in ends], padding=4)  # type: ignore[arg-type]
    axes.set(xlim=(0, 1), ylim=(len(runs) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(TIERS), frameon=False)
    return _svg(figure)


def timeline(run: RunResult) -> bytes:
    """One run over time, and its requests by worker."""
    figure = Figure((_WIDTH_INCHES, 2 * _ROW_INCHES), layout="constrained")
    ttft, hits, ended, router, worker, balance = figure.subplots(2, 3).flat
    points, color = run.timeline[1:], _COLORS[run.policy]
    times_s = [point.at_s for point in points]
    ttft.plot(times_s, _gaps([point.ttft_p99_s for point in points]), ".-", color="#999999", label="p99")
    ttft.plot(times_s, _gaps([point.ttft_p50_s for point in points]), ".-", color=color, label="p50")
    hits.plot(times_s, _gaps([point.hit_rate for point in points]), ".-", color=color)
    edges_s = [point.at_s for point in run.timeline]
    # The last interval can be a moment, in which one request would look like a peak.
    spans_s = [max(end - start, times_s[0]) for start, end in zip(edges_s, times_s, strict=False)]
    for name, label, shade in (("requests", "all", color), ("failed", "failed", _EVENT_COLORS["kill"])):
        rates = [getattr(point, name) / span_s for point, span_s in zip(points, spans_s, strict=True)]
        ended.stairs(rates, edges_s, baseline=None, color=shade, label=label, linewidth=1.5)
    for axes, name in ((router, "router_memory_bytes"), (worker, "worker_memory_bytes")):
        known = [(point.at_s, size / MIB) for point in run.timeline if (size := getattr(point, name))]
        axes.plot([at_s for at_s, _ in known], [size for _, size in known], ".-", color=color)
    titles = (
        "TTFT, seconds",
        "Hit rate",
        "Requests that end, a second",
        "A router's memory, MiB",
        "A worker's memory, MiB",
    )
    for axes, title in zip((ttft, hits, ended, router, worker), titles, strict=True):
        axes.set_xlim(0, times_s[-1])
        _finish(axes, title, "seconds")
        for event in run.events:
            axes.axvline(event.at_s, color=_EVENT_COLORS[event.action], linestyle="--", linewidth=1)
    for axes in (ttft, ended):
        axes.legend(
            loc="lower right", bbox_to_anchor=(1, -0.3), ncols=2, frameon=False, columnspacing=0.8, handlelength=1
        )
    changed = {name: _EVENT_COLORS[event.action] for event in run.events for name in event.workers}
    counts = run.requests_by_worker
    balance.bar(range(len(counts)), list(counts.values()), color=[changed.get(name, color) for name in counts])
    balance.xaxis.set_major_locator(MaxNLocator(integer=True))
    _finish(balance, "Requests by worker", "worker")
    return _svg(figure)


def _gaps(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _finish(axes: Axes, title: str, xlabel: str) -> None:
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    axes.set_xlabel(xlabel)
    axes.spines[["top", "right"]].set_visible(False)
    least, most = axes.dataLim.intervaly
    if not math.isfinite(most):
        axes.text(0.5, 0.5, "not measured", ha="center", color="#666666", transform=axes.transAxes)
        axes.set_yticks([])
        return
    if title.startswith("TTFT") and most > _LOG_FROM * least > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1 if title.startswith("Hit") else most * 1.1 or 1)
    if title.startswith("Failed"):
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    plain = FuncFormatter(lambda value, _: f"{value:,g}")
    axes.yaxis.set_major_formatter(PercentFormatter(1) if title.startswith("Hit") else plain)


def _svg(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()
