"""What counts as a hit. The engines and the router all ask `plan_hit`, so they cannot disagree."""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from kvtier.core.blocks import Tier
from kvtier.core.groups import Groups, pages_to_resume
from kvtier.core.keys import reusable_blocks

# So many consecutive blocks of a prompt, and the fastest tier that has them. None is for blocks that no tier has.
Span = tuple[Tier | None, int]
# The fastest tier that has the page of a group, by the group's number and the depth of its block.
FindLeaf = Callable[[int, int], Tier | None]


class Leaf(NamedTuple):
    group: int
    depth: int
    tier: Tier


class HitPlan(NamedTuple):
    tokens: int  # computing resumes here
    blocks: dict[Tier, int]  # each under the slowest tier that a page of it comes from
    skipped: bool  # it would be longer, but for a tier that was not to be used
    leaves: tuple[Leaf, ...] = ()  # those that it needs
    unusable_blocks: int = 0  # the spine goes on for so many, but no snapshot or window is there to resume from
    partial_tier: Tier | None = None  # where its tokens after the last full block come from

    def tokens_by_tier(self, block_size: int) -> dict[Tier, int]:
        tokens = {tier: self.blocks.get(tier, 0) * block_size for tier in Tier}
        if self.partial_tier:
            tokens[self.partial_tier] += self.tokens % block_size
        return tokens


def plan_hit(
    prompt_tokens: int,
    block_size: int,
    present: Iterable[Span],
    skip: Container[Tier] = (),
    groups: Groups = (),
    find_leaf: FindLeaf = lambda *_: None,
) -> HitPlan:
    """`present` says where the prompt's spine is, in order from its first block. It is read only up to its first gap.

    A block's KV is of use only with that of all blocks before it, so a hit is an unbroken run from the prompt's start.
    It ends at the deepest point at which all `groups` can resume too. It never covers the last token, which is computed
    to get logits.
    """
    left = most = reusable_blocks(prompt_tokens, block_size)
    run: list[tuple[Tier, int]] = []
    blocks: dict[Tier, int] = {}
    skipped = False
    for tier, count in present:
        if not count:
            continue
        if not left or tier is None or (skipped := tier in skip):
            break
        run.append((tier, count := min(count, left)))
        blocks[tier] = blocks.get(tier, 0) + count
        left -= count
    if not groups:
        return HitPlan((most - left) * block_size, blocks, skipped)

    end, leaf_skipped = _deepest_resume(most - left, groups, find_leaf, skip)
    leaves = tuple(Leaf(*page, tier) for page in pages_to_resume(groups, end) if (tier := find_leaf(*page)))
    tiers = [tier for tier, count in run for _ in range(count)][:end]
    for leaf in leaves:
        tiers[leaf.depth] = max(tiers[leaf.depth], leaf.tier)
    return HitPlan(end * block_size, dict(Counter(tiers)), skipped or leaf_skipped, leaves, most - left - end)


def _deepest_resume(end: int, groups: Groups, find_leaf: FindLeaf, skip: Container[Tier]) -> tuple[int, bool]:
    """At most `end` blocks, and whether a page in a skipped tier stood in the way."""
    skipped = False

    def lacks(number: int, depth: int) -> bool:
        nonlocal skipped
        tier = find_leaf(number, depth)
        skipped |= tier in skip
        return tier is None or tier in skip

    for number, group in enumerate(groups, 1):
        if group.kind == "full":
            end = next((depth for depth in range(end) if lacks(number, depth)), end)
    recent = [(number, group) for number, group in enumerate(groups, 1) if group.kind != "full"]
    while True:
        pages = ((number, depth) for number, group in recent for depth in range(group.first_needed(end), end))
        if (gap := next((depth for number, depth in pages if lacks(number, depth)), None)) is None:
            return end, skipped
        end = gap  # every point between there and here needs that page
