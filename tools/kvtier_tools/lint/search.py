"""The fixes worth trying on a sample.

Each prompt is compared with the earlier one most like it, and proposes a fix for the first place where they differ.
The best proposals are applied, which uncovers the next place, until no pair has more to propose.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from kvtier_tools.lint.diagnosis.divergence import Divergence, Proposal, first_divergence
from kvtier_tools.lint.diagnosis.moves import changed_value, dynamic_text, goes_on_alike, is_field
from kvtier_tools.lint.diagnosis.order import chunk_order, is_reordered, key_order, message_order, tool_order
from kvtier_tools.lint.diagnosis.phrase_index import PhraseIndex
from kvtier_tools.lint.diagnosis.respelling import punctuation, whitespace
from kvtier_tools.lint.fixes import (
    MARKS,
    Fix,
    Move,
    MoveValue,
    Respell,
    SortMessages,
    SortTools,
    edited,
    identity,
    merged,
)
from kvtier_tools.lint.phrases import key_bytes
from kvtier_tools.lint.sections import Section

_MAX_ROUNDS = 24
_MIN_VARIANTS = 4  # fewer are taken for separate applications
_LABEL_SHARE = 0.8
_MIN_PROGRESS_SHARE = 0.01  # half of what a finding must gain
_LONG_CHARS = 1 << 16
_NEAR_CHARS = 1 << 14
_REJOIN_CHARS = _NEAR_CHARS // 8  # so little that, moved past all the near text, it would not count as a chunk


@dataclass(slots=True, repr=False)
class Candidate:
    fix: Fix
    votes: int
    where: Divergence  # an example, in the text as the fixes before this one leave it
    prompts: tuple[int, int]  # its new and its old one


def find_candidates(prompts: Sequence[tuple[Hashable, list[Section]]]) -> dict[str, Candidate]:
    """In the order in which they apply, each under its mark."""
    phrase_index = PhraseIndex(prompts)
    originals = [sections for _, sections in prompts]
    drafts, active = list(originals), list(phrase_index.partners)
    candidates: dict[str, Candidate] = {}
    proposers: dict[Hashable, set[int]] = defaultdict(set)
    for _ in range(_MAX_ROUNDS):
        groups: dict[Hashable, dict[int, Proposal]] = defaultdict(dict)
        for prompt in active:
            where = first_divergence(drafts[prompt], drafts[phrase_index.partners[prompt]])
            if where and (proposal := diagnose(where, phrase_index, prompt)):
                groups[identity(proposal.fix)][prompt] = proposal
                proposers[identity(proposal.fix)].add(prompt)
        active = sorted(prompt for group in groups.values() for prompt in group)
        known = {mark: candidate.fix for mark, candidate in candidates.items()}
        _adopt(
            [group for group in groups.values() if _is_credible(group, phrase_index, drafts)], phrase_index, candidates
        )
        changed = [mark for mark, candidate in candidates.items() if known.get(mark) != candidate.fix]
        if not changed:
            break
        if any(mark in known for mark in changed):
            drafts, changed = originals, list(candidates)
        for mark in changed:
            drafts = [edited(draft, candidates[mark].fix, mark) for draft in drafts]
    pairs = ((prompt, phrase_index.partners[prompt]) for prompt in active)
    stuck = {new for new, old in pairs if _is_stuck(originals[new], originals[old], drafts[new], drafts[old])}
    return {mark: each for mark, each in candidates.items() if not proposers[identity(each.fix)] <= stuck}


def _is_stuck(new: list[Section], old: list[Section], fixed_new: list[Section], fixed_old: list[Section]) -> bool:
    """Whether all fixes together have got a long pair almost nowhere. Trying each would replay it many times."""
    before, after = first_divergence(new, old), first_divergence(fixed_new, fixed_old)
    if not (before and after and before.new.index == after.new.index):
        return False
    size_chars = len(after.new.text)
    return size_chars >= _LONG_CHARS and abs(after.at - before.at) < _MIN_PROGRESS_SHARE * size_chars


def _is_credible(group: dict[int, Proposal], phrase_index: PhraseIndex, drafts: list[list[Section]]) -> bool:
    if not all(proposal.variants for proposal in group.values()):
        return True
    if len({variant for each in group.values() for variant in each.variants}) < min(_MIN_VARIANTS, len(drafts)):
        return False
    fix = next(iter(group.values())).fix
    if not isinstance(fix, MoveValue):
        return True
    # A short number is an id if its label is part of the layout, and not of some users' questions.
    families = {phrase_index.families[prompt] for prompt in group}
    family_drafts = [draft for draft, family in zip(drafts, phrase_index.families, strict=True) if family in families]
    labelled = sum(
        any(each.scope == fix.scope and fix.cut(each.text, "")[1] for each in draft) for draft in family_drafts
    )
    return labelled >= _LABEL_SHARE * len(family_drafts)


def _adopt(groups: list[dict[int, Proposal]], phrase_index: PhraseIndex, candidates: dict[str, Candidate]) -> None:
    """One fix for each part of each family, since it may settle what the other pairs there proposed."""
    marks = {identity(candidate.fix): mark for mark, candidate in candidates.items()}
    taken: set[Hashable] = set()
    for group in sorted(groups, key=_precedence):
        prompt, first = next(iter(group.items()))
        if (turn := (first.fix.scope[0], phrase_index.families[prompt])) in taken:
            continue
        fixes = [proposal.fix for proposal in group.values()]
        if mark := marks.get(identity(first.fix)):
            if (fix := merged(candidates[mark].fix, fixes)) == candidates[mark].fix:
                continue
            candidates[mark].fix = fix
        elif len(candidates) < len(MARKS):
            example = (prompt, phrase_index.partners[prompt])
            candidates[MARKS[len(candidates)]] = Candidate(merged(first.fix, fixes), len(group), first.where, example)
        taken.add(turn)


def _precedence(group: dict[int, Proposal]) -> tuple[int, int]:
    """Order comes before form, which can break JSON, and form before moves, which look for exact text."""
    fix = next(iter(group.values())).fix
    if isinstance(fix, SortTools | SortMessages) or fix.kind == "key_order":
        return 0, -len(group)
    return 1 if isinstance(fix, Respell) else 3 if isinstance(fix, Move) else 2, -len(group)


def diagnose(where: Divergence, phrase_index: PhraseIndex, prompt: int) -> Proposal | None:
    new, old = where.new.section, where.old.section
    if (new.part, new.tool) != (old.part, old.tool):
        return tool_order(where)
    if fix := message_order(where):
        return Proposal(fix, where)
    near = _near(where)
    return (near and _diagnose_text(near, phrase_index, prompt)) or _diagnose_text(where, phrase_index, prompt)


def _near(where: Divergence) -> Divergence | None:
    """Only the text near the place, if that is enough. Else each round would read all of a long prompt again."""
    if sum(len(section.text) for section in (where.new.section, *where.new.later)) < _LONG_CHARS:
        return None
    start, near = where.within(_REJOIN_CHARS), where.within(_NEAR_CHARS)
    rejoins = 2 * start.shared_bytes > max(key_bytes(side.coming_keys) for side in (start.new, start.old))
    return near if rejoins and not is_reordered(near) else None


def _diagnose_text(where: Divergence, phrase_index: PhraseIndex, prompt: int) -> Proposal | None:
    if not where.shares_more:
        return None
    if fix := key_order(where) or whitespace(where) or punctuation(where):
        return Proposal(fix, where)
    value = changed_value(where)
    if value and is_field(value):
        return value
    if chunks := chunk_order(where):
        return chunks
    return value if value and goes_on_alike(value) else dynamic_text(where, phrase_index, prompt)
