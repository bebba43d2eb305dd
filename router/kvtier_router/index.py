"""Which blocks one worker holds, and in which tiers: a mirror of its Watch stream."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass

from kvtier.blocks import Tier
from kvtier.keys import Key


@dataclass(frozen=True, slots=True)
class Match:
    """A prompt's longest cached prefix, in blocks, each counted in its fastest tier."""

    device: int = 0
    host: int = 0
    disk: int = 0

    @property
    def blocks(self) -> int:
        return self.device + self.host + self.disk


class Index:
    def __init__(self) -> None:
        self.tiers: dict[Key, int] = {}

    def apply(self, keys: list[Key], tiers: int) -> None:
        if tiers:
            self.tiers.update(dict.fromkeys(keys, tiers))
        else:
            for key in keys:
                self.tiers.pop(key, None)

    def match(self, keys: Iterable[Key], expected: Container[Key] = ()) -> Match:
        """`expected` blocks are about to be on the device."""
        fastest: Counter[int] = Counter()
        for key in keys:
            if key in expected:
                fastest[Tier.DEVICE] += 1
            elif tiers := self.tiers.get(key):
                fastest[tiers & -tiers] += 1
            else:
                break
        return Match(fastest[Tier.DEVICE], fastest[Tier.HOST], fastest[Tier.DISK])
