"""The result of a run. These are the fields of `--json`."""

from dataclasses import dataclass

from kvtier_tools.lint.log.records import Skipped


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
class Report:
    tokenizer: str | None
    estimated: bool  # there was no tokenizer
    block_size: int
    requests: int
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float
    hit_rate_fixed: float
    findings: list[Finding]
    skipped_count: int
    skipped: list[Skipped]
    notes: list[str]
