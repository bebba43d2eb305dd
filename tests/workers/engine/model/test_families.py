"""Gemma 3, gpt-oss, Phi and mixtures of experts, as their checkpoints come, through the real engine."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvtier.core.errors import SetupError
from kvtier.core.sampling import Sampling
from kvtier_workers.engine import architectures
from tests import adapters, tiny
from tests.model_files import update_json
from tests.workers.engine.model.test_models import load
from tests.workers.real_engine import BLOCK, RealEngine

GREEDY = Sampling(max_tokens=6, temperature=0, ignore_eos=True)
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5], "long_factor": [1, 2, 4, 8, 16, 32]}


def save(folder, name):
    if name.startswith("multimodal"):
        return tiny.save_multimodal_gemma(folder, original_names=name == "multimodal")
    return tiny.save_model(folder, name)


def answers(engine, prompts, adapter=None):
    ids = [engine.submit(prompt, GREEDY, adapter) for prompt in prompts]
    engine.settle()
    return [engine.answers[i] for i in ids]


@pytest.mark.parametrize(
    "name", ["gemma3_text", "multimodal", "multimodal, renamed", "gpt_oss", "phi3", "phi", "mixtral", "qwen3_moe"]
)
def test_misses_and_hits_give_transformers_tokens_in_batches_and_past_the_window(name, tmp_path):
    folder = save(tmp_path / "model", name)
    engine, shared = RealEngine(folder, tmp_path), tiny.random_tokens(48, 0)
    prompts = [shared + tiny.random_tokens(tail, tail) for tail in (3, 30)] + [tiny.random_tokens(5, 1)]
    expected = [tiny.plain_greedy(folder, prompt, 6) for prompt in prompts]
    assert answers(engine, prompts) == expected
    again = [engine.submit(prompt, GREEDY) for prompt in prompts[:2]]
    computed = 0
    while batch := engine.plan():
        computed += sum(work.end - work.start for work in batch)
        engine.engine.complete(batch, engine.setup.runner.run(batch), 0.0, 0.001)
        engine.collect()
    assert [engine.answers[i] for i in again] == expected[:2]
    assert computed <= 2 * (BLOCK + GREEDY.max_tokens)


@pytest.fixture(scope="module")
def phi_128k(tmp_path_factory):
    """With the config's old keys, as Phi-4-mini has them. It was trained on 64 tokens, and stretched to 512."""
    folder = tiny.save_model(tmp_path_factory.mktemp("phi"), "phi3", partial_rotary_factor=0.75)
    options = {"rope_theta": 1e4, "rope_scaling": LONGROPE, "original_max_position_embeddings": 64}
    update_json(folder / "config.json", rope_parameters=None, partial_rotary_factor=0.75, **options)
    return folder


def test_longrope_serves_the_trained_context_with_the_short_factors(phi_128k, tmp_path):
    engine, prompt = RealEngine(phi_128k, tmp_path), tiny.random_tokens(58, 0)
    assert engine.loaded.cache.context_tokens == 64
    assert answers(engine, [prompt]) == [tiny.plain_greedy(phi_128k, prompt, 6)]


def test_in_a_longer_context_a_short_prompts_blocks_are_right_for_a_long_one(phi_128k, tmp_path):
    engine, prompt = RealEngine(phi_128k, tmp_path, context_length=200), tiny.random_tokens(150, 0)
    assert engine.loaded.cache.context_tokens == 200
    first_token = int(tiny.plain_logits(phi_128k, prompt)[39].argmax())  # transformers takes the long factors there
    assert answers(engine, [prompt[:40]])[0][0] == first_token
    assert answers(engine, [prompt]) == [tiny.plain_greedy(phi_128k, prompt, 6)]


def test_the_context_length_changes_keys_only_where_it_changes_longropes_factors(phi_128k, tiny_model, tmp_path):
    def fingerprints(folder):
        return [load(folder, context_length=length).fingerprint for length in (None, 64, 65, 512)]

    default, short, long, longest = fingerprints(phi_128k)
    assert default == short != long == longest
    assert len(set(fingerprints(tiny_model))) == 1
    with pytest.raises(SetupError, match="--context-length is 513, but the model has at most 512 tokens"):
        load(phi_128k, context_length=513)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 168, "sliding_window": 512, "sliding_window_pattern": 2}),
        ("gemma3_text", {"rope_local_base_freq": 5e3, "rope_theta": 5e3, "hidden_activation": "silu"}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gpt_oss", {"sliding_window": 64, "num_experts_per_tok": 2, "layer_types": ["full_attention"] * 36}),
        ("mixtral", {"num_experts_per_tok": 1, "sliding_window": 4096, "num_local_experts": 4}),
        ("qwen3_moe", {"norm_topk_prob": True, "num_experts": 64, "mlp_only_layers": [0], "decoder_sparse_step": 2}),
        ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 2047}),
        ("phi", {"partial_rotary_factor": 0.4, "qk_layernorm": True, "layer_norm_eps": 1e-3}),
    ],
)
def test_each_option_that_shapes_kv_changes_the_fingerprint(model_type, changes):
    def fingerprint(**options):
        config = architectures.served_config(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options)))
        return architectures.fingerprint([], architectures.effective_config(config), "bfloat16")

    assert len({fingerprint(), *(fingerprint(**{name: value}) for name, value in changes.items())}) == len(changes) + 1


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gpt_oss", "swiglu_limit", 5.0),
    ],
)
def test_options_that_we_would_not_apply_are_refused(model_type, name, value):
    with pytest.raises(SetupError, match=name):
        architectures.effective_config(transformers.AutoConfig.for_model(model_type, **{name: value}))


def test_gemma_never_runs_in_float16(tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path / "model", "gemma3_text")
    monkeypatch.setattr("kvtier_workers.engine.hardware.choose_dtype", lambda *_: torch.float16)  # as on an old card
    assert RealEngine(folder, tmp_path).loaded.cache.description.startswith("float32")
    with pytest.raises(SetupError, match="overflow in float16; give --dtype bfloat16 or float32"):
        RealEngine(folder, tmp_path, dtype="float16")


@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss", "phi3", "qwen3_moe"])
def test_bfloat16_stays_near_transformers(name, tmp_path):
    folder = tiny.save_model(tmp_path / "model", name, initializer_range=0.05)
    engine, prompt = RealEngine(folder, tmp_path, dtype="bfloat16"), tiny.random_tokens(50, 0)
    request_id = engine.submit(prompt, Sampling(max_tokens=1, temperature=0, logprobs=0))
    engine.settle()
    sampled = engine.first[request_id].sampled
    expected = tiny.plain_logits(folder, prompt)[-1].log_softmax(0)[sampled.token_id]
    assert sampled.logprob == pytest.approx(float(expected), abs=0.05)


def test_the_cost_of_attention_is_set_against_active_weights_and_leaves_out_short_windows():
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)  # gpt-oss-20b
    with torch.device("meta"):
        weights = architectures.active_weights(transformers.AutoModelForCausalLM.from_config(config))
    assert weights == pytest.approx(3.61e9, rel=0.01)
    assert architectures.pair_cost(config, weights) == pytest.approx(12 * 2 * 64 * 64 / weights, rel=0.01)


@pytest.mark.parametrize("name", ["multimodal", "gpt_oss", "phi3", "qwen3_moe"])
def test_an_adapter_gives_pefts_tokens(name, tmp_path):
    folder, prompt = save(tmp_path / "model", name), tiny.random_tokens(30, 0)
    targets = ["q_proj", "v_proj", "o_proj"] if name in ("gpt_oss", "qwen3_moe") else "all-linear"
    adapter = adapters.save_adapter(folder, tmp_path / "adapter", target_modules=targets)
    engine = RealEngine(folder, tmp_path, adapters={"one": str(adapter)})
    assert answers(engine, [prompt], "one") == [adapters.peft_greedy(folder, adapter, prompt, 6)]
    assert answers(engine, [prompt], "one") != answers(engine, [prompt])


def test_an_adapter_that_changes_experts_is_refused(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "mixtral")
    adapter = adapters.save_adapter(folder, tmp_path / "adapter", target_modules=["q_proj"])
    config = json.loads((adapter / "adapter_config.json").read_text())
    update_json(adapter / "adapter_config.json", target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(SetupError, match=r"target_parameters, to change experts or routers.*merge it"):
        RealEngine(folder, tmp_path, adapters={"one": str(adapter)})
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    older = {"base_model.model.model.layers.0.block_sparse_moe.experts.0.w1.lora_A.weight": torch.ones(4, 64)}
    save_file(older | load_file(file := adapter / "adapter_model.safetensors"), file)
    with pytest.raises(SetupError, match=r"it changes the experts.*merge it"):
        RealEngine(folder, tmp_path, adapters={"one": str(adapter)})
