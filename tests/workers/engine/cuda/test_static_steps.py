import dataclasses
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvtier_workers.attention.batch import Bucket, Span
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.plugin import PagedStep, by_token
from kvtier_workers.engine.architectures import expert_modules
from kvtier_workers.engine.cuda.expert_choice import use_checked_kernel
from kvtier_workers.engine.cuda.pass_choice import plain_pass
from kvtier_workers.engine.cuda.static_inputs import DeviceTables
from kvtier_workers.engine.cuda.static_steps import StaticSteps, bucket_sizes, choose_buckets
from kvtier_workers.engine.runner import ModelRunner
from tests import tiny
from tests.workers.engine.model.test_models import MODELS, load
from tests.workers.fake_gpu import MaskedAttention, in_interpreter, load_unpacked, needs_triton, recorded, uncaptured

# With a padding token, GPT-2 looks for it in its input, unless it sees that it is being captured.
CASES = MODELS | {"gpt2, a padding token": ("gpt2", {"pad_token_id": 0})}
PROMPT_TOKENS = [1, 6, 15, 22, 8, 30]
DECODES = [[0], [0, 1, 2], [0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [5, 3, 1], [3], [4, 0], [0, 2, 3, 4, 5], [2, 3, 5]]
# A batch gives each of its sequences a number of new tokens.
TAILS = [{0: 2}, {3: 1, 5: 1, 1: 17}, {0: 9, 2: 1, 4: 3}, {0: 1, 1: 1, 2: 1, 3: 1, 5: 1, 4: 19}, {3: 1}, {2: 5, 0: 11}]
BATCHES = [dict.fromkeys(batch, 1) for batch in DECODES] + TAILS


def step_like_transformers(folder, backend, capture, batches, make_pass=plain_pass):
    """The batch grows, shrinks and is reordered. Unused parts of the pool hold NaN."""
    model = load_unpacked(folder)
    if backend is not MaskedAttention:
        assert use_checked_kernel(model.network)
    elif expert_modules(model.network):
        model.network.set_experts_implementation("batched_mm")  # it stands in for our kernel: it reads nothing either
    pool = torch.empty(30, *model.layout.block_shape)
    static = StaticSteps(model, make_pass(model), pool, backend, choose_buckets(6, 24), capture)
    pool.fill_(torch.nan)
    texts = [tiny.random_tokens(40, seed) for seed in range(6)]
    expected = [tiny.plain_logits(folder, text) for text in texts]
    tables, lengths = torch.randperm(30).view(6, 5).tolist(), PROMPT_TOKENS.copy()
    for text, table, length in zip(texts, tables, lengths, strict=True):
        ModelRunner(model, pool, gathered_attention).logits(text[:length], [Span(0, length, table)], [])
    runner = ModelRunner(model, pool, None, static)  # it has no eager backend to fall back on
    for batch in batches:
        before = pool.clone()
        spans = [Span(lengths[i], lengths[i] + count, tables[i]) for i, count in batch.items()]
        places = [(i, at) for i, span in zip(batch, spans, strict=True) for at in range(span.start, span.end)]
        logits = runner.logits([texts[i][at] for i, at in places], spans, list(range(len(places))))
        torch.testing.assert_close(logits, torch.stack([expected[i][at] for i, at in places]), atol=1e-4, rtol=0)
        changed = by_token(pool.view(torch.int32) != before.view(torch.int32)).any(dim=(0, 3, 4, 5))
        assert changed.nonzero().tolist() == sorted([tables[i][at // 8], at % 8] for i, at in places)
        for i, count in batch.items():
            lengths[i] += count


@pytest.mark.parametrize("capture", [uncaptured, recorded])
@pytest.mark.parametrize("name", CASES)
def test_padded_steps_match_transformers_and_write_only_their_own_tokens(name, capture, tmp_path):
    model_type, options = CASES[name]
    step_like_transformers(tiny.save_model(tmp_path, model_type, **options), MaskedAttention, capture, BATCHES)


def replay_the_kernels(folder):
    from kvtier_workers.attention.triton_kernel import StaticTritonAttention
    from kvtier_workers.engine.cuda.fused_pass import FusedPass

    for make_pass in (plain_pass, lambda model: FusedPass(model.network)):
        step_like_transformers(folder, StaticTritonAttention, recorded, BATCHES[3:5] + TAILS[1:3], make_pass)


@needs_triton
@pytest.mark.triton
def test_replayed_steps_match_transformers_with_the_kernels_in_the_interpreter(tmp_path):
    model_type, options = MODELS["qwen2, a window in one layer"]
    result = in_interpreter(replay_the_kernels, str(tiny.save_model(tmp_path, model_type, **options)))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(1, [1]), (6, [1, 2, 4, 6]), (64, [1, 2, 4, 8, 16, 24, 32, 48, 64]), (40, [1, 2, 4, 8, 16, 24, 32, 40])],
)
def test_buckets_end_at_the_most_rows(rows, sizes):
    assert bucket_sizes(rows) == sizes


@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [(1, []), (2, [2]), (100, [16, 32, 64, 96, 100]), (8192, [16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512])],
)
def test_buckets_with_prefill_end_at_the_largest_step_or_at_512_tokens(tokens, sizes):
    assert [bucket.tokens for bucket in choose_buckets(1, tokens) if bucket.prefill] == sizes


def test_only_the_rows_that_sample_get_logits_and_other_steps_go_the_eager_way(tiny_model):
    model = load(tiny_model)
    pool = torch.zeros(4, *model.layout.block_shape)
    replays = []
    buckets, capture = choose_buckets(2, 4), lambda step: lambda: replays.append(step())
    static = StaticSteps(model, plain_pass(model), pool, MaskedAttention, buckets, capture)
    runner, eager = ModelRunner(model, pool, gathered_attention, static), ModelRunner(model, pool, gathered_attention)
    first, second, third = (Span(0, 1, [slot]) for slot in range(3))
    for spans, rows, replayed in [
        ([first, second], [1], 1),
        ([first, second], [1, 0], 1),
        ([first], [], 1),
        ([first, second, third], [0, 1, 2], 0),
        ([first, Span(0, 2, [3])], [0, 2], 1),
        ([first, Span(0, 4, [3])], [0, 4], 0),
        ([first, second, Span(0, 2, [3])], [0, 3], 0),
    ]:
        replays.clear()
        tokens = tiny.random_tokens(sum(span.end for span in spans), 0)
        expected = eager.logits(tokens, spans, list(range(len(tokens))))[rows]
        torch.testing.assert_close(runner.logits(tokens, spans, rows), expected, atol=1e-4, rtol=0)
        assert len(replays) == replayed


def test_a_step_uploads_only_what_changed_in_the_block_tables():
    device_tables = DeviceTables(lines=2, line_blocks=4, device=torch.device("cpu"))

    def uploaded(*tables):
        device_tables.slots.fill_(-1)
        starts = device_tables.load([Span(len(table) - 1, len(table), table) for table in tables])
        return [device_tables.slots[start : start + 4].tolist() for start in starts]

    first, second = [1, 2], [3, 4, 5]
    assert uploaded(first, second) == [[1, 2, -1, -1], [3, 4, 5, -1]]
    second.append(6)
    assert uploaded(second) == [[-1, -1, -1, 6]]  # it has moved up a row
    second[1] = 9  # sealing found an older copy of that block
    assert uploaded([7], second) == [[7, -1, -1, -1], [-1, 9, 5, 6]]


@given(st.lists(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=3), max_size=8))
def test_the_device_has_each_batchs_tables_whatever_came_before(batches):
    device_tables = DeviceTables(lines=3, line_blocks=7, device=torch.device("cpu"))
    for tables in batches:
        starts = device_tables.load([Span(0, 1, table) for table in tables])
        for start, table in zip(starts, tables, strict=True):
            assert device_tables.slots[start : start + len(table[:7])].tolist() == table[:7]


def lines_run(function, *arguments):
    lines, earlier = [], sys.gettrace()

    def trace(frame, event, _):
        lines.append(event)
        return trace if "kvtier_workers" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(earlier)
    return lines.count("line")


@needs_triton
def test_building_a_step_takes_no_python_for_each_token_or_cached_block(tiny_model):
    from kvtier_workers.attention.triton_kernel import StaticTritonAttention, triton_attention

    model = dataclasses.replace(load(tiny_model), context_tokens=131_072)
    pool = torch.empty(1, *model.layout.block_shape)

    def lines(cached, tail):
        spans = [Span(cached, cached + new, list(range((cached + new) // 8 + 1))) for new in (1, tail)]
        buckets = [Bucket(512, 2, prefill=True)]
        static = StaticSteps(model, None, pool, StaticTritonAttention, buckets, lambda _: lambda: None)
        replayed = lines_run(static.hidden, torch.zeros(1 + tail, dtype=torch.int64), spans)
        return replayed, lines_run(PagedStep, pool, spans, model.heads, triton_attention)

    lines(4000, 20)  # the first call fills caches
    few = lines(4000, 20)
    assert lines(100_000, 500) == few
    assert min(few) > 0
