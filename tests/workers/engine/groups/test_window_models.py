"""Real models with sliding windows in the real engine, against transformers."""

import pytest
import torch

from kvtier.core.groups import window
from kvtier.core.sampling import Sampling
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.layer_groups import LayerGroups
from kvtier_workers.engine.cuda.static_inputs import TokenInputs
from tests import tiny
from tests.workers.fake_gpu import MaskedAttention, recorded
from tests.workers.real_engine import BLOCK, RealEngine

GREEDY = Sampling(max_tokens=12, temperature=0, ignore_eos=True)
W, F = "sliding_attention", "full_attention"
MODELS = {
    "gemma": ("gemma3_text", {"num_hidden_layers": 5, "layer_types": [W, W, F, W, F]}),  # a page is half empty
    "gpt-oss": ("gpt_oss", {}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen": ("qwen3", {"use_sliding_window": True, "sliding_window": 20, "layer_types": [F, W], "head_dim": 16}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny.save_model(tmp_path_factory.mktemp(name), kind, **more) for name, (kind, more) in MODELS.items()}


def as_on_cuda(monkeypatch):
    monkeypatch.setattr("kvtier_workers.engine.model.loading.prepare_for_cpu", lambda _: None)
    monkeypatch.setattr("kvtier_workers.engine.setup.choose_backend", lambda *_, **__: gathered_attention)
    monkeypatch.setattr("kvtier_workers.engine.setup.static_backend", lambda _: MaskedAttention)
    monkeypatch.setattr("kvtier_workers.engine.setup.CudaCapturer", lambda: recorded)


def answer(engine, prompts, settle):
    ids = [engine.submit(prompt, GREEDY) for prompt in prompts]
    settle()
    return [engine.answers[each] for each in ids], [sum(engine.first[each].report.cached.values()) for each in ids]


def test_gemmas_layers_fall_into_equal_pages():
    groups = LayerGroups.of(([1024] * 5 + [None]) * 2 + [1024])
    assert groups.windows == (1024,) * 6
    assert [group for group, _ in groups.places] == [1, 1, 2, 2, 3, 0, 3, 4, 4, 5, 5, 0, 6]
    assert len(set(groups.places)) == 13


@pytest.mark.parametrize(
    ("name", "graphs"), [("gemma", False), ("gemma", True), ("gpt-oss", False), ("mistral", False), ("mistral", True)]
)
def test_prompts_longer_than_a_plain_pool_give_transformers_tokens_cold_and_cached(
    folders, name, graphs, tmp_path, monkeypatch
):
    if graphs:
        as_on_cuda(monkeypatch)
    engine = RealEngine(folders[name], tmp_path, device_tokens=128, max_running=2)
    assert f"CUDA graphs: {'on' if graphs else 'off'}" in engine.loaded.cache.description
    settle = engine.settle_ahead if graphs else engine.settle
    engine.setup._pool.fill_(torch.nan)  # a page that is read before it is written would show
    prompts = [tiny.random_tokens(64, 9) + tiny.random_tokens(tail, tail) for tail in (3, 30, 90)]
    expected = [tiny.plain_greedy(folders[name], prompt, 12) for prompt in prompts]
    assert answer(engine, prompts, settle)[0] == expected

    short = tiny.random_tokens(45, 1)
    (cold,), _ = answer(engine, [short], settle)
    next_turn = short + cold + [5]
    (again, turn), cached = answer(engine, [short, next_turn], settle)
    assert (again, turn) == (cold, tiny.plain_greedy(folders[name], next_turn, 12))
    assert cached[0] >= 40 and cached[1] >= 56


def test_the_start_up_check_finds_a_graph_that_writes_to_another_groups_page(folders, tmp_path, monkeypatch, caplog):
    def load_one_place(inputs, token_ids, spans, load=TokenInputs.load):
        load(inputs, token_ids, [span._replace(slots=[slot % 16 for slot in span.slots]) for span in spans])

    as_on_cuda(monkeypatch)
    monkeypatch.setattr(TokenInputs, "load", load_one_place)
    assert "CUDA graphs: off" in RealEngine(folders["gemma"], tmp_path, 128, max_running=2).loaded.cache.description
    assert "differs from an eager step" in caplog.text


def test_the_same_memory_holds_several_times_the_tokens(folders, tmp_path):
    cache = RealEngine(folders["gemma"], tmp_path, device_tokens=160).loaded.cache
    assert (cache.groups, cache.device_blocks) == ((window(20, BLOCK),) * 2, 60)
    assert cache.device_tokens == (60 - 2 * 5) * BLOCK


@pytest.mark.parametrize("name", ["mistral", "qwen"])
def test_models_that_earlier_releases_stored_keep_every_layer_in_one_page(folders, name, tmp_path):
    engine = RealEngine(folders[name], tmp_path)
    cache, layout = engine.loaded.cache, engine.setup._model.layout
    assert (cache.groups, layout.layers, cache.block_bytes) == ((), 2, layout.block_bytes)
    assert cache.namespace == layout.namespace(cache.fingerprint)
