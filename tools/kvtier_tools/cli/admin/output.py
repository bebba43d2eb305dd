"""Answers as tables or JSON. Control characters in names are escaped, so that none reaches the terminal."""

import json
import math
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from google.protobuf.message import Message

from kvtier.core.errors import one_line

TIERS = ("device", "host", "disk", "peer")


def jsonable(value: Any) -> Any:
    """Every field by its name, with null for an absent one. Unlike protobuf's own JSON, numbers stay numbers."""
    if isinstance(value, Message):
        return {
            field.name: None
            if field.has_presence and not value.HasField(field.name)
            else jsonable(getattr(value, field.name))
            for field in value.DESCRIPTOR.fields
        }
    if isinstance(value, Mapping):
        return {name: jsonable(value[name]) for name in sorted(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else list(map(jsonable, value))


def print_json(value: Any) -> None:
    print(json.dumps(jsonable(value) if isinstance(value, Message) else value), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are text, and the others figures. No cell is truncated, because users copy names."""
    from rich.cells import cell_len

    lines = [list(headings), *([one_line(cell) or "-" for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < left else gap + cell

    return "\n".join("  ".join(padded(*item) for item in enumerate(line)).rstrip() for line in lines)


def paragraph(text: str) -> str:
    import textwrap

    if not sys.stdout.isatty():
        return one_line(text)
    return textwrap.fill(one_line(text), min(shutil.get_terminal_size().columns, 120), break_on_hyphens=False)


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def seconds(value_s: float) -> str:
    for unit, size_s in (("d", 86_400), ("h", 3600), ("min", 60)):
        if value_s >= 2 * size_s:
            return f"{value_s / size_s:.0f} {unit}"
    return f"{value_s:.1f} s" if value_s >= 1 else f"{value_s * 1000:.0f} ms"


def utc(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def cache_switch(mode: str, cache_percent: float) -> str:
    return f"{mode}, {cache_percent:g}%" if cache_percent < 100 else mode


def by_tier(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{tier} {counts[tier]:,}" for tier in TIERS if counts.get(tier))
