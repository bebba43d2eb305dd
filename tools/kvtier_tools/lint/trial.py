"""What each fix gains: the sample is replayed with it and without it.

This takes many replays, so they count bytes, and turn them into tokens at each prompt's own rate.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

from kvtier_tools.lint.fixes import MARKS, Fix, MoveText, MoveValue, edited, fixed
from kvtier_tools.lint.log.prompts import Prompt
from kvtier_tools.lint.model import Model
from kvtier_tools.lint.prefixes import Prefixes
from kvtier_tools.lint.replay import Match, play, usage
from kvtier_tools.lint.search import Candidate
from kvtier_tools.lint.sections import Section, to_content

_MIN_GAIN_BYTES = 128  # on average, of the requests that gain
_MIN_GAIN_SHARE = 0.02


@dataclass(frozen=True, slots=True)
class Gain:
    requests: float
    tokens: float


class Trial:
    """Replays of the sample with and without fixes. After `select`, the `fixes` that are not `off` are the findings."""

    def __init__(
        self, prompts: list[Prompt], sections: list[list[Section]], log_requests: int, model: Model, block_size: int
    ) -> None:
        self._prompts, self._sections, self._log_requests = prompts, sections, log_requests
        self._model, self._block_size = model, block_size
        self.fixes: dict[str, Fix] = {}
        self.off: set[str] = set()
        self._touched_by: list[set[str]] = []
        self._texts: list[bytes] = []  # with `fixes` and `off` as they are
        self._replays: dict[frozenset[str], list[Match]] = {}

    @functools.cached_property
    def _rates(self) -> list[float]:
        texts = ((prompt, self._model.render(prompt.content).data) for prompt in self._prompts)
        return [
            usage(self._model, self._block_size, prompt, data, Match(len(data), 0)).tokens / max(1, len(data))
            for prompt, data in texts
        ]

    def select(self, candidates: dict[str, Candidate]) -> None:
        """Drops the candidates that gain too little. The least supported go first, as they may spoil the others."""
        self._use({mark: candidate.fix for mark, candidate in candidates.items()})
        for mark, fix in list(self.fixes.items()):
            if isinstance(fix, MoveText):
                self._try_staying(mark, fix)
        for mark in sorted(candidates, key=lambda mark: candidates[mark].votes):
            if not self._gains_enough(mark):
                self.off.add(mark)
                anchors = "".join(map(_anchors, self.fixes.values()))
                self._use({each: fix for each, fix in self.fixes.items() if each not in self.off or each in anchors})

    def gain(self, off_before: Collection[str], off_after: Collection[str]) -> Gain:
        """For the whole log. What the sample gains only at its start, with a cold cache, does not grow with the log."""
        gains = self._gains(self._replay(off_before), self._replay(off_after))
        tokens = [gain * rate for gain, rate in zip(gains, self._rates, strict=True)]
        warm = tokens[len(tokens) // 2 :]
        scale = (self._log_requests - len(tokens)) / len(warm)
        requests = sum(each > 0 for each in tokens) + scale * sum(each > 0 for each in warm)
        return Gain(requests, sum(tokens) + scale * sum(warm))

    def _try_staying(self, mark: str, fix: MoveText) -> None:
        """Text that lasts for a conversation is better kept in its message than sent to the end of each turn."""
        moved, fixes = self._replay(()), self.fixes
        self._use(fixes | {mark: replace(fix, stays_in_section=True)})
        if sum(self._gains(moved, self._replay(()))) < 0:
            self._use(fixes)

    def _gains_enough(self, mark: str) -> bool:
        before = self._replay([mark])
        gains = self._gains(before, self._replay(()))
        winners = [number for number, gain in enumerate(gains) if gain > 0]
        tokens = sum(gain * rate for gain, rate in zip(gains, self._rates, strict=True))
        return (
            bool(winners)
            and tokens >= self._block_size * len(winners)
            and sum(gains) >= _MIN_GAIN_BYTES * len(winners)
            and sum(gains) >= _MIN_GAIN_SHARE * sum(before[number].size_bytes for number in winners)
        )

    def _gains(self, before: list[Match], after: list[Match]) -> list[int]:
        return [new.gain_over(old) for old, new in zip(before, after, strict=True)]

    def _use(self, fixes: dict[str, Fix]) -> None:
        changed = {mark for mark in MARKS if fixes.get(mark) is not self.fixes.get(mark)} | self.off
        first = not self._texts
        if first:
            self._touched_by = [_touching(sections, fixes) for sections in self._sections]
        self.fixes, self._replays = fixes, {}
        self._texts = [
            self._text(number, self.off) if first or changed & touched_by else self._texts[number]
            for number, touched_by in enumerate(self._touched_by)
        ]
        self.off &= set(fixes)

    def _replay(self, also_off: Collection[str]) -> list[Match]:
        if (key := frozenset(also_off)) not in self._replays:
            prefixes, off = Prefixes(), self.off | key
            self._replays[key] = [
                play(
                    prefixes, prompt, self._text(number, off) if key & self._touched_by[number] else self._texts[number]
                )
                for number, prompt in enumerate(self._prompts)
            ]
        return self._replays[key]

    def _text(self, number: int, off: Collection[str]) -> bytes:
        sections = fixed(self._sections[number], self.fixes, off)
        return self._model.render(to_content(sections, self._prompts[number].content)).data


def _anchors(fix: Fix) -> str:
    """A move that is off must still leave its mark if another one looks for that."""
    if isinstance(fix, MoveText):
        return "".join([fix.before, *fix.afters])
    return fix.before if isinstance(fix, MoveValue) else ""


def _touching(sections: list[Section], fixes: dict[str, Fix]) -> set[str]:
    marks = set()
    for mark, fix in fixes.items():
        if (after := edited(sections, fix, mark)) is not sections:
            marks.add(mark)
        sections = after
    return marks
