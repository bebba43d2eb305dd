"""A benchmark's result as a table. Cells are plain text, whatever a server is named."""

from collections.abc import Container, Iterable

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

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
