"""Flags that take several values, with commas between."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from kvtier.core.errors import SetupError, quoted

MAX_WORKERS = 1024
_GROUPED_DIGITS = re.compile(r"\d+(,\d{3})*,0\d\d(,\d{3})*(?!\d)")  # 1,024 is no sweep of 1 and 24

_T = TypeVar("_T")


def listed(flag: str, text: str, parse: Callable[[str], _T], *, repeats: bool = False) -> list[_T]:
    try:
        if grouped := _GROUPED_DIGITS.search(text):
            raise ValueError(f"commas separate the values of a list; write {quoted(grouped[0])} without them")
        values = [parse(part.strip()) for part in text.split(",")]
    except ValueError as error:
        raise SetupError(f"{flag}: {error}") from None
    return values if repeats else list(dict.fromkeys(values))


def worker_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= MAX_WORKERS):
        raise ValueError(f"{quoted(text)} is not a number from 1 to {MAX_WORKERS}")
    return int(text)


def one_of(names: Any, text: str) -> str:
    if text not in get_args(names):
        raise ValueError(f"{quoted(text)} is not one of {', '.join(get_args(names))}")
    return text


def number(text: str, least: float, most: float) -> float:
    with contextlib.suppress(ValueError):
        if least <= float(text) <= most:
            return float(text)
    raise ValueError(f"{quoted(text)} is not a number from {least:g} to {most:g}")
