"""Which prompts of a sample have which phrases: that tells what is static, and which two prompts are alike."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from kvtier_tools.lint.phrases import phrases
from kvtier_tools.lint.sections import Section

MIN_SHARED_BYTES = 96  # of phrases; with their spaces and punctuation, about a block
_MAX_PHRASES = 500_000  # a full sample of prose has fewer
_RECENT_PROMPTS = 4
_NEARLY_ALL = 0.9


@dataclass(slots=True)
class _Occurrences:
    bits: int = 0  # one for each prompt
    places: list[tuple[int, int, int]] = field(default_factory=list)  # a prompt, and the phrases before and after
    stable: bool | None = None

    def keeps_its_place(self) -> bool:
        if self.stable is None:
            commonest = (max(Counter(place[side] for place in self.places).values(), default=0) for side in (1, 2))
            self.stable = max(commonest) >= _NEARLY_ALL * len(self.places)
        return self.stable


class PhraseIndex:
    """The phrases of a sample. Each prompt comes with its cache, and is compared only with others that use it."""

    def __init__(self, prompts: Sequence[tuple[Hashable, list[Section]]]) -> None:
        self._caches = [cache for cache, _ in prompts]
        self._cache_users: dict[Hashable, int] = defaultdict(int)
        self._occurrences: dict[Hashable, dict[str, _Occurrences]] = defaultdict(lambda: defaultdict(_Occurrences))
        self._phrases = 0
        self.partners: dict[int, int] = {}  # for a prompt, the earlier one that is most like it
        self.families: list[int] = []  # prompts that are linked by partners have the same one
        for prompt, (cache, sections) in enumerate(prompts):
            self._cache_users[cache] |= 1 << prompt
            likeness = self._enter(prompt, sections)
            best = max(likeness, key=lambda other: (likeness[other], other), default=None)
            if best is not None:
                self.partners[prompt] = best
            self.families.append(prompt if best is None else self.families[best])

    def count(self, prompt: int, key: str) -> int:
        return len(self._of(prompt, key).places)

    def similar(self, prompt: int, prefix: Iterable[str]) -> int:
        """A bit for each prompt that starts like this one."""
        occurrences = (self._of(prompt, key).bits for key in prefix)
        return max(occurrences, key=int.bit_count, default=0) or self._cache_users[self._caches[prompt]]

    def is_static(self, prompt: int, key: str, similar: int, dynamic_count: int) -> bool:
        """Nearly all `similar` have it, or it keeps its place behind much rarer text, unlike a retrieved chunk."""
        occurrences = self._of(prompt, key)
        if (occurrences.bits & similar).bit_count() >= _NEARLY_ALL * similar.bit_count():
            return True
        return len(occurrences.places) >= 3 * max(1, dynamic_count) and occurrences.keeps_its_place()

    def _of(self, prompt: int, key: str) -> _Occurrences:
        return self._occurrences[self._caches[prompt]].get(key) or _Occurrences()

    def _enter(self, prompt: int, sections: list[Section]) -> dict[int, int]:
        """Returns the bytes that it has in common with recent prompts."""
        likeness: dict[int, int] = defaultdict(int)
        table, bit = self._occurrences[self._caches[prompt]], 1 << prompt
        for section in sections:
            found = phrases(section.text)
            for position, phrase in enumerate(found):
                if phrase.key not in table:
                    if self._phrases >= _MAX_PHRASES:
                        continue
                    self._phrases += 1
                occurrences, size_bytes = table[phrase.key], len(phrase.key.encode())
                if not occurrences.bits & bit:
                    for other, _, _ in occurrences.places[-_RECENT_PROMPTS:]:
                        likeness[other] += size_bytes
                    occurrences.bits = occurrences.bits | bit if occurrences.bits else bit
                    occurrences.places.append((prompt, position, len(found) - position))
        return likeness
