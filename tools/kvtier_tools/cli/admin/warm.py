"""`warm`, and its file of prompts: JSON strings, request bodies in any form that `lint` reads, or lines of text."""

import enum
import gzip
import io
import itertools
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
from kvtier.core.text import MARK_DAMAGE, encoding_of
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin import prompts
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.admin.output import jsonable, print_json, table
from kvtier_tools.cli.admin.prompts import PromptOptions

_GIVE_UP_AFTER = 10  # refusals before any success
_SNIFFED_BYTES = 1024 * 1024
# An object on any line counts. Otherwise a log with a broken first line would silently be warmed as text.
_JSON = re.compile(r'\A\s*(?:\[\s*[{"\]]|\{\s*")|^[ \t]*\{\s*"\w+"\s*:', re.MULTILINE)

_Line = tuple[int, pb.Prompt | str]  # its number, and its prompt or what is wrong with it


class _Tier(enum.StrEnum):
    DEVICE = enum.auto()
    HOST = enum.auto()


class WarmCommand(TyperCommand):
    """Reads a bare `--prefetch` as `--prefetch=host`. Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = itertools.zip_longest(args, args[1:])
        tiers = (*_Tier, "disk", "peer")  # the last two are refused, rather than taken for files
        return super().parse_args(ctx, [f"{a}=host" if a == "--prefetch" and b not in tiers else a for a, b in pairs])


@dataclass
class _Results:
    warmed: list[dict[str, Any]] = field(default_factory=list)
    failed: list[dict[str, Any]] = field(default_factory=list)
    error: AdminError | None = None  # one that would fail every prompt, and so ends the run
    not_found: int = 0  # failures for an unknown model, tenant or worker

    def fail(self, line: int, problem: str) -> None:
        self.failed.append({"line": line, "problem": problem})
        print(f"line {line}: {one_line(problem)}", file=sys.stderr)

    def collect(self, line: int, call: Future[pb.WarmResponse]) -> None:
        try:
            self.warmed.append({"line": line} | jsonable(call.result()))
        except AdminError as error:
            if error.status in (Exit.DENIED, Exit.UNREACHABLE):
                self.error = self.error or error
                return
            self.fail(line, str(error))
            self.not_found += error.status == Exit.NOT_FOUND
            if len(self.failed) >= _GIVE_UP_AFTER and not self.warmed:
                self.error = error


@prompts.with_prompt
def warm(
    client: AdminClient,
    options: PromptOptions,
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
    if (file is not None) == options.given:
        raise AdminError(Exit.USAGE, "give either a file of prompts, or one prompt")
    request = pb.WarmRequest(prefetch_tier=prefetch, worker=worker)
    if file is None:
        request.prompt.CopyFrom(options.one())
        results = _Results([{"line": 1} | jsonable(client.call("Warm", request, prompts.PREFILL_S))])
    else:
        results = _warm_all(client, request, _read_prompts(file, options), concurrency)
    if results.warmed or not results.error:
        _show(client, results)
    if results.error:
        raise results.error
    if not (results.warmed or results.failed):
        raise SetupError(f"{file} has no prompt")
    if results.failed:
        message = f"{len(results.failed):,} of {len(results.failed) + len(results.warmed):,} prompts were not warmed"
        none_warmed = Exit.NOT_FOUND if results.not_found == len(results.failed) else Exit.FAILED
        raise AdminError(Exit.UNCONFIRMED if results.warmed else none_warmed, message)


def _warm_all(client: AdminClient, base: pb.WarmRequest, lines: Iterator[_Line], concurrency: int) -> _Results:
    results, calls = _Results(), dict[Future[pb.WarmResponse], int]()

    def collect_finished() -> None:
        for call in wait(calls, return_when=FIRST_COMPLETED).done:
            results.collect(calls.pop(call), call)

    with ThreadPoolExecutor(concurrency) as threads, client:  # closing it ends the calls, so Ctrl-C need not wait
        for line, prompt in lines:
            if results.error:
                break
            if isinstance(prompt, str):
                results.fail(line, prompt)
                continue
            request = pb.WarmRequest(prompt=prompt)
            request.MergeFrom(base)
            calls[threads.submit(client.call, "Warm", request, prompts.PREFILL_S)] = line
            if len(calls) >= concurrency:
                collect_finished()
        while calls:
            collect_finished()
    return results


def _show(client: AdminClient, results: _Results) -> None:
    warmed = sorted(results.warmed, key=lambda item: item["line"])
    if client.as_json:
        print_json({"warmed": warmed, "failed": results.failed})
        return
    sums: dict[str, list[int]] = {}
    for item in warmed:
        figures = (1, item["prompt_tokens"], sum((item["found"] or {}).values()), item["added_tokens"])
        sums[item["worker"]] = [a + b for a, b in zip(sums.get(item["worker"], [0] * 4), figures, strict=True)]
    rows = ([worker, *(f"{figure:,}" for figure in sums[worker])] for worker in sorted(sums))
    if sums:
        print(table(["worker", "prompts", "tokens", "were cached", "added"], rows))


def _read_prompts(path: Path, options: PromptOptions) -> Iterator[_Line]:
    from kvtier_tools.lint.log.records import Skipped, open_log, read_records

    named_json = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    with open_log(str(path)) as file:
        try:
            if not named_json and (lines := _text_lines(file)) is not None:
                yield from ((number, _of_line(line, options)) for number, line in enumerate(lines, 1) if line.strip())
                return
        except (OSError, EOFError, zlib.error) as error:
            raise SetupError(f"cannot read {path}: {error}") from None
        for record in read_records(file):
            if isinstance(record, Skipped):
                yield record.line, record.reason
                continue
            for value in record.value if isinstance(record.value, list) else [record.value]:
                try:
                    yield record.line, options.of_text(value) if isinstance(value, str) else options.of_body(value)
                except SetupError as error:
                    yield record.line, str(error)


def _text_lines(file: IO[bytes]) -> Iterator[str] | None:
    """None if it is JSON."""
    file.seek(0)
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file, mode="rb") if zipped else file
    start = stream.read(_SNIFFED_BYTES)
    encoding = encoding_of(start)
    if _JSON.search(start.decode(encoding, MARK_DAMAGE)):
        return None
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, MARK_DAMAGE)


def _of_line(line: str, options: PromptOptions) -> pb.Prompt | str:
    try:
        return options.of_text(line.removesuffix("\n"))
    except SetupError as error:
        return f"{error}; save the file as UTF-8"
