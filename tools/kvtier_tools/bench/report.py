"""What a benchmark reports: its progress, and its result on disk, as JSON for programs and a chart for people."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError

_WIDTH_INCHES = 9.0
_BAR_INCHES = 0.3
_FRAME_INCHES = 1.0  # a panel's title and axis


@dataclass(frozen=True)
class Panel:
    """One bar chart."""

    title: str
    unit: str
    bars: dict[str, float]
    log: bool = False


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def save(folder: Path, name: str, result: dict[str, Any], panels: list[Panel]) -> list[Path]:
    """Write NAME.json and NAME.png. Panels without bars are left out, and so is a chart without panels."""
    paths = [folder / f"{name}.json"]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        paths[0].write_text(json.dumps(result, indent=2) + "\n")
        if panels := [panel for panel in panels if panel.bars]:
            paths.append(folder / f"{name}.png")
            _draw(paths[1], panels)
    except OSError as error:
        raise SetupError(f"{paths[-1]} cannot be written: {error.strerror}") from None
    return paths


def _draw(path: Path, panels: list[Panel]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    heights = [_FRAME_INCHES + _BAR_INCHES * len(panel.bars) for panel in panels]
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # a label may hold a `$`
        figure = Figure(figsize=(_WIDTH_INCHES, sum(heights)), layout="constrained")
        rows = figure.subplots(len(panels), squeeze=False, height_ratios=[len(panel.bars) + 0.5 for panel in panels])
        for (axes,), panel in zip(rows, panels, strict=True):
            _draw_panel(axes, panel)
        figure.savefig(path, dpi=120)


def _draw_panel(axes: Any, panel: Panel) -> None:
    from matplotlib.ticker import FuncFormatter, NullFormatter

    values = list(panel.bars.values())
    bars = axes.barh(range(len(values)), values, tick_label=list(panel.bars), color="#3b78b5", height=0.7)
    axes.bar_label(bars, [three_digits(value) for value in values], padding=3)
    log = panel.log and min(values) > 0
    if log:
        axes.set_xscale("log")
        axes.set_xlim(min(values) / 10, max(values) * 3)
    else:
        axes.set_xlim(min(0, *values), max(values) * 1.15 or 1)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: three_digits(value)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_ylim(len(values) - 0.4, -0.6)
    axes.set_title(panel.title, loc="left", fontweight="bold", fontsize=11)
    axes.set_xlabel(f"{panel.unit} (log scale)" if log else panel.unit)
    axes.spines[["top", "right"]].set_visible(False)


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
