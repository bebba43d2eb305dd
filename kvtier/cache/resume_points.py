"""Where a request keeps snapshots and windows. Keeping them at every block would cost more than full attention's KV."""

from collections.abc import Iterable

from kvtier.cache.hit_plan import HitPlan
from kvtier.core.keys import reusable_blocks


def resume_points(prompt_tokens: int, block_size: int, hit: HitPlan, breakpoints: Iterable[int] = ()) -> list[int]:
    """In blocks from the prompt's start, rising, and only those past the hit. An engine adds the end of the answer.

    They are where the same prompt would resume, where a longer one would, the caller's breakpoints, and the end of a
    spine that was there without a snapshot. Another prompt has parted from this one there, so a third may too.
    """
    start, end = hit.tokens // block_size, prompt_tokens // block_size
    points = {reusable_blocks(prompt_tokens, block_size), end, start + hit.unusable_blocks, *breakpoints}
    return sorted(point for point in points if start < point <= end)
