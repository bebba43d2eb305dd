from pathlib import Path

import pytest
import torch

from kvtier_workers.attention.batch import Span
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.plugin import by_token
from kvtier_workers.engine.decode_inputs import DecodeInputs
from kvtier_workers.engine.runner import ModelRunner
from kvtier_workers.engine.static_decode import StaticDecode, bucket_sizes
from tests import tiny
from tests.workers.fake_gpu import in_interpreter, masked_attention, needs_triton, recorded, uncaptured
from tests.workers.test_models import MODELS, load

# With a padding token, GPT-2 looks for it in its input, unless it sees that it is being captured.
CASES = MODELS | {"gpt2, a padding token": ("gpt2", {"pad_token_id": 0})}
PROMPT_TOKENS = [1, 6, 15, 22, 8, 30]
BATCHES = [[0], [0, 1, 2], [0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [5, 3, 1], [3], [4, 0], [0, 2, 3, 4, 5], [2, 3, 5]]


def decode_like_transformers(folder, backend, capture, batches):
    """The batch grows, shrinks and is reordered. Unused parts of the pool hold NaN."""
    model = load(Path(folder))
    pool = torch.empty(30, *model.layout.block_shape)
    static = StaticDecode(model, pool, backend, 6, capture)
    pool.fill_(torch.nan)
    texts = [tiny.random_tokens(40, seed) for seed in range(6)]
    expected = [tiny.plain_logits(folder, text) for text in texts]
    tables, lengths = torch.randperm(30).view(6, 5).tolist(), PROMPT_TOKENS.copy()
    for text, table, length in zip(texts, tables, lengths, strict=True):
        ModelRunner(model, pool, gathered_attention).logits(text[:length], [Span(0, length, table)], [])
    runner = ModelRunner(model, pool, None, static)  # it has no eager backend to fall back on
    for batch in batches:
        before = pool.clone()
        spans = [Span(lengths[i], lengths[i] + 1, tables[i]) for i in batch]
        logits = runner.logits([texts[i][lengths[i]] for i in batch], spans, list(range(len(batch))))
        torch.testing.assert_close(logits, torch.stack([expected[i][lengths[i]] for i in batch]), atol=1e-4, rtol=0)
        changed = by_token(pool.view(torch.int32) != before.view(torch.int32)).any(dim=(0, 3, 4, 5))
        assert changed.nonzero().tolist() == sorted([span.slots[span.start // 8], span.start % 8] for span in spans)
        for i in batch:
            lengths[i] += 1


@pytest.mark.parametrize("capture", [uncaptured, recorded])
@pytest.mark.parametrize("name", CASES)
def test_padded_steps_match_transformers_and_write_only_their_own_tokens(name, capture, tmp_path):
    model_type, options = CASES[name]
    decode_like_transformers(tiny.save_model(tmp_path, model_type, **options), masked_attention, capture, BATCHES)


def decode_with_the_kernels(folder):
    from kvtier_workers.attention.split_kv import split_kv_attention

    decode_like_transformers(folder, split_kv_attention, uncaptured, BATCHES[2:6])


@needs_triton
def test_padded_steps_match_transformers_with_the_kernels_in_the_interpreter(tmp_path):
    model_type, options = MODELS["qwen2, a window in one layer"]
    result = in_interpreter(decode_with_the_kernels, str(tiny.save_model(tmp_path, model_type, **options)))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(1, [1]), (6, [1, 2, 4, 6]), (64, [1, 2, 4, 8, 16, 24, 32, 48, 64]), (40, [1, 2, 4, 8, 16, 24, 32, 40])],
)
def test_buckets_end_at_the_most_rows(rows, sizes):
    assert bucket_sizes(rows) == sizes


def test_only_the_rows_that_sample_get_logits_and_other_steps_go_the_eager_way(tiny_model):
    model = load(tiny_model)
    pool = torch.zeros(4, *model.layout.block_shape)
    replays = []
    static = StaticDecode(model, pool, masked_attention, 2, lambda step: lambda: replays.append(step()))
    runner, eager = ModelRunner(model, pool, gathered_attention, static), ModelRunner(model, pool, gathered_attention)
    first, second, third = (Span(0, 1, [slot]) for slot in range(3))
    for spans, rows, replayed in [
        ([first, second], [1], 1),
        ([first, second], [1, 0], 1),
        ([first], [], 1),
        ([first, second, third], [0, 1, 2], 0),
        ([first, Span(0, 2, [3])], [0, 2], 0),
    ]:
        replays.clear()
        tokens = tiny.random_tokens(sum(span.end for span in spans), 0)
        expected = eager.logits(tokens, spans, list(range(len(tokens))))[rows]
        torch.testing.assert_close(runner.logits(tokens, spans, rows), expected, atol=1e-4, rtol=0)
        assert len(replays) == replayed


def test_a_step_uploads_only_what_changed_in_the_block_tables():
    inputs = DecodeInputs(rows=2, table_blocks=4, block_size=1, device=torch.device("cpu"))

    def uploaded(*tables):
        inputs.slots.fill_(-1)
        inputs.load([0] * len(tables), [Span(len(table) - 1, len(table), table) for table in tables])
        return [inputs.slots[start : start + 4].tolist() for start in inputs.fields[2, : len(tables)]]

    first, second = [1, 2], [3, 4, 5]
    assert uploaded(first, second) == [[1, 2, -1, -1], [3, 4, 5, -1]]
    second.append(6)
    assert uploaded(second) == [[-1, -1, -1, 6]]  # it has moved up a row
    second[1] = 9  # sealing found an older copy of that block
    assert uploaded([7], second) == [[7, -1, -1, -1], [3, 9, 5, 6]]
