"""Where two prompts first differ, and what they still share after that."""

import functools
import itertools
import sys
from collections import Counter
from dataclasses import dataclass, replace

from kvtier_tools.lint.diagnosis.phrase_index import MIN_SHARED_BYTES
from kvtier_tools.lint.fixes import Fix
from kvtier_tools.lint.phrases import Phrase, key_bytes, phrases
from kvtier_tools.lint.prefixes import common_length
from kvtier_tools.lint.sections import LEADING_PARTS, TOOL_PARTS, Section
from kvtier_tools.lint.values import without_values

_ANSWER_PARTS = ("assistant", "tool_call")


@dataclass(frozen=True, repr=False)
class Side:
    sections: list[Section]
    index: int
    at: int
    reach_chars: int = sys.maxsize // 2  # phrases further from `at` are left out

    @property
    def section(self) -> Section:
        return self.sections[self.index]

    @property
    def text(self) -> str:
        return self.section.text

    @functools.cached_property
    def phrases(self) -> list[Phrase]:
        return phrases(self.text, max(0, self.at - self.reach_chars), self.at + self.reach_chars)

    @functools.cached_property
    def rest(self) -> list[Phrase]:
        return [phrase for phrase in self.phrases if phrase.end > self.at]

    @property
    def later(self) -> list[Section]:
        """The sections that a fix here may win back. A user's words cannot move past the answer to them."""
        later = self.sections[self.index + 1 :]
        if self.section.part == "system":  # many templates put the tools after it
            return later + [section for section in self.sections if section.part in TOOL_PARTS]
        if self.section.part in TOOL_PARTS:
            return later
        return list(itertools.takewhile(lambda section: section.part not in _ANSWER_PARTS, later))

    @functools.cached_property
    def later_phrases(self) -> list[tuple[Section, list[Phrase]]]:
        found, left_chars = [], self.reach_chars - (len(self.text) - self.at)
        for section in self.later:
            if left_chars <= 0:
                break
            found.append((section, phrases(section.text, 0, left_chars)))
            left_chars -= len(section.text)
        return found

    @functools.cached_property
    def later_keys(self) -> list[str]:
        return [phrase.key for _, found in self.later_phrases for phrase in found]

    @property
    def coming_keys(self) -> list[str]:
        return [phrase.key for phrase in self.rest] + self.later_keys

    @property
    def turns(self) -> list[Section]:
        return [section for section in self.sections if section.part not in LEADING_PARTS]


@dataclass(frozen=True, repr=False)
class Divergence:
    new: Side
    old: Side

    @property
    def at(self) -> int:
        return self.new.at

    @functools.cached_property
    def continues(self) -> bool:
        """Whether the new prompt is a later turn of the old one's conversation."""
        new, old = self.new.turns, self.old.turns
        if not 0 < len(old) < len(new):
            return False
        pairs = zip(new, old, strict=False)
        return all(one.text == other.text or _signature(one.text) == _signature(other.text) for one, other in pairs)

    @functools.cached_property
    def shares_more(self) -> bool:
        """A cheap test that a fix could gain anything. What it does gain is measured later."""
        return self.new.section.part in LEADING_PARTS or self.shared_bytes >= MIN_SHARED_BYTES or self.continues

    @functools.cached_property
    def shared_bytes(self) -> int:
        return key_bytes((Counter(self.new.coming_keys) & Counter(self.old.coming_keys)).elements())

    def within(self, reach_chars: int) -> "Divergence":
        return Divergence(replace(self.new, reach_chars=reach_chars), replace(self.old, reach_chars=reach_chars))


@dataclass(frozen=True, slots=True, repr=False)
class Proposal:
    fix: Fix
    where: Divergence
    variants: tuple[str, ...] = ()  # for a fix that needs more than two of them to be believed


def first_divergence(new: list[Section], old: list[Section]) -> Divergence | None:
    for index, (one, other) in enumerate(zip(new, old, strict=False)):
        if (one.part, one.tool) != (other.part, other.tool):
            return Divergence(Side(new, index, 0), Side(old, index, 0))
        if one.text != other.text:
            at = common_length(one.text, other.text)
            return Divergence(Side(new, index, at), Side(old, index, at))
    return None


def _signature(text: str) -> tuple[int, list[str]]:
    """What no fix changes, as far as that is quick to tell."""
    if len(text) > 2000:
        return len(text) // 500, sorted(filter(str.isalpha, without_values(text[-500:])))
    return 0, sorted(filter(str.isalpha, without_values(text)))
