"""Edits that a client could make to every prompt. What one gains is measured by replaying the log with it.

Text that is moved is first cut out, and leaves a mark. So each fix sees the same text whether an earlier move is on or
off, and a move that is off is put back at its mark.
"""

import itertools
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from kvtier_tools.lint.phrases import phrases
from kvtier_tools.lint.sections import TOOL_PARTS, Scope, Section
from kvtier_tools.lint.spelling import SPELLINGS

MARKS = "".join(map(chr, range(0xFDD0, 0xFDF0)))  # Unicode keeps these for a program's own use
_MARK = re.compile(f"[{MARKS}]")
_MAX_ANCHORS = 64
_MAX_TRAILER_CHARS = 64


@dataclass(frozen=True, slots=True)
class SortTools:
    kind = "tool_order"
    scope = ("tool", 0)


@dataclass(frozen=True, slots=True, repr=False)
class SortMessages:
    """Sorts those of `texts` that stand in a row of messages of one role."""

    kind = "chunk_order"
    scope: Scope
    texts: frozenset[str]

    def sort(self, sections: list[Section]) -> list[Section]:
        result = []
        for part, group in itertools.groupby(sections, lambda section: section.part):
            row = list(group)
            places = [at for at, section in enumerate(row) if part == self.scope[0] and section.text in self.texts]
            for at, section in zip(places, sorted((row[at] for at in places), key=lambda s: s.text), strict=True):
                row[at] = section
            result += row
        return result


@dataclass(frozen=True, slots=True)
class Respell:
    kind: str
    scope: Scope
    level: int

    def edit(self, text: str) -> str:
        return SPELLINGS[self.kind](text, self.level)


@dataclass(frozen=True, slots=True, repr=False)
class SortChunks:
    """Puts the phrases that were seen to change places in one order. Labels and separators follow them, sorted too."""

    kind = "chunk_order"
    scope: Scope
    ranks: dict[str, int]
    lead_lines: int  # a chunk starts at its first phrase (0), with that line (1), or with the line before (2)

    def edit(self, text: str) -> str:
        found = phrases(text)
        known = [phrase for phrase in found if phrase.key in self.ranks]
        if len(known) < 2:
            return text
        start, end = known[0].start, known[-1].end
        for lines in range(self.lead_lines):
            start = text.rfind("\n", 0, max(0, start - lines)) + 1
        line_end = text.find("\n", end)
        following = next((phrase.start for phrase in found if phrase.start >= end), len(text))
        end = min(len(text) if line_end < 0 else line_end, following, end + _MAX_TRAILER_CHARS)
        edges = [start, *(edge for phrase in known for edge in (phrase.start, phrase.end)), end]
        glue = "".join(text[left:right] for left, right in zip(edges[::2], edges[1::2], strict=True))
        known.sort(key=lambda phrase: self.ranks[phrase.key])
        chunks = "\n".join(text[phrase.start : phrase.end] for phrase in known)
        marks, rest = "".join(_MARK.findall(glue)), "".join(sorted(_MARK.sub("", glue).replace(" ", "")))
        return f"{text[:start]}{marks}{chunks}\n{rest}{text[end:]}"


@dataclass(frozen=True, slots=True, repr=False)
class MoveValue:
    """Moves the value after `before`, which is empty for the start of the text, to the end of the prompt."""

    kind: str
    scope: Scope
    before: str
    pattern: str
    repeats: bool
    stays_in_section = False

    def cut(self, text: str, mark: str) -> tuple[str, list[str]]:
        value, kept, values = re.compile(self.pattern), [], []
        done = searched = 0
        while (at := text.find(self.before, searched)) >= 0:  # many times as fast as a search by pattern
            searched = at + 1
            if found := value.match(text, at + len(self.before)):
                kept.append(text[done : found.start()])
                values.append(found[0])
                done = searched = found.end()
            if not self.before or (values and not self.repeats):
                break
        return mark.join([*kept, text[done:]]), values


@dataclass(frozen=True, slots=True, repr=False)
class MoveText:
    """Moves the text between `before` and the first of `afters`. An empty one stands for the end of the section."""

    kind = "dynamic_text"
    scope: Scope
    before: str
    afters: tuple[str, ...]
    guard: str = ""  # for a whole section: what some other one must contain
    stays_in_section: bool = False  # it goes to the end of its section, not of the prompt

    def cut(self, text: str, mark: str) -> tuple[str, list[str]]:
        if (start := text.find(self.before)) < 0:
            return text, []
        start += len(self.before)
        ends = (text.find(after, start) if after else len(text) for after in self.afters)
        if (end := min((end for end in ends if end >= 0), default=start)) == start:
            return text, []
        value = text[start:end]
        return text[:start] + mark + "".join(_MARK.findall(value)) + text[end:], [_MARK.sub("", value)]


Move = MoveValue | MoveText
Fix = SortTools | SortMessages | Respell | SortChunks | Move


def identity(fix: Fix) -> Hashable:
    """Fixes with the same one mend the same fault, and are merged."""
    before, guard = fix.before if isinstance(fix, Move) else "", fix.guard if isinstance(fix, MoveText) else ""
    return type(fix).__name__, fix.kind, fix.scope, before, guard


def merged(fix: Fix, others: Sequence[Fix]) -> Fix:
    if isinstance(fix, Respell):
        return replace(fix, level=max(each.level for each in (fix, *others) if isinstance(each, Respell)))
    if isinstance(fix, SortMessages):
        return replace(fix, texts=fix.texts.union(*(each.texts for each in others if isinstance(each, SortMessages))))
    if isinstance(fix, SortChunks):
        sorts = [each for each in (fix, *others) if isinstance(each, SortChunks)]
        keys = dict.fromkeys(key for each in sorts for key in each.ranks)
        return SortChunks(fix.scope, {key: rank for rank, key in enumerate(keys)}, max(s.lead_lines for s in sorts))
    if isinstance(fix, MoveText):
        afters = dict.fromkeys(after for each in (fix, *others) if isinstance(each, MoveText) for after in each.afters)
        return replace(fix, afters=tuple(afters)[:_MAX_ANCHORS])
    values = [each for each in (fix, *others) if isinstance(each, MoveValue)]
    return min(values, key=lambda each: len(each.pattern), default=fix)  # the shorter pattern takes more


def edited(sections: list[Section], fix: Fix, mark: str) -> list[Section]:
    """With the marks left in. It returns the same list if the fix changes nothing."""
    if isinstance(fix, SortTools):
        tools = [section for section in sections if section.part in TOOL_PARTS]
        result = sorted(tools, key=lambda section: (section.tool, section.index)) + sections[len(tools) :]
    elif isinstance(fix, SortMessages):
        result = fix.sort(sections)
    elif isinstance(fix, MoveText) and fix.guard and not any(fix.guard in section.text for section in sections):
        return sections
    else:
        result = [_edited(section, fix, mark) if section.scope == fix.scope else section for section in sections]
    return sections if all(new is old for new, old in zip(result, sections, strict=True)) else result


def _edited(section: Section, fix: Respell | SortChunks | Move, mark: str) -> Section:
    if isinstance(fix, Move):
        text, values = fix.cut(section.text, mark)
        return replace(section, text=text, cuts=(*section.cuts, (mark, values))) if values else section
    text = fix.edit(section.text)
    return section if text == section.text else replace(section, text=text)


def fixed(sections: list[Section], fixes: dict[str, Fix], off: Collection[str] = ()) -> list[Section]:
    """`fixes` are in the order in which they apply, each under its mark."""
    for mark, fix in fixes.items():
        if mark not in off or isinstance(fix, Move):
            sections = edited(sections, fix, mark)
    result, moved = [], list[str]()
    for section in sections:
        text = section.text
        for mark, values in section.cuts:
            fix = fixes[mark]
            if mark in off:
                first, *rest = text.split(mark, len(values))
                text = first + "".join(value + after for value, after in zip(values, rest, strict=False))
            elif isinstance(fix, Move) and fix.stays_in_section:
                text = text.replace(mark, "") + "".join(values)
            else:
                text = text.replace(mark, "")
                moved += values
        result.append(replace(section, text=text, cuts=()) if section.cuts else section)
    if moved:
        last = max(index for index, section in enumerate(result) if section.part != "tool_call")
        result[last] = replace(result[last], text=" ".join([result[last].text, *moved]))
    return result
