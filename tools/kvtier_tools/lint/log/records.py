"""A log as a stream of JSON values, whether they stand one to a line, in an array, or pretty-printed."""

import codecs
import contextlib
import gzip
import io
import json
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from kvtier.core.errors import SetupError, quoted
from kvtier.core.text import MARK_DAMAGE, encoding_of
from kvtier.core.units import GIB, MIB, format_bytes

MAX_RECORD_CHARS = 32 * MIB  # the router's default limit for a body
MAX_PIPED_BYTES = 16 * GIB
_READ_BYTES = 256 * 1024
_LOOKAHEAD_CHARS = 256
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_OPENING = re.compile(r'(?:\{\s*"requests"\s*:\s*)?\[(?=\s*[{\]])')  # with `requests`, it is Anthropic's batch
_CLOSING = re.compile(r"\](?:\s*\})?")
_SPREAD_OBJECT = re.compile(r"\{[ \t]*\n[ \t]")
_FIRST_KEY = re.compile(r'\{"\w{1,64}"')


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    value: Any


@dataclass(frozen=True, slots=True)
class Skipped:
    line: int
    reason: str


@contextlib.contextmanager
def open_log(name: str) -> Iterator[IO[bytes]]:
    """A file that can be read twice. A pipe is copied to a temporary file that has no name."""
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
            if file.isatty():
                raise SetupError("the log is a terminal; name a file, or pipe the log in")
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while data := pipe.read(MIB):
                    if file.write(data) and file.tell() > MAX_PIPED_BYTES:
                        raise SetupError(f"a piped log is limited to {format_bytes(MAX_PIPED_BYTES)}; name a file")
        except OSError as error:
            raise SetupError(f"cannot read the log {quoted(name)}: {error.strerror}") from None
        yield file


def read_records(file: IO[bytes]) -> Iterator[Record | Skipped]:
    window, in_array = _Window(_texts(file)), False
    while window.skip_between():
        line = window.line
        if bracket := (_CLOSING if in_array else _OPENING).match(window.text, window.at):
            in_array = not in_array
            window.move_to(bracket.end())
            continue
        try:
            value = window.take_value()
        except ValueError as error:
            window.skip_record(in_array=in_array)
            yield Skipped(line, str(error))
        else:
            yield Record(line, value)
    if window.damage:
        yield Skipped(window.line, f"the file cannot be read from here on: {window.damage}")


def _texts(file: IO[bytes]) -> Iterator[str]:
    file.seek(0)
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    read = gzip.GzipFile(fileobj=file, mode="rb").read1 if zipped else file.read
    data = read(_READ_BYTES)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding_of(data))(MARK_DAMAGE), True)
    while data:
        yield decoder.decode(data)
        data = read(_READ_BYTES)


class _Window:
    """The part of the text that is in memory, and a position in it."""

    def __init__(self, texts: Iterator[str]) -> None:
        self._texts = texts
        self._decoder = json.JSONDecoder()
        self.text, self.at, self.line = "", 0, 1
        self._indent = 0
        self.damage = ""

    def move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at

    def skip_between(self) -> bool:
        """Whether anything follows."""
        while True:
            gap = _BETWEEN.match(self.text, self.at)
            assert gap
            if "\n" in gap[0]:
                self._indent = len(gap[0].rpartition("\n")[2])
            self.move_to(gap.end())
            if len(self.text) - self.at >= _LOOKAHEAD_CHARS or not self._grow():
                return self.at < len(self.text)

    def take_value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - _LOOKAHEAD_CHARS
                if cut_off and len(self.text) - self.at > MAX_RECORD_CHARS:
                    raise ValueError(f"it has more than {MAX_RECORD_CHARS:,} characters") from None
                if not (cut_off and self._grow()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise ValueError(f"it is not valid JSON ({cause} at character {error.pos - self.at + 1})") from None
            except (RecursionError, ValueError):
                raise ValueError("it is nested too deeply, or has a number that is too long") from None
            else:
                self.move_to(end)
                return value

    def skip_record(self, *, in_array: bool) -> None:
        """To where the next record is likely to start."""
        start = re.compile("\n")
        if _SPREAD_OBJECT.match(self.text, self.at):  # a line that opens an object as far out
            start = re.compile(rf"\n(?=[ \t]{{0,{self._indent}}}\{{)")
        elif in_array and (opening := _FIRST_KEY.match(self.text, self.at)):  # or an object that opens like this one
            start = re.compile(rf"\n|,(?= ?{re.escape(opening[0])})")
        while not (found := start.search(self.text, self.at)):
            self.move_to(max(self.at, len(self.text) - _LOOKAHEAD_CHARS))
            if not self._grow():
                self.move_to(len(self.text))
                return
        self.move_to(found.start())

    def _grow(self) -> bool:
        """Doubles what is left, so that a long record is parsed only a few times."""
        parts, new_chars = [self.text[self.at :]], 0
        try:
            for text in self._texts:
                parts.append(text)
                if (new_chars := new_chars + len(text)) > min(len(parts[0]), MAX_RECORD_CHARS // 4):
                    break
        except (OSError, EOFError, zlib.error) as error:
            self.damage = str(error)
        if new_chars:
            self.text, self.at = "".join(parts), 0
        return new_chars > 0
