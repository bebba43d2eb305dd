"""What counts as a hit. The engines and the router all ask `plan_hit`, so they cannot disagree."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from kvtier.core.blocks import Tier
from kvtier.core.keys import reusable_blocks

# So many consecutive blocks of a prompt, and the fastest tier that has them. None is for blocks that no tier has.
Span = tuple[Tier | None, int]


class HitPlan(NamedTuple):
    tokens: int  # computing resumes here
    blocks: dict[Tier, int]  # how many come from each tier; all but the device's are to be loaded
    skipped: bool  # it would be longer, but for a tier that was not to be used

    def tokens_by_tier(self, block_size: int) -> dict[Tier, int]:
        return {tier: self.blocks.get(tier, 0) * block_size for tier in Tier}


def plan_hit(prompt_tokens: int, block_size: int, present: Iterable[Span], skip: Container[Tier] = ()) -> HitPlan:
    """`present` says where the prompt's blocks are, in order from its first. Only as much is read as the hit covers.

    A block's KV is of use only with that of all blocks before it, so a hit is an unbroken run from the prompt's start.
    It never covers the last token, which is computed to get logits.
    """
    left = most = reusable_blocks(prompt_tokens, block_size)
    blocks: dict[Tier, int] = {}
    skipped = False
    for tier, count in present:
        if not count:
            continue
        if not left or tier is None or (skipped := tier in skip):
            break
        count = min(count, left)
        blocks[tier] = blocks.get(tier, 0) + count
        left -= count
    return HitPlan((most - left) * block_size, blocks, skipped)
