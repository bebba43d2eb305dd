"""A file of prompts: JSON strings, or request bodies in any form that a log may have; or else a text on each line."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from kvtier.core.errors import SetupError
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin.prompts import Source

_SNIFFED_BYTES = 1024 * 1024
# An object on any line counts, or a log whose first line is broken would be warmed as text, without a word.
_JSON = re.compile(r'\A\s*(?:\[\s*[{"\]]|\{\s*")|^[ \t]*\{\s*"\w+"\s*:', re.MULTILINE)


def read_prompt_list(path: Path, source: Source) -> Iterator[tuple[int, pb.Prompt | str]]:
    """Each line's number, and its prompt or what is wrong with it."""
    from kvtier_tools.lint.log.records import Skipped, open_log, read_records

    named_json = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    with open_log(str(path)) as file:
        try:
            if not named_json and (lines := _text_lines(file)) is not None:
                yield from ((number, _of_line(line, source)) for number, line in enumerate(lines, 1) if line.strip())
                return
        except (OSError, EOFError, zlib.error) as error:
            raise SetupError(f"cannot read {path}: {error}") from None
        for record in read_records(file):
            if isinstance(record, Skipped):
                yield record.line, record.reason
                continue
            for value in record.value if isinstance(record.value, list) else [record.value]:
                try:
                    yield record.line, source.of_text(value) if isinstance(value, str) else source.of_body(value)
                except SetupError as error:
                    yield record.line, str(error)


def _text_lines(file: IO[bytes]) -> Iterator[str] | None:
    """None if it is JSON."""
    file.seek(0)
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file, mode="rb") if zipped else file
    start = stream.read(_SNIFFED_BYTES)
    encoding = json.detect_encoding(start)
    if _JSON.search(start.decode(encoding, "replace")):
        return None
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, "surrogateescape" if "8" in encoding else "replace")


def _of_line(line: str, source: Source) -> pb.Prompt | str:
    try:
        return source.of_text(line.removesuffix("\n"))
    except SetupError as error:
        return f"{error}; save the file as UTF-8"
