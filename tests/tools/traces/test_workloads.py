import hashlib

import pytest

from kvtier.core.errors import SetupError
from kvtier.core.keys import unpack_tokens
from kvtier_tools.traces.rows import Row, packed_prompt
from kvtier_tools.traces.scaling import Scale, reuse, sample, scale_trace
from kvtier_tools.traces.source import load_trace
from kvtier_tools.traces.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_a_trace_whose_ids_stand_for_prefixes(name):
    rows = load_trace(name)
    assert rows == load_trace(name)
    times = [row.timestamp for row in rows]
    assert times[0] == 0 and times == sorted(times)
    meanings = {}
    for row in rows:
        assert len(row.hash_ids) == -(-row.input_length // 512)
        assert row.output_length > 0 and row.input_length < 128_000
        for depth, (parent, block) in enumerate(zip([None, *row.hash_ids], row.hash_ids, strict=False), 1):
            meaning = (parent, min(row.input_length, depth * 512))
            assert meanings.setdefault(block, meaning) == meaning
    tokens = sum(row.input_length for row in rows)
    assert 20e6 < tokens < 50e6
    assert 6e6 < tokens * (1 - reuse(rows)) < tokens / 2


def test_prompts_part_where_their_ids_do():
    one, other = (unpack_tokens(packed_prompt(Row(0, 1100, 1, [7, n, 9]), 512, 50_000)) for n in (1, 2**64 + 1))
    assert len(one) == 1100 and max(one) < 50_000
    assert one[:512] == other[:512]
    assert one[512] != other[512]


def test_an_id_gives_the_same_tokens_in_every_process():
    assert packed_prompt(Row(0, 512, 1, [255]), 1, 2**31)[:3] == hashlib.shake_128(b"ff").digest(3)


@pytest.mark.parametrize(("length", "scaled"), [(1, 1), (511, 31), (512, 32), (513, 33), (768, 48)])
def test_a_prompt_shrinks_in_proportion_and_a_partial_block_stays_partial(length, scaled):
    row = Row(0, length, 1, list(range(-(-length // 512))))
    assert len(unpack_tokens(packed_prompt(row, 32, 256))) == scaled


def test_a_sample_keeps_the_reuse_that_the_first_rows_lack():
    rows = load_trace("chat")
    drawn = sample(rows, 200, seed=0)
    assert len(drawn) == 200 and drawn == sorted(drawn, key=lambda row: row.timestamp)
    assert reuse(rows[:200]) < reuse(rows) / 2
    assert reuse(drawn) == pytest.approx(reuse(rows), abs=0.1)
    assert drawn == sample(rows, 200, seed=0) != sample(rows, 200, seed=1)
    assert sample(rows, 10**6, seed=0) == rows


ROWS = [Row(0, 512, 3, [0]), Row(1000, 2100, 50, [0, 1, 2, 3, 4]), Row(4000, 600, 50, [0, 5])]


def test_the_pace_is_set_by_a_speed_or_by_a_duration():
    def times(rows, speed):
        return [arrival.at_s for arrival in scale_trace(rows, Scale(3, 8, 4, speed, duration_s=60), 1000)]

    assert times(ROWS, 2) == [0, 0.5, 2]
    assert times(ROWS, None) == pytest.approx([0, 15, 60])
    assert times(ROWS[1:2], None) == [0]


def test_a_prompt_that_is_too_long_keeps_the_blocks_that_fit_with_its_answer():
    whole, fitted = (scale_trace(ROWS, Scale(3, 8, 4, 1, 60), context_tokens) for context_tokens in (37, 35))
    assert not any(arrival.cut for arrival in whole)
    assert [(a.prompt_tokens, a.output_tokens, a.cut) for a in fitted] == [(8, 3, False), (24, 4, True), (9, 4, False)]
    assert whole[1].packed_prompt().startswith(fitted[1].packed_prompt())
    with pytest.raises(SetupError, match="lower --block-tokens or --max-output-tokens"):
        scale_trace(ROWS, Scale(3, 8, 4, 1, 60), 11)
