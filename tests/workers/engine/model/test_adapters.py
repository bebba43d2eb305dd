import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvtier.core.errors import SetupError
from kvtier.core.sampling import Sampling
from kvtier_tools.cli.options import read_settings
from kvtier_workers.attention.batch import Span
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.checkpoint import find_adapter
from kvtier_workers.engine.model.loading import load_model
from kvtier_workers.engine.runner import ModelRunner
from kvtier_workers.settings import WorkerSettings
from tests import tiny
from tests.adapters import peft_greedy, peft_logits, save_adapter
from tests.workers.real_engine import RealEngine

Q = "base_model.model.model.layers.0.self_attn.q_proj"
PATTERNS = {"rank_pattern": {"k_proj": 2, r"1\.mlp.*": 6}, "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 3}}
CASES = {
    "llama, patterns": ("llama", {}, PATTERNS),
    "llama, rslora on a part of fused layers": (
        "llama",
        {},
        {"use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
    ),
    "llama, output layer": ("llama", {}, {"target_modules": ["lm_head", "o_proj"]}),
    "llama, tied output layer": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
    "qwen2, one layer": ("qwen2", {}, {"target_modules": ["q_proj"], "layers_to_transform": 0}),
    "qwen3, expressions": ("qwen3", {"head_dim": 32}, {"target_modules": ".*_proj", "exclude_modules": ["k_proj"]}),
    "gpt2": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
}


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return save_adapter(tiny_model, tmp_path_factory.mktemp("adapter"))


def load(model_folder, dtype=torch.float32, **sources):
    folders = {name: find_adapter(name, str(source)) for name, source in sources.items()}
    return load_model(model_folder, dtype, torch.device("cpu"), 8, model_folder / "digests", folders)


def runner_of(model):
    return ModelRunner(model, torch.zeros(32, *model.layout.block_shape, dtype=model.layout.dtype), gathered_attention)


def edited(source, folder, tensors=None, **options):
    shutil.copytree(source, folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    save_file({key: t for key, t in (load_file(weights) | (tensors or {})).items() if t is not None}, weights)
    return folder


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "plain layers"])
@pytest.mark.parametrize("name", CASES)
def test_logits_match_peft_in_a_batch_that_mixes_adapters_and_the_base(name, packed, tmp_path, monkeypatch):
    if not packed:
        monkeypatch.setattr("kvtier_workers.engine.model.loading.prepare_for_cpu", lambda network: None)
    model_type, model_options, options = CASES[name]
    base = tiny.save_model(tmp_path / "base", model_type, **model_options)
    folders = {"a": save_adapter(base, tmp_path / "a", 1, **options), "b": save_adapter(base, tmp_path / "b", 2)}
    model, users = load(base, **folders), ["a", None, "b", "a"]
    runner = runner_of(model)
    texts = [tiny.random_tokens(30, seed) for seed in range(4)]
    expected = [
        peft_logits(base, folders[user], text) if user else tiny.plain_logits(base, text)
        for user, text in zip(users, texts, strict=True)
    ]
    assert (expected[0] - tiny.plain_logits(base, texts[0])).abs().max() > 0.1
    digests = [model.adapters[user].digest if user else b"" for user in users]
    for start, end in [(0, 20), (20, 21), (21, 30)]:
        tokens = [token for text in texts for token in text[start:end]]
        spans = [Span(start, end, list(range(4 * i, 4 * i + 4))) for i in range(4)]
        rows = list(range(0, len(tokens), 3))
        wanted = torch.cat([logits[start:end] for logits in expected])[rows]
        torch.testing.assert_close(runner.logits(tokens, spans, rows, digests), wanted, atol=3e-4, rtol=0)
    assert not any(module._forward_hooks for module in model.network.modules())


def test_an_adapter_runs_in_bfloat16_under_the_same_digest(tiny_model, adapter):
    model, text = load(tiny_model, torch.bfloat16, a=adapter), tiny.random_tokens(8, 0)
    digest = model.adapters["a"].digest
    logits = runner_of(model).logits(text, [Span(0, 8, [0])], list(range(8)), [digest])
    assert (logits - peft_logits(tiny_model, adapter, text)).abs().mean() < 0.05
    assert digest == load(tiny_model, a=adapter).adapters["a"].digest


def test_the_engine_answers_one_prompt_as_each_adapter_does_despite_preemption(tiny_model, adapter, tmp_path):
    other = save_adapter(tiny_model, tmp_path / "other", seed=1)
    rig = RealEngine(tiny_model, tmp_path, 112, adapters=f"a={adapter},b={other}")
    prompt = tiny.random_tokens(30, 0)
    requests = [rig.submit(prompt, Sampling(30, ignore_eos=True), name) for name in ("a", None, "b")]
    rig.settle()
    a, b = (peft_greedy(tiny_model, folder, prompt, 30) for folder in (adapter, other))
    base = tiny.plain_greedy(tiny_model, prompt, 30)
    assert [rig.answers[request] for request in requests] == [a, base, b]
    assert a != base != b != a
    assert rig.engine.scheduler.preemptions


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias to 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights to 'pissa"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"next_years_option": 3}, "next_years_option"),
        ({"r": 5}, r"shape \(4, 96\), where this model and its config need \(5, 96\)"),
        ({"r": "4"}, "rank '4'"),
        ({"lora_alpha": None}, "lora_alpha None"),
        ({"rank_pattern": {"(": 2}}, "unterminated"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens; only linear layers"),
        ({"target_modules": ["q_proj"]}, "down_proj.lora_A.weight', which matches no targeted layer"),
        ({"tensors": {f"{Q}.lora_B.weight": None}}, "lack .*q_proj.lora_B"),
        ({"tensors": {f"{Q}.lora_B.bias": torch.ones(64)}}, "lora_B.bias"),
        ({"tensors": {f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}}, "not finite"),
        ({"tensors": {f"{Q}.lora_A.weight": torch.ones(4, 64, dtype=torch.int8)}}, "quantized"),
        ({"tensors": {"base_model.model.lm_head.weight": torch.ones(300, 64)}}, "replace the base model's"),
    ],
)
def test_an_adapter_that_would_be_computed_wrongly_is_refused_in_a_line(tiny_model, adapter, tmp_path, changes, cause):
    with pytest.raises(SetupError, match=f"^cannot use the adapter 'sql' in .*{cause}") as refusal:
        load(tiny_model, sql=edited(adapter, tmp_path / "copy", **changes))
    assert "\n" not in str(refusal.value)


def test_broken_pickled_and_missing_files_are_refused(tiny_model, adapter, tmp_path):
    weights = edited(adapter, tmp_path / "copy") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(SetupError, match="cannot use the adapter 'a'"):
        load(tiny_model, a=weights.parent)
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(SetupError, match="pickled weights are never loaded"):
        load(tiny_model, a=weights.parent)
    with pytest.raises(SetupError, match=r"no adapter_config\.json"):
        load(tiny_model, a=tmp_path)
    with pytest.raises(SetupError, match="is not a folder"):
        load(tiny_model, a="./absent")


def test_the_digest_follows_weights_and_scales_but_not_the_path_or_harmless_options(tiny_model, adapter, tmp_path):
    variants = {
        "same": {"lora_dropout": 0.5, "peft_version": "9", "lora_alpha": 8.0, "next_years_option": None},
        "alpha": {"lora_alpha": 9},
        "rslora": {"use_rslora": True},
        "pattern": {"alpha_pattern": {"q_proj": 1}},
        "weights": {"tensors": {f"{Q}.lora_A.weight": torch.ones(4, 64)}},
    }
    folders = {name: edited(adapter, tmp_path / name, **changes) for name, changes in variants.items()}
    digests = {name: loaded.digest for name, loaded in load(tiny_model, original=adapter, **folders).adapters.items()}
    assert digests.pop("same") == digests["original"]
    assert len(set(digests.values())) == len(digests)


def test_the_digest_equals_the_golden_vector(tiny_model, tmp_path, request):
    golden = json.loads((request.config.rootpath / "tests/fixtures/format-1/adapters.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(golden["config"]))
    tensors = {key: torch.arange(a * b).view(a, b) / 64 for key, (a, b) in golden["shapes"].items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert load(tiny_model, a=tmp_path).adapters["a"].digest.hex() == golden["digest"]


def test_adapters_in_a_yaml_file_survive_being_passed_on_as_a_flag_and_as_json(tmp_path):
    (tmp_path / "config.yaml").write_text("adapters:\n  sql: /a b/lr=3\n  acme/chat: acme/chat-lora\n")
    settings = read_settings(WorkerSettings, tmp_path / "config.yaml", {})
    assert settings.adapters == {"sql": "/a b/lr=3", "acme/chat": "acme/chat-lora"}
    flags = {key: str(value) for key, value in settings.model_dump(mode="json", exclude_defaults=True).items()}
    assert read_settings(WorkerSettings, None, flags) == settings
    for each in (settings, WorkerSettings()):
        assert WorkerSettings.model_validate_json(each.model_dump_json()).adapters == each.adapters


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"adapters": "/folder"}, "write NAME=FOLDER"),
        ({"adapters": "=/folder"}, "name '' must be"),
        ({"adapters": "a=x,a=y"}, "appears twice"),
        ({"adapters": {"a": "x,y"}}, "has a comma"),
        ({"adapters": ["a=x"]}, "or a mapping"),
        ({"adapters": "m=x", "model": "m"}, "base model's name"),
        ({"adapters": "m=x", "served_model_name": "m"}, "base model's name"),
    ],
)
def test_a_bad_adapters_setting_is_named(flags, cause):
    with pytest.raises(SetupError, match=f"^--adapters: .*{cause}"):
        read_settings(WorkerSettings, None, flags)
