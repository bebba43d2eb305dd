"""Whether two prompts diverge at a value or a text that could come later."""

import itertools
import re
from collections import defaultdict
from dataclasses import replace

from kvtier_tools.lint import values
from kvtier_tools.lint.diagnosis.divergence import Divergence, Proposal, Side
from kvtier_tools.lint.diagnosis.phrase_index import MIN_SHARED_BYTES, PhraseIndex
from kvtier_tools.lint.fixes import MARKS, MoveText, MoveValue
from kvtier_tools.lint.phrases import Phrase, key_bytes, phrases
from kvtier_tools.lint.prefixes import common_length
from kvtier_tools.lint.sections import LEADING_PARTS

_SHORT_ID_CHARS = 8  # below this, an id may as well be a number in a sentence
_ANCHOR_CHARS = 24
_LABEL_BYTES = 16
_SHORT_RUN_BYTES = 32
_FIELDS_CHARS = 400  # dynamic text is searched so far for timestamps and ids
_LABEL = re.compile(rf"(?:[^\W\d]| )+[^\w{MARKS}]*\Z")


def changed_value(where: Divergence) -> Proposal | None:
    for kind, find in (("timestamp", values.timestamp_at), ("id", values.id_at)):
        new, old = find(where.new.text, where.new.at), find(where.old.text, where.old.at)
        if new and old and new[0] != old[0] and where.new.at - new.start() == where.old.at - old.start():
            with_digits = all(re.search(r"\d", match[0]) for match in (new, old))
            pattern = (
                values.TIMESTAMP if kind == "timestamp" else values.ID_WITH_DIGIT if with_digits else values.ANY_ID
            )
            before = _anchor(where.new.text, new.start())
            fix = MoveValue(kind, where.new.section.scope, before, pattern, repeats=_is_distinctive(before))
            short = kind == "id" and len(new[0]) < _SHORT_ID_CHARS
            return Proposal(fix, where, (new[0], old[0]) if short else ())
    return None


def _anchor(text: str, end: int) -> str:
    """The static text before a place: its label if it has one, so that a change further up does not hide it."""
    before = text[max(0, end - _ANCHOR_CHARS) : end]
    label = _LABEL.search(before.rpartition("\n")[2])
    return label[0] if label and _is_distinctive(label[0]) else before


def _is_distinctive(anchor: str) -> bool:
    return len(anchor.strip().encode()) >= 4


def is_field(value: Proposal) -> bool:
    """A value with a label of its own, unlike the number of one chunk among several."""
    assert isinstance(value.fix, MoveValue)
    if _is_distinctive(value.fix.before):
        return value.where.new.text.count(value.fix.before) == 1
    return not value.variants


def goes_on_alike(value: Proposal) -> bool:
    start = max(0, value.where.at - _ANCHOR_CHARS)
    new, old = (values.without_values(side.text[start : start + 300]) for side in (value.where.new, value.where.old))
    return new == old or common_length(new, old) >= 3 * _ANCHOR_CHARS


def dynamic_text(where: Divergence, phrase_index: PhraseIndex, prompt: int) -> Proposal | None:
    new, old, section = where.new, where.old, where.new.section
    start = min([where.at, *(side.rest[0].start for side in (new, old) if side.rest)])
    earlier = [phrase for each in new.sections[: new.index][-8:] for phrase in phrases(each.text[:2000])]
    similar = phrase_index.similar(prompt, (each.key for each in earlier + [p for p in new.phrases if p.end <= start]))
    dynamic_count = max(
        (phrase_index.count(prompt, p.key) for side in (new, old) for p in _own(side, where)), default=1
    )

    def static(keys: set[str]) -> set[str]:
        return {key for key in keys if phrase_index.is_static(prompt, key, similar, dynamic_count)}

    here = static({phrase.key for phrase in new.rest} & {phrase.key for phrase in old.rest})
    later = static(set(new.later_keys) & set(old.later_keys))
    history = section.part in LEADING_PARTS and where.continues
    static_keys = [p.key for p in new.rest if p.key in here] + [key for key in new.later_keys if key in later]
    if key_bytes(static_keys) < MIN_SHARED_BYTES and not history:
        return None
    runs = [_static_run(one, other, here) for one, other in ((new, old), (old, new))]
    ends = [run.start for run in runs]
    if field := _field_within(where, ends):
        return field
    before = _anchor(new.text, start)
    if new.text.find(before) + len(before) != start:
        before = new.text[max(0, start - 8 * _ANCHOR_CHARS) : start]
    afters = tuple(side.text[run.start : run.end] for side, run in zip((new, old), runs, strict=True))
    guard = ""
    if "" in afters and not before:
        guards = (each.text[p.start : p.end] for each, found in new.later_phrases for p in found if p.key in later)
        if section.part == "tool" or not (guard := max(guards, key=len, default="")):
            return None
    variants = (new.text[start : ends[0]], old.text[start : ends[1]])
    return Proposal(MoveText(section.scope, before, afters, guard), where, variants)


def _own(side: Side, where: Divergence) -> list[Phrase]:
    """The first phrase that only this side has."""
    other = {phrase.key for phrase in (where.old if side is where.new else where.new).rest}
    return next(([phrase] for phrase in side.rest if phrase.key not in other), [])


def _static_run(side: Side, other: Side, static: set[str]) -> Phrase:
    """Where static text starts again. A label between two dynamic fields, or a quotation, is too short to count."""
    keys, other_keys = ([phrase.key for phrase in each.rest] for each in (side, other))
    places: dict[str, list[int]] = defaultdict(list)
    for place, key in enumerate(other_keys):
        places[key].append(place)
    short_runs = []
    for at, phrase in enumerate(side.rest):
        for place in places[phrase.key][:4] if phrase.key in static and phrase.start >= side.at else ():
            opening = side.text[phrase.start : phrase.start + _ANCHOR_CHARS]
            if other.text.startswith(opening, other.rest[place].start):
                found = Phrase(phrase.start, phrase.start + len(opening), phrase.key)
            elif key_bytes([phrase.key]) >= _LABEL_BYTES:
                found = Phrase(phrase.start, min(phrase.end, phrase.start + _ANCHOR_CHARS), phrase.key)
            else:
                continue
            pairs = zip(keys[at : at + 24], other_keys[place : place + 24], strict=False)
            run = [key for key, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
            if key_bytes(run) >= MIN_SHARED_BYTES:
                return found
            if key_bytes(run) >= _SHORT_RUN_BYTES or at + len(run) == len(keys):
                short_runs.append(found)
    return short_runs[0] if short_runs else Phrase(len(side.text), len(side.text), "")


def _field_within(where: Divergence, ends: list[int]) -> Proposal | None:
    """A timestamp or an id among the dynamic text is a finding of its own."""
    for match in values.values_in(where.new.text, where.at, min(ends[0], where.at + _FIELDS_CHARS)):
        label = _anchor(where.new.text, match.start())
        if _is_distinctive(label) and (at := where.old.text.find(label, where.at, ends[1])) >= 0:
            field = changed_value(
                Divergence(replace(where.new, at=match.start()), replace(where.old, at=at + len(label)))
            )
            if field and is_field(field) and not field.variants:
                return field
    return None
