"""A sweep as a chart: hit rate and time to first token against the size of the cache, beside the best possible."""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes
from kvtier_tools.simulator.labels import SIZES, label, refusals, varied

_PANELS = {"hit_rate": "Hit rate (simulated)", "ttft_mean_s": "Mean time to first token (simulated)"}
_LEGEND_CHARACTERS = 120  # across the figure
_LEGEND_ROW_INCHES = 0.22
_LEVEL_TICKS = 7  # more are turned upright
_HEADROOM = 1.08


def draw_sweep(path: Path, runs: list[dict[str, Any]], size: str, token_bytes: int) -> None:
    try:
        sweep_figure(runs, size, token_bytes).savefig(path, dpi=120)
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}") from None


def sweep_figure(runs: list[dict[str, Any]], size: str, token_bytes: int) -> Figure:
    """A line for each combination of the other settings, and a best possible for each of the other sizes."""
    others = [name for name in varied(runs) if name != size]
    lines = _lines(runs, size, others or ["policy"])
    bounds = _lines(runs, size, [name for name in others if name in SIZES])
    sizes = sorted({run["fleet"][size] for run in runs})
    figure = Figure(layout="constrained")
    for axes, (field, title) in zip(panels := figure.subplots(1, 2), _PANELS.items(), strict=True):
        colors = {}
        markers = (marker for marker in itertools.cycle("os^Dv") for _ in range(10))  # the colors repeat after ten
        for (name, line), marker in zip(lines.items(), markers, strict=False):
            (drawn,) = axes.plot([line[value][field] for value in sizes], marker=marker, label=name)
            colors[id(line[sizes[0]])] = drawn.get_color()
        for name, line in bounds.items():
            color, text = (colors[id(line[sizes[0]])], f"best possible, {name}") if name else ("black", "best possible")
            axes.plot([line[value]["best_possible"][field] for value in sizes], "--", color=color, label=text)
        ticks = [_tick(value, size, token_bytes) for value in sizes]
        axes.set_xticks(range(len(sizes)), ticks, rotation=90 if len(sizes) > _LEVEL_TICKS else 0)
        axes.set_xlabel("workers" if size == "workers" else f"{size.replace('_', ' ')} of each worker, and their KV")
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        _scale(axes, field)
    handles, names = panels[0].get_legend_handles_labels()
    columns, notes = max(1, _LEGEND_CHARACTERS // (max(map(len, names)) + 8)), refusals(runs)
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    if notes:
        figure.suptitle("\n".join(notes), color="firebrick", fontsize="medium")
    figure.set_size_inches(11, 4.5 + _LEGEND_ROW_INCHES * (-(-len(names) // columns) + len(notes)))
    return figure


def _lines(runs: list[dict[str, Any]], size: str, names: list[str]) -> dict[str, dict[int, dict[str, Any]]]:
    """For each combination of these settings, its first run at each size."""
    lines: defaultdict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for run in runs:
        lines[label(run, names)].setdefault(run["fleet"][size], run)
    return lines


def _tick(value: int, size: str, token_bytes: int) -> str:
    if size == "workers":
        return f"{value:,}"
    return f"{value:,}\n{format_bytes(value * token_bytes)}" if value else "off"


def _scale(axes: Axes, field: str) -> None:
    least, most = axes.dataLim.intervaly
    if field == "ttft_mean_s" and most > 20 * least > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 1000 * least else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, most * _HEADROOM or 1)
    seconds = FuncFormatter(lambda value, _: f"{value:g} s")
    axes.yaxis.set_major_formatter(PercentFormatter(1) if field == "hit_rate" else seconds)
