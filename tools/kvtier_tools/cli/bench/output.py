"""What every benchmark puts out: progress on stderr, its result on stdout, and with `--out` JSON and a chart."""

import json
import tempfile
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from kvtier.core.errors import SetupError
from kvtier_tools.bench.report import Panel, progress, save


def writable(folder: Path | None) -> Path | None:
    """Runs while the flags are read, so that no run is wasted."""
    if folder is None:
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"--out {folder} is not a folder that can be written: {error.strerror}") from None
    return folder


Out = Annotated[
    Path | None, Option("--out", metavar="DIR", callback=writable, help="A folder for the result: JSON and a chart.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def publish(
    name: str,
    result: dict[str, Any],
    panels: list[Panel],
    show: Callable[[dict[str, Any]], None],
    *,
    out: Path | None,
    as_json: bool,
) -> None:
    """It prints first, so that the result outlives a failure to save it."""
    if as_json:
        print(json.dumps(result))
    else:
        show(result)
    if out:
        progress(f"wrote {' and '.join(map(str, save(out, name, result, panels)))}")


_WIDTH = 120  # of output that goes to no terminal


def show_table(headings: list[str], rows: Iterable[list[str]], text_columns: Container[int] = (0,)) -> None:
    """The other columns hold numbers, and are aligned to the right."""
    columns = (Column(name, justify="left" if n in text_columns else "right") for n, name in enumerate(headings))
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    (console if console.is_terminal else Console(width=_WIDTH)).print(table)


def count(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


def percentages(shares: dict[str, float]) -> str:
    return ", ".join(f"{source} {share:.0%}" for source, share in shares.items() if share >= 0.005) or "-"
