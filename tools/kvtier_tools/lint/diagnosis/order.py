"""Whether two prompts diverge because they have the same things in another order."""

import bisect
import itertools
import re
from collections import Counter
from dataclasses import replace

from kvtier_tools.lint.diagnosis.divergence import Divergence, Proposal
from kvtier_tools.lint.diagnosis.phrase_index import MIN_SHARED_BYTES
from kvtier_tools.lint.fixes import Fix, Respell, SortChunks, SortMessages, SortTools
from kvtier_tools.lint.phrases import key_bytes, phrases
from kvtier_tools.lint.spelling import sorted_keys

_SAME_CHUNKS = 0.75
_MAX_IN_ORDER = 0.85
_IN_KEY = re.compile(r'[{,]\s*"[^"\n]*\Z')
_REST_OF_KEY = re.compile(r'[^"\n]*"\s*:')
_MAX_LEAD_CHARS = 48  # of a chunk's label


def tool_order(where: Divergence) -> Proposal | None:
    new, old = ([each.tool for each in side.sections if each.part == "tool"] for side in (where.new, where.old))
    both = set(new) & set(old)
    shuffled = [name for name in new if name in both] != [name for name in old if name in both]
    return Proposal(SortTools(), where) if shuffled else None


def message_order(where: Divergence) -> Fix | None:
    """Each chunk is a message of its own."""
    part = where.new.section.part
    new, old = (
        [each.text for each in itertools.takewhile(lambda each: each.part == part, side.sections[side.index :])]
        for side in (where.new, where.old)
    )
    if new[0] in old and old[0] in new:
        return SortMessages((part, 0), frozenset(new) & frozenset(old))
    return None


def key_order(where: Divergence) -> Fix | None:
    new, old, at, section = where.new.text, where.old.text, where.at, where.new.section
    if section.part == "tool_schema" and sorted_keys(new, 1) == sorted_keys(old, 1) and sorted(new) == sorted(old):
        return Respell("key_order", section.scope, 1)
    if not _IN_KEY.search(new, max(0, at - 200), at):
        return None
    start = new.rindex('"', 0, at)
    for one, other in ((new, old), (old, new)):
        key = _REST_OF_KEY.match(one, at)
        if not key or other.find(one[start : key.end()], at) < 0:
            return None
    fix = Respell("key_order", section.scope, int(section.part == "tool_schema"))
    return fix if (fix.edit(new), fix.edit(old)) != (new, old) else None


def chunk_order(where: Divergence) -> Proposal | None:
    new, old = ([phrase.key for phrase in side.rest] for side in (where.new, where.old))
    if not (displaced := _displaced(new, old)):
        return None
    places = [[at for at, key in enumerate(keys) if key in displaced] for keys in (new, old)]
    if key_bytes(set(new[: places[0][0]]) & set(old)) >= MIN_SHARED_BYTES:
        return None  # something else differs first
    shared = Counter(new[places[0][0] : places[0][-1] + 1]) & Counter(old[places[1][0] : places[1][-1] + 1])
    span_bytes = max(key_bytes(new[: places[0][-1] + 1]), key_bytes(old[: places[1][-1] + 1]))
    if key_bytes(shared.elements()) < max(MIN_SHARED_BYTES, _SAME_CHUNKS * span_bytes):
        return None
    if '{"' in where.new.text.replace(" ", "").replace("\n", ""):
        in_order = ([each.key for each in phrases(sorted_keys(side.text, 0))] for side in (where.new, where.old))
        if not displaced & _displaced(*in_order):
            return None  # they are the members of a JSON object
    sides = [
        replace(side, at=max(side.at, side.rest[at[0]].start))
        for side, at in zip((where.new, where.old), places, strict=True)
    ]
    lead = where.new.text[where.at : sides[0].at]
    lead_lines = min(2, lead.count("\n") + 1) if 0 < len(lead) <= _MAX_LEAD_CHARS else 0
    ranks = {key: rank for rank, key in enumerate(shared)}
    return Proposal(SortChunks(where.new.section.scope, ranks, lead_lines), Divergence(*sides))


def is_reordered(where: Divergence) -> bool:
    return bool(_displaced(*([phrase.key for phrase in side.rest] for side in (where.new, where.old))))


def _displaced(new: list[str], old: list[str]) -> set[str]:
    """The phrases that changed places. One that happens to recur elsewhere shifts many, but few cross each other."""
    both = {key for key, _ in Counter(new).items() & Counter(old).items()}
    in_new, in_old = ([key for key in dict.fromkeys(keys) if key in both] for keys in (new, old))
    displaced = {one for one, other in zip(in_new, in_old, strict=True) if one != other}
    places = {key: place for place, key in enumerate(in_old)}
    in_order: list[int] = []  # as long as the longest subsequence that both have
    for place in (places[key] for key in in_new if key in displaced):
        at = bisect.bisect_left(in_order, place)
        in_order[at : at + 1] = [place]
    return displaced if len(in_order) <= _MAX_IN_ORDER * len(displaced) else set()
