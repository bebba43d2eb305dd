"""Which blocks one worker holds, and in which tiers: a mirror of its Watch stream."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import takewhile

from kvtier.blocks import Tier
from kvtier.keys import Key

_ON_DEVICE = frozenset(tiers for tiers in range(256) if tiers & Tier.DEVICE)


@dataclass(frozen=True, slots=True)
class Match:
    """A prompt's longest cached prefix, in blocks, each counted in its fastest tier."""

    device: int
    host: int
    disk: int
    settled: int  # how many at its start Watch has announced on the device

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

    def match(self, keys: list[Key], expected: Container[Key] = ()) -> Match:
        """`expected` blocks are about to be on the device."""
        # The usual case, a long run on the device, takes no Python for each block.
        settled = len(list(takewhile(_ON_DEVICE.__contains__, map(self.tiers.get, keys))))
        counts = {Tier.DEVICE.value: settled}
        for key in keys[settled:]:
            if not (tiers := Tier.DEVICE.value if key in expected else self.tiers.get(key)):
                break
            counts[tiers & -tiers] = counts.get(tiers & -tiers, 0) + 1
        return Match(counts[Tier.DEVICE], counts.get(Tier.HOST, 0), counts.get(Tier.DISK, 0), settled)
