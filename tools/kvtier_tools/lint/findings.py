"""The fixes that passed their trial, ranked, each with two examples from the log as it is."""

import itertools
from dataclasses import dataclass

from kvtier_tools.lint.diagnosis.divergence import Side
from kvtier_tools.lint.fixes import MARKS, Fix, MoveText
from kvtier_tools.lint.log.prompts import Prompt
from kvtier_tools.lint.report import Example, Finding, Place
from kvtier_tools.lint.search import Candidate
from kvtier_tools.lint.sections import Section, to_sections
from kvtier_tools.lint.spelling import narrow
from kvtier_tools.lint.trial import Trial

_CHARS_BEFORE = 32
_CHARS_AFTER = 48
_ADVICE = {
    "timestamp": "Move the time to the end of the last message, or leave it out.",
    "id": "Send the id in a header or in metadata, or move it to the end of the last message.",
    "tool_order": "Sort the tools by name.",
    "key_order": "Write the JSON with sorted keys, as json.dumps(value, sort_keys=True) does.",
    "chunk_order": "Sort the retrieved chunks by a stable key, such as their ids, before numbering them.",
    "whitespace": "Build the text from one template, and normalize its line ends and spaces.",
    "punctuation": "Use one form of each punctuation mark, full-width or half-width.",
    "dynamic_text": "Put the static text first, and move this text to the end of the last message.",
}
_STAYING_ADVICE = "Put the static text first, and move this text to the end of its message."


@dataclass(slots=True)
class Totals:
    """The tokens and hits of the whole log."""

    tokens: int = 0
    cached_tokens: int = 0
    no_snapshot_tokens: int = 0
    partial_tokens: int = 0
    regained_tokens: int = 0  # with every fix
    gaining_requests: int = 0
    forgot: bool = False
    forgot_points: bool = False
    fixes_refused: bool = False  # by the chat template, in some chat


def rank_findings(
    trial: Trial, candidates: dict[str, Candidate], sample: list[Prompt], totals: Totals
) -> list[Finding]:
    """The trial says how what the whole log regains is divided among the fixes."""
    regained = totals.regained_tokens
    marks = [mark for mark in trial.fixes if mark not in trial.off]
    if not marks or regained <= 0 or (whole := trial.gain(marks, ())).tokens <= 0:
        return []
    scale = regained / whole.tokens
    gains = {mark: trial.gain([mark], ()) for mark in marks}
    marks.sort(key=lambda mark: -gains[mark].tokens)
    findings = []
    for rank, mark in enumerate(marks):
        candidate, gain = candidates[mark], gains[mark]
        so_far = min(regained, max(0.0, scale * trial.gain(marks, marks[rank + 1 :]).tokens))
        section, kind = candidate.where.new.section, candidate.fix.kind
        sides = zip(candidate.prompts, (candidate.where.new, candidate.where.old), strict=True)
        findings.append(
            Finding(
                kind=kind,
                place=Place("tools", 1, None)
                if kind == "tool_order"
                else Place(section.part, section.number, section.tool),
                requests=max(1, round(totals.gaining_requests * min(1, gain.requests / whole.requests))),
                tokens_lost=min(regained, max(1, round(scale * gain.tokens))),
                hit_rate_fixed=(totals.cached_tokens + so_far) / totals.tokens,
                examples=sorted((_example(kind, sample[n], side) for n, side in sides), key=lambda each: each.request),
                fix=_advice(trial.fixes[mark]),
            )
        )
    return findings


def _advice(fix: Fix) -> str:
    return _STAYING_ADVICE if isinstance(fix, MoveText) and fix.stays_in_section else _ADVICE[fix.kind]


def _example(kind: str, prompt: Prompt, side: Side) -> Example:
    sections = to_sections(prompt.content)
    if kind == "tool_order":
        names = [str(section.tool) for section in sections if section.part == "tool"]
        text, at = ", ".join(names), len(", ".join(names[: side.index // 2]))
    else:
        text = next(each.text for each in sections if _is_same(each, side.section))
        at = _original_place(text, side.text, side.at)
    line_start = text.rfind("\n", 0, at) + 1
    line_end = text.find("\n", at) + 1 or len(text)
    if kind == "whitespace":  # the difference may be a blank line
        line_end = len(text) - len(text[line_end:].lstrip())
    start, end = max(line_start, at - _CHARS_BEFORE), min(line_end, at + _CHARS_AFTER)
    shown = text[start:end] if kind == "whitespace" else text[start:end].rstrip("\r\n")
    excerpt = "…" * (start > line_start) + shown + "…" * (end < line_end)
    return Example(prompt.line, prompt.number, text.count("\n", 0, at) + 1, excerpt)


def _is_same(one: Section, other: Section) -> bool:
    return (one.part, one.number) == (other.part, other.number)


def _original_place(original: str, edited: str, at: int) -> int:
    """Fixes have cut, respelled and sorted the text, so the place is found again by the characters around it."""
    if original[: at + 1] == edited[: at + 1]:
        return at
    places = [place for place, char in enumerate(original) if not char.isspace()]
    visible = "".join(narrow(original[place]) for place in places)
    before, after = _visible(edited[max(0, at - 400) : at][::-1])[::-1], _visible(edited[at : at + 400])
    for left, right in ((200, 200), (24, 24), (0, 24), (24, 0), (6, 6), (0, 6), (6, 0)):
        head = before[-left:] if left else ""
        if (head or after[:right]) and (found := visible.find(head + after[:right])) >= 0:
            index = found + len(head)
            if head and (edited[at : at + 1].isspace() or index == len(places)):
                return places[index - 1] + 1
            return places[index]
    return min(at, len(original))


def _visible(text: str) -> str:
    """Up to the first cut."""
    return "".join(narrow(char) for char in itertools.takewhile(lambda c: c not in MARKS, text) if not char.isspace())
