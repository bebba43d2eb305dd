"""A TRACE argument as rows: a built-in workload, or a Mooncake-format file, whose faults are named by line."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvtier.core.errors import SetupError, quoted
from kvtier.core.text import decode
from kvtier.core.units import MIB, format_bytes
from kvtier_tools.traces.rows import TRACE_BLOCK_TOKENS, Row
from kvtier_tools.traces.workloads import WORKLOADS, workload

MAX_TRACE_BYTES = 512 * MIB
_MAX_TIMESTAMP_MS = 10**13  # Unix time fits
_MAX_TOKENS = 10**7
_EXACT_FLOAT = 2**53
_BLOCK_SIZES = [2**power for power in range(15)]
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_ARRAY_START = re.compile(r"\s*\[(?=\s*[{\]])")


def load_trace(source: str) -> list[Row]:
    """At least one row, in the order of arrival and starting at 0. Each has a prompt and asks for a token or more."""
    if source in WORKLOADS:
        return workload(source)
    try:
        return _read_trace(Path(source))
    except OSError as error:
        raise SetupError(
            f"cannot read the trace {quoted(source)}: {error.strerror}; "
            f"give a file, or a built-in workload: {', '.join(WORKLOADS)}"
        ) from None


class _BadLine(Exception):
    def __init__(self, offset: int, cause: object) -> None:
        super().__init__(cause)
        self.offset = offset


def _read_trace(path: Path) -> list[Row]:
    text = _read_text(path)
    try:
        found = {offset: _row(offset, value) for offset, value in _values(text)}
        _check_id_counts(found)
    except _BadLine as error:
        line = text.count("\n", 0, error.offset) + 1
        raise SetupError(f"the trace {path}, line {line}: {error}") from None
    if not found:
        raise SetupError(f"the trace {path} is empty; it needs one JSON object for each request")
    rows = sorted(found.values(), key=lambda row: row.timestamp)
    return [replace(row, timestamp=row.timestamp - rows[0].timestamp) for row in rows]


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        try:
            data = (gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(MAX_TRACE_BYTES + 1)  # noqa: SIM115
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise SetupError(f"the trace {path} is a damaged gzip file: {error}") from None
    if len(data) > MAX_TRACE_BYTES:
        raise SetupError(f"the trace {path} is above the limit of {format_bytes(MAX_TRACE_BYTES)}; take a part of it")
    return decode(data, f"the trace {path}")


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value and its offset, whether they stand one after the other or in an array."""
    decoder, offset, end = json.JSONDecoder(), 0, len(text.rstrip())
    if array := _ARRAY_START.match(text):
        offset, end = array.end(), end - 1
        if text[end] != "]":
            raise _BadLine(end, "the array does not end with ]; is the file cut off?")
    while (between := _BETWEEN_ROWS.match(text, offset)) and (start := between.end()) < end:
        try:
            value, offset = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _BadLine(start, f"the row is not valid JSON ({error})") from None
        yield start, value


def _row(offset: int, value: Any) -> Row:
    try:
        if not isinstance(value, dict):
            raise ValueError(f"the row is {quoted(value)}, not a JSON object")
        if missing := [name for name in Row.__struct_fields__ if name not in value]:
            raise ValueError(f"the row has no {', '.join(missing)}; its fields are {quoted(list(value))}")
        if not isinstance(ids := value["hash_ids"], list):
            raise ValueError(f"hash_ids is {quoted(ids)}; it must be a list of whole numbers")
        return Row(
            _number("timestamp", value["timestamp"], 0, _MAX_TIMESTAMP_MS, "ms"),
            _tokens("input_length", value["input_length"], 1),
            _tokens("output_length", value["output_length"], 0) or 1,  # a prefill always gives a token
            [block if type(block) is int else _whole("an id in hash_ids", block) for block in ids],
        )
    except ValueError as error:
        raise _BadLine(offset, error) from None


def _number(name: str, value: Any, least: int, most: int, unit: str) -> Any:
    if type(value) not in (int, float) or not least <= value <= most:
        raise ValueError(f"{name} is {quoted(value)}; it must be a number from {least} to {most:,} {unit}")
    return value


def _tokens(name: str, value: Any, least: int) -> int:
    return _whole(name, _number(name, value, least, _MAX_TOKENS, "tokens"))


def _whole(name: str, value: Any) -> int:
    if type(value) not in (int, float) or value % 1:
        raise ValueError(f"{name} is {quoted(value)}; it must be a whole number")
    if abs(value) >= _EXACT_FLOAT:
        raise ValueError(f"{name} is {quoted(value)}, which may have lost digits; write it without a point or exponent")
    return int(value)


def _check_id_counts(rows: dict[int, Row]) -> None:
    def needed(row: Row, block_size: int) -> int:
        return -(-row.input_length // block_size)

    for offset, row in rows.items():
        if len(row.hash_ids) != (count := needed(row, TRACE_BLOCK_TOKENS)):
            sizes = (size for size in _BLOCK_SIZES if all(len(r.hash_ids) == needed(r, size) for r in rows.values()))
            hint = f"; the trace seems to use blocks of {size} tokens" if (size := next(sizes, None)) else ""
            raise _BadLine(
                offset,
                f"hash_ids has {len(row.hash_ids)} ids, but an input_length of {row.input_length} needs {count}, "
                f"one for each {TRACE_BLOCK_TOKENS} tokens or part of them{hint}",
            )
