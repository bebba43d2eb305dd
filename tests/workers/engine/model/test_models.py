import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvtier.core.errors import SetupError
from kvtier_workers import checkpoint
from kvtier_workers.attention.batch import KvLayout, Span
from kvtier_workers.attention.choice import choose_backend
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.engine import architectures
from kvtier_workers.engine.model.loading import load_model
from kvtier_workers.engine.runner import ModelRunner
from kvtier_workers.model_support import MODEL_TYPES
from tests import tiny
from tests.model_files import update_json

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, sizes that fill no vector": ("llama", {"hidden_size": 44, "intermediate_size": 37, "head_dim": 12}),
    "llama 3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "qwen2": ("qwen2", {}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": {"rope_theta": 1e4, **YARN}}),
    "qwen2, a window in one layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral": ("mistral", {}),
    "mistral, a window": ("mistral", {"sliding_window": 13}),
    "gemma 3": ("gemma3_text", {}),
    "gpt-oss": ("gpt_oss", {}),
    "mixtral": ("mixtral", {}),
    "qwen3 moe, one dense layer": ("qwen3_moe", {"head_dim": 32, "mlp_only_layers": [0]}),
    "phi 3, partial rotary, a window": ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 13}),
    "phi 2": ("phi", {"partial_rotary_factor": 0.4, "hidden_size": 80}),
    "gpt2": ("gpt2", {}),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


def load(folder, dtype=torch.float32, **options):
    return load_model(folder, dtype, torch.device("cpu"), 8, folder / "digests", **options)


def edited(source, tmp_path, **options):
    folder = shutil.copytree(source, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | options))
    return folder


@pytest.mark.parametrize("compiler", [True, False], ids=["compiled kernels", "no compiler"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers_in_chunks_and_in_a_flat_batch(name, compiler, tmp_path, monkeypatch):
    if not compiler:
        monkeypatch.setattr("kvtier_workers.engine.cpu.weights.compiled_kernels", lambda: None)
    model_type, options = MODELS[name]
    weights = load_file(file := tiny.save_model(tmp_path, model_type, **options) / "model.safetensors")
    norms = {key: torch.rand_like(value) + 0.5 for key, value in weights.items() if key.endswith("norm.weight")}
    save_file({key: value.clone() for key, value in (weights | norms).items()}, file, {"format": "pt"})
    model = load(tmp_path)
    backend = choose_backend(model.layout, model.heads, torch.device("cpu")) if compiler else gathered_attention
    pools = torch.full((2, 50, *model.layout.block_shape), torch.nan)
    runner, plain_runner = (ModelRunner(model, pool, backend) for pool in pools)
    plain_runner._cpu_pass = None  # which leaves transformers' own pass
    texts = [tiny.random_tokens(200, seed) for seed in range(2)]
    expected = [tiny.plain_logits(tmp_path, tokens) for tokens in texts]
    tables = torch.randperm(50).view(2, 25).tolist()
    for step in [((0, 70), (0, 5)), ((70, 71), (5, 100)), ((71, 199), (100, 120)), ((199, 200), (120, 121))]:
        tokens = [token for text, (a, b) in zip(texts, step, strict=True) for token in text[a:b]]
        spans = [Span(a, b, table) for (a, b), table in zip(step, tables, strict=True)]
        wanted = torch.cat([logits[a:b] for logits, (a, b) in zip(expected, step, strict=True)])
        rows = list(range(len(tokens)))
        for each in (runner, plain_runner):
            torch.testing.assert_close(each.logits(tokens, spans, rows), wanted, atol=1e-4, rtol=0)
        ends = [step[0][1] - step[0][0] - 1, len(tokens) - 1]
        torch.testing.assert_close(runner.logits(tokens, spans, ends), wanted[ends], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "gemma2"}, "type is 'gemma2'; the supported types are llama"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE scaling is 'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"hidden_size": "wide"}, "cannot load the model's config"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tiny_model, tmp_path, options, cause):
    with pytest.raises(SetupError, match=cause):
        load(edited(tiny_model, tmp_path, **options))


@pytest.mark.parametrize(
    ("scaling", "context_tokens"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}, 192),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"type": "yarn", "factor": 1.5}, 96),
        ({"type": "linear", "factor": 2.0}, 128),
        ({"rope_type": "llama3", **LLAMA3, "original_max_position_embeddings": 32}, 64),
    ],
)
def test_rope_scaling_sets_the_context_and_logits_match_transformers_to_its_end(tmp_path, scaling, context_tokens):
    folder = tiny.save_model(tmp_path, "qwen2", max_position_embeddings=64)
    update_json(folder / "config.json", rope_parameters=None, rope_theta=1e4, rope_scaling=scaling)
    model = load(folder)
    assert model.context_tokens == context_tokens
    tokens, blocks = tiny.random_tokens(context_tokens, 0), context_tokens // 8
    backend = choose_backend(model.layout, model.heads, torch.device("cpu"))
    runner = ModelRunner(model, torch.zeros(blocks, *model.layout.block_shape), backend)
    logits = runner.logits(tokens, [Span(0, context_tokens, list(range(blocks)))], list(range(context_tokens)))
    torch.testing.assert_close(logits, tiny.plain_logits(folder, tokens), atol=1e-4, rtol=0)


def test_end_tokens_come_from_both_configs_and_the_tokenizer(tiny_model, tmp_path):
    folder = edited(tiny_model, tmp_path, eos_token_id=5)
    update_json(folder / "generation_config.json", eos_token_id=[6, 7], max_new_tokens=0, top_k=-1)
    model = load(folder)
    assert (model.eos_token_ids, model.sampling_defaults) == ({5, 6, 7, tiny.EOS}, {"top_k": 0})


def test_an_option_outside_the_allow_list_is_refused():
    with pytest.raises(SetupError, match="add_cross_attention"):
        architectures.effective_config(transformers.GPT2Config(add_cross_attention=True))


def test_the_fingerprint_follows_content_config_and_dtype_but_not_the_path(tiny_model, tmp_path):
    original = load(tiny_model).fingerprint
    folder = edited(tiny_model, tmp_path / "a", use_cache=False, transformers_version="4.0.0")
    assert load(folder).fingerprint == original
    assert load(folder, torch.bfloat16).fingerprint != original
    assert load(edited(tiny_model, tmp_path / "b", rms_norm_eps=0.01)).fingerprint != original
    file = folder / "model.safetensors"
    before, weights = file.stat(), load_file(file)
    save_file({name: tensor + 1 for name, tensor in weights.items()}, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(folder).fingerprint != original


def test_unchanged_weights_are_not_hashed_twice(tiny_model, tmp_path, monkeypatch):
    files = checkpoint.weight_files(tiny_model)
    first = checkpoint.weight_digests(files, tmp_path / "memo")
    monkeypatch.delattr(checkpoint, "_digest")
    assert checkpoint.weight_digests(files, tmp_path / "memo") == first


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_fingerprints_and_namespaces_equal_the_golden_vectors(model_type, request):
    golden = json.loads((request.config.rootpath / "tests/fixtures/format-1/models.json").read_text())[model_type]
    options = architectures.effective_config(
        architectures.served_config(transformers.AutoConfig.for_model(model_type, **golden["config"]))
    )
    fingerprint = architectures.fingerprint([bytes(range(32))], options, "bfloat16")
    assert fingerprint.hex() == golden["fingerprint"]
    assert KvLayout(2, 2, 32, 64, torch.bfloat16).namespace(fingerprint).hex() == golden["namespace"]


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "no model.safetensors"),
        ("tokenizer.json", "no tokenizer"),
    ],
)
def test_a_missing_file_is_named(tiny_model, tmp_path, missing, cause):
    (edited(tiny_model, tmp_path) / missing).unlink()
    with pytest.raises(SetupError, match=cause):
        load(checkpoint.find_model(str(tmp_path / "copy")))
