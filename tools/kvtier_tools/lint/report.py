"""The result of a run: the fields of `--json`, and the same as text, with all that comes from the log escaped."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kvtier.core.errors import one_line
from kvtier_tools.lint.log.records import Skipped

LISTED_LINES = 5
_TITLES = {
    "timestamp": "A timestamp",
    "id": "An id or a nonce",
    "tool_order": "A changing order",
    "key_order": "JSON keys in a changing order",
    "chunk_order": "Chunks in a changing order",
    "whitespace": "Changing whitespace",
    "punctuation": "Full-width and half-width punctuation",
    "dynamic_text": "Dynamic text before static text",
}
_EASILY_MISSED = re.compile(r"^ +| +$|  +")
_NOTABLE_RATE = 0.03


@dataclass(frozen=True, slots=True)
class Place:
    part: str  # system, user, assistant, tool_result, tool_call, tools, tool, tool_schema or prompt
    number: int  # among those of its part, from 1
    tool: str | None


@dataclass(frozen=True, slots=True)
class Example:
    log_line: int
    request: int  # among the usable ones, from 1
    line: int  # in the message
    text: str


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    place: Place
    requests: int
    tokens_lost: int  # if every other finding were fixed
    hit_rate_fixed: float  # once this finding and those before it are fixed
    examples: list[Example]
    fix: str


@dataclass(frozen=True, slots=True)
class Refused:
    reason: str  # the router's, for the first of the requests
    requests: int
    lines: list[int]  # the first few


@dataclass(frozen=True, slots=True)
class Ignored:
    field: str
    requests: int
    lines: list[int]


@dataclass(frozen=True, slots=True)
class Substitute:
    """What lint counted where it could not have the router's tokens."""

    kind: str
    description: str
    fix: str
    requests: int
    lines: list[int]


@dataclass(frozen=True, slots=True)
class Report:
    tokenizer: str | None
    estimated: bool  # there was no tokenizer
    block_size: int
    requests: int
    prompt_tokens: int
    cached_tokens: int
    no_snapshot_tokens: int  # shared with an earlier prompt that kept no snapshot or window there
    hit_rate: float  # in whole blocks, which every engine and tier gives
    hit_rate_to_the_token: float
    hit_rate_fixed: float
    findings: list[Finding]
    refused_count: int
    refused: list[Refused]
    ignored_fields: list[Ignored]
    substitutes: list[Substitute]
    skipped_count: int
    skipped: list[Skipped]
    notes: list[str]


def gate_failures(report: Report, percent: float) -> list[str]:
    """Why the log does not pass `--fail-under percent`, as sentences. A rate on a substitute proves nothing."""
    failures = [f"In {_where(each)}, {each.description}. {each.fix}" for each in report.substitutes]
    if report.refused:
        first = report.refused[0]
        advice = "" if report.substitutes else " Change them, or take them out of the log."
        refused = _count(report.refused_count, "request")
        failures.insert(0, f"The router would refuse {refused} (line {first.lines[0]}: {first.reason}).{advice}")
    if report.cached_tokens * 100 < percent * report.prompt_tokens:
        estimated = "estimated " if report.substitutes else ""
        rate = report.cached_tokens * 10_000 // report.prompt_tokens / 100  # rounded down, to stay below
        failures.append(f"The {estimated}hit rate is {rate:g}%, below --fail-under {percent:g}.")
    return failures


def report_lines(report: Report) -> Iterator[str]:
    counted = "estimated without a tokenizer" if report.estimated else one_line(report.tokenizer)
    about = "about " if report.substitutes else ""
    yield (
        f"{_count(report.requests, 'request')}, {report.prompt_tokens:,} prompt tokens ({counted}), "
        f"blocks of {report.block_size}"
    )
    yield f"Hit rate now: {about}{report.hit_rate:.1%}"
    if report.hit_rate_to_the_token >= report.hit_rate + _NOTABLE_RATE:
        yield f"   Up to {report.hit_rate_to_the_token:.1%} on kvtier's own engine, which also hits within a block."
    if report.findings:
        yield f"Hit rate with {_count(len(report.findings), 'finding')} fixed: {about}{report.hit_rate_fixed:.1%}"
    else:
        yield "No findings."
    if report.no_snapshot_tokens:
        yield ""
        yield (
            f"{report.no_snapshot_tokens:,} shared tokens ({report.no_snapshot_tokens / report.prompt_tokens:.1%}) "
            "miss, because this model resumes only where an earlier prompt has kept its state."
        )
        yield "   Fix: Put a cache_control breakpoint at the end of the part that prompts share."
    yield from _verdict_lines(report)
    for rank, finding in enumerate(report.findings, 1):
        yield ""
        yield from _finding_lines(rank, finding)
    if report.skipped or report.notes:
        yield ""
    for skipped in report.skipped:
        yield f"Skipped line {skipped.line}: {skipped.reason}"
    if unlisted := report.skipped_count - len(report.skipped):
        yield f"Skipped {unlisted:,} more."
    for note in report.notes:
        yield f"Note: {one_line(note)}"


def _verdict_lines(report: Report) -> Iterator[str]:
    if report.refused:
        yield ""
        yield f"The router would refuse {_count(report.refused_count, 'request')} as sent:"
        yield from (f"   {_where(each)}: {each.reason}" for each in report.refused)
        if unlisted := report.refused_count - sum(each.requests for each in report.refused):
            yield f"   {unlisted:,} more, for other reasons"
    if report.substitutes:
        yield ""
        yield "The hit rates are estimates, because they rest on substitutes:"
    for substitute in report.substitutes:
        yield f"   {_where(substitute)}: {substitute.description}"
        yield f"   Fix: {substitute.fix}"
    if report.ignored_fields:
        yield ""
        yield "The router would ignore these fields:"
        yield from (f"   {_where(each)}: {each.field}" for each in report.ignored_fields)


def _where(group: Refused | Ignored | Substitute) -> str:
    lines = ", ".join(map(str, group.lines)) + ", ..." * (group.requests > len(group.lines) == LISTED_LINES)
    return f"{_count(group.requests, 'request')} (line{'s' * (len(group.lines) > 1)} {lines})"


def _finding_lines(rank: int, finding: Finding) -> Iterator[str]:
    yield f"{rank}. {_TITLES[finding.kind]} in {_place(finding.place)} [{finding.kind}]"
    yield f"   {finding.tokens_lost:,} tokens lost in {_count(finding.requests, 'request')}"
    one_line_log = len({example.log_line for example in finding.examples}) == 1
    sources = [_source(example, finding.place, by_number=one_line_log) for example in finding.examples]
    for sign, source, example in zip("-+", sources, finding.examples, strict=True):
        yield f"   {sign} {source:<{max(map(len, sources))}} | {_shown(example.text, finding.kind)}"
    yield f"   Fix: {finding.fix}"
    yield f"   Hit rate with this {'fixed' if rank == 1 else 'and the above fixed'}: {finding.hit_rate_fixed:.1%}"


def _place(place: Place) -> str:
    tool = _shown((place.tool or "")[:64], "")
    return {
        "tools": "the list of tools",
        "tool": f"the description of the tool {tool}",
        "tool_schema": f"the schema of the tool {tool}",
        "tool_call": f"the arguments of tool call {place.number} ({tool})",
        "tool_result": f"tool result {place.number}",
        "prompt": "the prompt",
    }.get(place.part, f"{place.part} message {place.number}")


def _source(example: Example, place: Place, *, by_number: bool) -> str:
    request = f"request {example.request}" if by_number else f"log line {example.log_line}"
    return request if place.part == "tools" else f"{request}, text line {example.line}"


def _shown(text: str, kind: str) -> str:
    spaces = re.compile(" ") if kind == "whitespace" else _EASILY_MISSED
    text = spaces.sub(lambda run: "·" * len(run[0]), text)
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
