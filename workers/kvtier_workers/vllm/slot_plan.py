"""Where the ranks' KV lies in a slot of the host pool.

    each its own     │ rank 0 │ rank 1 │ rank 2 │ rank 3 │            two stages of two ranks
    with MLA         │ common │ 0 │ 1 │ common │ 2 │ 3 │

MLA's latent KV is the same in all ranks of a pipeline stage, so it is stored once. Other layers stay with their rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    size_bytes: int = 0
    layout: str = ""


@dataclass(frozen=True)
class RankParts:
    """All of a rank's layers, and the same as those that its stage has in common and the rest."""

    whole: Part = Part()
    common: Part = Part()
    own: Part = Part()


@dataclass(frozen=True)
class SlotPlan:
    parts: list[Part]
    stage_ranks: int = 0  # that have the first part of their stage in common. With 0, each rank has one part

    @property
    def block_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    @property
    def layouts(self) -> list[str]:
        """With only MLA, they are the same for any number of ranks in a stage."""
        return [part.layout for part in self.parts if part.size_bytes]


def plan_slot(ranks: Sequence[RankParts], stage_ranks: int, *, may_share: bool) -> SlotPlan:
    """A slot has the room of the largest page. If that is not MLA's, as with recurrent layers, sharing saves none."""
    apart = SlotPlan([rank.whole for rank in ranks])
    stages = [ranks[first : first + stage_ranks] for first in range(0, len(ranks), stage_ranks)]
    if not may_share or any(rank.common != stage[0].common for stage in stages for rank in stage):
        return apart
    parts = [part for stage in stages for part in (stage[0].common, *(rank.own for rank in stage))]
    shared = SlotPlan(parts, stage_ranks)
    return shared if shared.block_bytes < apart.block_bytes else apart


def part_numbers(rank: int, stage_ranks: int) -> tuple[int, int]:
    """Of a rank's common and own part, in a plan that has both."""
    stage, place = divmod(rank, stage_ranks)
    return stage * (stage_ranks + 1), stage * (stage_ranks + 1) + 1 + place
