"""How attention's work is divided. These are counts of programs, for a card with 132 multiprocessors."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier_workers.attention.batch import Bucket, Span, token_places
from kvtier_workers.attention.plan import Card, Planner

H100 = Card(multiprocessors=132, capability=9)
LLAMA_8B = Planner(H100, heads=32, kv_heads=8, head_dim=128, item_bytes=2)
END, SPLITS = 2, 4


def plan(planner, *ranges):
    return planner.plan([Span(start, start + tokens, []) for start, tokens in ranges], [0] * len(ranges))


@pytest.mark.parametrize("cached", [4096, 32_768, 100_000])
@pytest.mark.parametrize("tail", [1, 4, 5, 32, 100, 300, 512])
def test_a_tail_after_a_hit_fills_the_card(cached, tail):
    narrow, wide, _ = plan(LLAMA_8B, (cached, tail))
    programs = 8 * (len(narrow) + len(wide))
    assert programs >= (64 if cached == 4096 and 4 < tail <= 32 else 256)  # 4,096 keys make only 8 wide splits
    assert programs <= 8 * H100.multiprocessors


def test_one_long_decode_does_not_hold_up_many_short_ones():
    narrow = plan(LLAMA_8B, (100_000, 1), *[(500, 1)] * 63).narrow
    assert (narrow[:, END] / narrow[:, SPLITS]).max() < 1100


@pytest.mark.parametrize(("start", "tokens"), [(0, 512), (0, 1024), (0, 8192), (90_000, 8192)])
def test_a_prefill_with_tiles_enough_is_not_split(start, tokens):
    assert (plan(LLAMA_8B, (start, tokens)).merges[:, -1] == 1).all()


@given(
    st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 5) | st.integers(1, 200)), min_size=1, max_size=12),
    st.sampled_from([(32, 8), (9, 3), (12, 12), (28, 4), (20, 1), (160, 160)]),
    st.sampled_from([H100, Card(108, 8), Card(1, 8)]),
    st.sampled_from([2, 4]),
)
def test_a_plan_covers_each_row_and_split_once_within_its_room(ranges, shape, card, item_bytes):
    planner = Planner(card, *shape, 128, item_bytes)
    narrow, wide, merges = plan(planner, *ranges)
    tokens = sum(count for _, count in ranges)
    most_narrow, most_wide = planner.most_items(Bucket(tokens, len(ranges), prefill=tokens > len(ranges)))
    assert len(narrow) <= most_narrow and len(wide) <= most_wide

    covered = Counter()
    for items, tiling in ((narrow, planner.narrow), (wide, planner.wide)):
        for first_token, start, end, _, splits, first_part, first_row, split in items.tolist():
            rows = np.arange(first_row, min(first_row + tiling.rows, (end - start) * planner.group))
            for token, count in zip(*np.unique(rows // planner.group, return_counts=True), strict=True):
                assert merges[first_token + token].tolist() == [
                    first_token + token,
                    first_part + token * splits,
                    splits,
                ]
                covered[first_token + token, split] += count
    assert covered == {(token, split): planner.group for token, _, splits in merges for split in range(splits)}
    parts = [first + split for _, first, splits in merges if splits > 1 for split in range(splits)]
    assert parts == list(range(len(parts))) and len(parts) <= planner.most_parts


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 40)), min_size=1, max_size=5), st.integers(1, 9))
def test_each_token_gets_its_position_and_slot(ranges, block_size):
    slots = itertools.count(1000, 7)
    spans = [Span(start, start + count, list(itertools.islice(slots, 80))) for start, count in ranges]
    expected = [[at, span.slots[at // block_size]] for span in spans for at in range(span.start, span.end)]
    assert token_places(spans, block_size).T.tolist() == expected
