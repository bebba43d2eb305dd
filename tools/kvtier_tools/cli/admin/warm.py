"""`warm`."""

import enum
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from kvtier.core.errors import SetupError, one_line
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin import prompts
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.admin.link import Link
from kvtier_tools.cli.admin.output import plain, print_json, table
from kvtier_tools.cli.admin.prompts import Source

_GIVE_UP_AFTER = 10  # refusals before any success


class _Tier(enum.StrEnum):
    DEVICE = enum.auto()
    HOST = enum.auto()


class Command(TyperCommand):
    """Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = itertools.zip_longest(args, args[1:])
        tiers = (*_Tier, "disk", "peer")  # the last two are refused, rather than taken for files
        return super().parse_args(ctx, [f"{a}=host" if a == "--prefetch" and b not in tiers else a for a, b in pairs])


@dataclass
class _Tally:
    warmed: list[dict[str, Any]] = field(default_factory=list)
    failed: list[dict[str, Any]] = field(default_factory=list)
    error: AdminError | None = None  # that no other prompt would escape
    unknown: int = 0  # failures for a model, a tenant or a worker that there is not

    def fail(self, line: int, problem: str) -> None:
        self.failed.append({"line": line, "problem": problem})
        print(f"line {line}: {one_line(problem)}", file=sys.stderr)

    def take(self, line: int, call: Future[pb.WarmResponse]) -> None:
        try:
            self.warmed.append({"line": line} | plain(call.result()))
        except AdminError as error:
            if error.status in (Exit.DENIED, Exit.UNREACHABLE):
                self.error = self.error or error
                return
            self.fail(line, str(error))
            self.unknown += error.status == Exit.NOT_FOUND
            if len(self.failed) >= _GIVE_UP_AFTER and not self.warmed:
                self.error = error


@prompts.with_prompt
def warm(
    link: Link,
    source: prompts.Source,
    file: Annotated[
        Path | None,
        Argument(show_default=False, help="Request bodies, as `kvtier lint` takes them, or a prompt on each line."),
    ] = None,
    prefetch: Annotated[
        _Tier | None,
        Option("--prefetch", "--tier", help="Compute nothing; bring what is cached into this tier, by default host."),
    ] = None,
    worker: Annotated[str, Option(help="Default: the one to which each prompt would go.")] = "",
    concurrency: Annotated[int, Option(min=1, max=256, help="Prompts at once.")] = 4,
) -> None:
    """Compute prompts ahead of their requests, or bring them into a faster tier (exit status 3 if some fail)."""
    if (file is not None) == source.given:
        raise AdminError(Exit.USAGE, "give either a file of prompts, or one prompt")
    request = pb.WarmRequest(prefetch_tier=prefetch, worker=worker)
    if file is None:
        request.prompt.CopyFrom(source.one())
        tally = _Tally([{"line": 1} | plain(link.call("Warm", request, prompts.PREFILL_S))])
    else:
        tally = _warm_all(link, request, read_prompt_list(file, source), concurrency)
    if tally.warmed or not tally.error:
        _show(link, tally)
    if tally.error:
        raise tally.error
    if not (tally.warmed or tally.failed):
        raise SetupError(f"{file} has no prompt")
    if tally.failed:
        message = f"{len(tally.failed):,} of {len(tally.failed) + len(tally.warmed):,} prompts were not warmed"
        none_warmed = Exit.NOT_FOUND if tally.unknown == len(tally.failed) else Exit.FAILED
        raise AdminError(Exit.UNCONFIRMED if tally.warmed else none_warmed, message)


def _warm_all(link: Link, base: pb.WarmRequest, listed: Iterator[tuple[int, pb.Prompt | str]], most: int) -> _Tally:
    tally, calls = _Tally(), dict[Future[pb.WarmResponse], int]()

    def take_some() -> None:
        for call in wait(calls, return_when=FIRST_COMPLETED).done:
            tally.take(calls.pop(call), call)

    with ThreadPoolExecutor(most) as threads, link:  # closing the link ends the calls, so Ctrl-C need not wait
        for line, prompt in listed:
            if tally.error:
                break
            if isinstance(prompt, str):
                tally.fail(line, prompt)
                continue
            request = pb.WarmRequest(prompt=prompt)
            request.MergeFrom(base)
            calls[threads.submit(link.call, "Warm", request, prompts.PREFILL_S)] = line
            if len(calls) >= most:
                take_some()
        while calls:
            take_some()
    return tally


def _show(link: Link, tally: _Tally) -> None:
    warmed = sorted(tally.warmed, key=lambda item: item["line"])
    if link.as_json:
        print_json({"warmed": warmed, "failed": tally.failed})
        return
    sums: dict[str, list[int]] = {}
    for item in warmed:
        figures = (1, item["prompt_tokens"], sum((item["found"] or {}).values()), item["added_tokens"])
        sums[item["worker"]] = [a + b for a, b in zip(sums.get(item["worker"], [0] * 4), figures, strict=True)]
    rows = ([worker, *(f"{figure:,}" for figure in sums[worker])] for worker in sorted(sums))
    if sums:
        print(table(["worker", "prompts", "tokens", "were cached", "added"], rows))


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
