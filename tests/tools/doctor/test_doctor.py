import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from typer.testing import CliRunner

from kvtier.core.costs import Speeds
from kvtier.core.errors import SetupError
from kvtier.runtime.datadir import locked
from kvtier_tools.cli.main import app
from kvtier_tools.doctor import examination
from kvtier_tools.doctor.compute import estimate_compute, fit_prefill
from kvtier_tools.probes.profile import Compute, TierSpeeds, load_s, pays_from_tokens
from kvtier_tools.probes.shapes import find_cached_model, find_shape
from kvtier_tools.simulator.hardware import read_profile
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.engine.copiers import CpuCopier
from tests import tiny
from tests.waiting import wait_for


@pytest.fixture(autouse=True)
def _few_blocks(monkeypatch):
    monkeypatch.setattr(examination, "_MOVED_BLOCKS", (4, 16))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def config_only(tiny_model, tmp_path_factory):
    return Path(shutil.copy(tiny_model / "config.json", tmp_path_factory.mktemp("config"))).parent


def doctor(*flags):
    return CliRunner().invoke(app, ["doctor", *map(str, flags)])


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def test_a_config_is_enough_for_a_whole_profile_and_a_cache_in_use_is_left_alone(config_only, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk" / "format.json").write_text("not ours")
    children = set(psutil.Process().children())
    with locked(tmp_path):
        result = doctor("--model", config_only, "--device", "cpu", "--data-dir", tmp_path, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert statuses(report) == dict.fromkeys(["device", "attention", "host tier", "disk tier"], "ok") | {
        "pinning": "skipped"
    }
    assert report["model"]["token_bytes"] == 2 * 2 * 2 * 16 * 4
    assert report["compute"]["prefill_token_s"] > 0
    assert min(*report["host"].values(), *report["disk"].values()) > 0
    assert set(report["pays_from_tokens"]) == {"host", "disk"}
    assert "GPU" in report["notes"][0]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["disk", "format.json", "lock"]
    assert (tmp_path / "disk" / "format.json").read_text() == "not ours"
    assert set(psutil.Process().children()) <= children


def test_the_table_labels_estimates_and_a_missing_data_folder_is_not_made(config_only, tmp_path):
    result = doctor("--model", config_only, "--device", "cpu", "--dtype", "bf16", "--data-dir", tmp_path / "a" / "b")
    assert result.exit_code == 0
    for words in ("in bfloat16", "prefill, estimated", "disk write", "pays from"):
        assert words in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_wrong_kernel_and_a_wrong_copy_both_fail_and_the_rest_is_reported(config_only, tmp_path, monkeypatch):
    def doubled_attention(*step):
        attend = gathered_attention(*step)
        return lambda *arguments: 2 * attend(*arguments)

    to_device = CpuCopier.to_device
    monkeypatch.setattr(CpuCopier, "to_device", lambda self, sources, targets: to_device(self, sources[::-1], targets))
    monkeypatch.setattr(examination, "choose_backend", lambda *_, **__: doubled_attention)
    result = doctor("--model", config_only, "--device", "cpu", "--data-dir", tmp_path, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert "failed: attention, host tier" in str(result.exception)
    assert not report["ok"]
    assert report["compute"] and report["host"] is None
    assert not list(tmp_path.iterdir())


def test_a_gpu_that_falls_back_from_its_kernel_fails_with_the_reason():
    layout = find_shape("135m", 32, torch.bfloat16).layout
    with pytest.raises(SetupError, match="no C compiler"):
        examination.check_attention(gathered_attention, "no C compiler", layout, 9, torch.device("cuda"))


def test_an_interrupted_run_leaves_no_file(config_only, tmp_path):
    command = [sys.executable, "-m", "kvtier_tools", "doctor", "--model", config_only, "--data-dir", tmp_path]
    with subprocess.Popen([*command, "--device", "cpu"], stderr=subprocess.PIPE, text=True) as process:
        assert "checking: disk tier\n" in process.stderr
        wait_for(lambda: any("data.mdb" in files for _, _, files in os.walk(tmp_path)))
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "./missing"], "is not a folder"),
        (["--model", "{tmp}"], "has no config.json"),
        (["--model", "{tmp}/broken"], "cannot read the config"),
        (["--model", "{tmp}/bert"], "the supported types are"),
        (["--dtype", "int8"], "--dtype"),
        (["--block-size", "0"], "--block-size"),
        (["--device", "cuda:99"], "CUDA devices"),
        (["--disk-dirs", "{tmp},{tmp}/bert/config.json/below"], "is not a folder"),
    ],
)
def test_bad_input_is_refused_before_any_check(flags, words, tmp_path):
    for name, config in (("broken", "{"), ("bert", '{"model_type": "bert"}')):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(config)
    result = doctor("--data-dir", tmp_path, *(flag.format(tmp=tmp_path) for flag in flags))
    assert isinstance(result.exception, SetupError)
    assert words in str(result.exception)
    assert not result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bert", "broken"]


def test_a_full_disk_is_refused_before_any_check(config_only, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    result = doctor("--model", config_only, "--data-dir", tmp_path)
    assert f"in {tmp_path}, which has 1 KiB free" in str(result.exception)
    assert not result.output


@pytest.mark.parametrize(("name", "token_bytes", "weights"), [("135m", 23_040, 106e6), ("8B", 131_072, 6.98e9)])
def test_the_built_in_shapes_are_those_of_the_real_models(name, token_bytes, weights):
    shape = find_shape(name, 32, torch.bfloat16)
    assert shape.token_bytes == token_bytes
    assert shape.layer_weights * shape.layout.layers == pytest.approx(weights, rel=0.01)


def test_a_token_costs_only_the_experts_that_it_meets(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')  # the defaults are those of Mixtral-8x7B
    shape = find_shape(str(tmp_path), 32, torch.bfloat16)
    assert (32 * shape.layer_weights, 32 * shape.stored_layer_weights) == pytest.approx((12.6e9, 46.4e9), rel=0.01)


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "qwen2", "qwen3", "gpt_oss", "phi3"])
def test_other_architectures_are_estimated_too(model_type, tmp_path):
    shape = find_shape(str(tiny.save_model(tmp_path, model_type)), 24, torch.float32)
    compute = estimate_compute(shape, torch.device("cpu"), gathered_attention)
    assert compute.sampled_layers == 2
    assert min(compute.prefill_token_s, compute.decode_step_s) > 0


def test_two_steps_give_back_the_costs_that_made_them():
    speeds = Speeds(prefill_token_s=3e-3, attention_pair_s=7e-7)
    costs = fit_prefill(256, 4096, speeds.prefill_s(0, 256), speeds.prefill_s(4096, 4352))
    assert costs == pytest.approx((3e-3, 7e-7))
    assert fit_prefill(256, 4096, 1.0, 0.9)[1] == 0
    assert fit_prefill(256, 256, 1.0, 100.0)[0] > 0


@pytest.mark.parametrize(
    ("latency_s", "bytes_per_s", "pair_s", "expected"),
    [
        (0.0, 1e9, 0.0, 32),
        (0.1, 1e9, 0.0, 128),  # 0.1 s / (1 ms - 0.1 ms) is 112 tokens
        (0.0, 5e7, 0.0, None),
        (0.0, 5e7, 1e-6, 2016),  # attention makes up the missing 1 ms a token at 2,000
    ],
)
def test_a_tier_pays_once_the_saved_prefill_outweighs_its_load(latency_s, bytes_per_s, pair_s, expected):
    compute = Compute(1, 1e-3, pair_s, 0, 0, 0, 0)
    assert pays_from_tokens(compute, [TierSpeeds(latency_s, bytes_per_s, 0, 0, 0)], 100_000, 32, 8192) == expected


def test_a_load_from_disk_pays_both_latencies_and_the_slower_link():
    assert load_s([TierSpeeds(1, 100, 0, 0, 0), TierSpeeds(2, 10, 0, 0, 0)], 50) == 8


@pytest.mark.gpu
def test_every_check_passes_on_a_gpu(tmp_path):
    result = doctor("--device", "cuda", "--data-dir", tmp_path, "--json")
    report = json.loads(result.stdout)
    assert statuses(report) == dict.fromkeys(["device", "attention", "pinning", "host tier", "disk tier"], "ok")
    assert report["model"]["name"] == "8b"
    assert set(report["pays_from_tokens"]) == {"host", "disk"}


def test_a_random_model_is_named_as_for_a_worker():
    assert find_shape("random:8b", 32, torch.bfloat16).layout == find_shape("8b", 32, torch.bfloat16).layout
    with pytest.raises(SetupError, match="is not one of random:tiny"):
        find_shape("random:70b", 32, torch.bfloat16)


def test_a_recurrent_model_has_its_tiers_checked_at_vllms_block_size(tmp_path):
    transformers.AutoConfig.for_model("qwen3_next", num_hidden_layers=4).save_pretrained(tmp_path / "model")
    result = doctor("--model", tmp_path / "model", "--device", "cpu", "--dtype", "bf16", "--data-dir", tmp_path)
    assert result.exit_code == 0
    assert "2 KiB of KV a token, 3.141 MiB for a snapshot (full=1,state:536=3, in blocks of 544)" in result.stdout
    assert "only vLLM runs this model" in result.stdout and "after a restart" in result.stdout


@pytest.mark.parametrize(
    ("config", "mix", "token_bytes"),
    [
        ({"model_type": "qwen3_moe", "quantization_config": {"quant_method": "fp8"}}, "full=24", 24 * 1024),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "full=18,window:128=18", 73728),
        ({"model_type": "mistral", "quantization_config": {"quant_method": "awq"}}, "window:4096=32", 128 * 1024),
        ({"model_type": "gpt_neox", "architectures": ["GPTNeoXForCausalLM"]}, "full=44", 44 * 24 * 1024),
        ({"model_type": "llama4"}, "full=48", 48 * 4096),
    ],
)
def test_the_tiers_are_sized_for_any_decoder_that_only_vllm_runs(config, mix, token_bytes, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = find_cached_model(str(tmp_path), 32, torch.bfloat16)
    assert (model.shape, str(model.mix), model.token_bytes) == (None, mix, token_bytes)
    assert model.page.block_bytes == 32 * token_bytes * model.mix.page_share(32)


def test_a_profile_tells_the_simulator_of_windows_and_a_long_hit_loads_only_the_last(tmp_path):
    model = tiny.save_model(tmp_path / "model", "gemma3_text")
    result = doctor("--model", model, "--device", "cpu", "--data-dir", tmp_path, "--json")
    (tmp_path / "profile.json").write_text(result.stdout)
    hardware = read_profile(tmp_path / "profile.json")
    assert (str(hardware.layers), hardware.token_bytes) == ("full=1,window:20=2", 3 * 2 * 2 * 32 * 4)
    assert [hardware.layers.hit_share(tokens) for tokens in (20, 200)] == [1, 0.4]


def test_a_profile_without_compute_names_the_layers_to_simulate_instead(tmp_path):
    link = {"latency_s": 0, "read_bytes_per_s": 1e9, "write_bytes_per_s": 1e9}
    model = {"token_bytes": 1, "layer_mix": "full=1,state:536=3"}
    (path := tmp_path / "profile.json").write_text(
        json.dumps({"model": model, "compute": None, "host": link, "disk": link})
    )
    with pytest.raises(SetupError, match="give --layers 'full=1,state:536=3'"):
        read_profile(path)
