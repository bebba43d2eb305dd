"""The parts of the vLLM engine that need no vLLM. `tests/with_vllm` has the others."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvtier.core.errors import SetupError
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm import identity
from kvtier_workers.vllm.scheduler.adapters import adapter_digest
from kvtier_workers.vllm.scheduler.layout import GroupLayout, VllmGroup
from kvtier_workers.vllm.scheduler.request import RequestChain
from kvtier_workers.vllm.scheduler.tickets import StandaloneTickets
from kvtier_workers.vllm.worker.arguments import resolve
from tests.e2e.running import kvtier

GOLDEN = Path(__file__).parents[2] / "fixtures" / "format-1" / "vllm.json"


def resolved(words, **settings):
    return resolve(WorkerSettings(engine="vllm", vllm_args=words, **settings))


@pytest.mark.parametrize("model", ["org/model", "--model org/model", "--model=org/model"])
def test_a_command_line_of_vllm_serve_sets_the_workers_settings(model):
    words = f"""{model} -tp 2 --served_model_name chat --block-size=16 --hf-overrides '{{"a_b": 1}}' --max-num-seqs 9"""
    settings = resolved(words)
    assert (settings.model, settings.served_model_name) == ("org/model", "chat")
    assert (settings.block_size, settings.max_running) == (16, 9)
    assert settings.vllm_args == ["-tp", "2", "--hf-overrides", '{"a_b": 1}']
    assert WorkerSettings.model_validate_json(settings.model_dump_json()) == settings


def test_a_setting_may_be_given_on_both_sides_if_they_agree():
    assert resolved("--block-size 16", block_size=16).block_size == 16
    assert [resolved("").max_running, resolved("", max_running=64).max_running] == [256, 64]


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        ("other", {"model": "one"}, "vLLM's --model is 'other', but the worker has 'one'"),
        ("--block-size many", {}, "--block-size: 'many' should be a valid integer"),
        ("--max-num-seqs 0", {}, "--max-num-seqs: '0' should be greater"),
        ("--served-model-name a b", {}, "takes one value in a worker"),
        ("--revision", {}, "--revision: expected at least one argument"),
        ("--dtype half", {"dtype": "float32"}, "--dtype is given both"),
        ("--kv-cache-memory-bytes=1G", {"device_cache": "1GiB"}, "both size its pool"),
        ("--kv_events_config.publisher zmq", {}, "--kv-events-config cannot be used in a worker"),
        ("--ec-transfer-config {}", {}, "a purge could not reach the embeddings"),
        ("--lora-modules a=b", {}, "use --adapters"),
        ("", {"threads": 2}, "--threads is for kvtier's own engine"),
    ],
)
def test_arguments_that_conflict_or_cannot_work_are_refused(words, settings, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        resolved(words, **settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "vllm", "--", "--enforce-eager"], "--engine vllm needs Linux, and vLLM in this Python"),
        (["--engine", "vllm", "--model", "random:tiny"], "--engine vllm needs weight files"),
        (["--", "--enforce-eager"], "'--enforce-eager' would be an argument for vLLM, which needs --engine vllm"),
        (["--engine", "vllm", "--vllm-args", "--x 'open"], "--vllm-args: No closing quotation"),
    ],
)
def test_the_command_says_what_is_missing(tmp_path, arguments, message):
    result = kvtier("worker", "--data-dir", tmp_path, *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and message in result.stderr


def vectors(folder):
    (folder / "adapter_config.json").write_text('{"r": 2}')
    (folder / "adapter_model.safetensors").write_bytes(b"weights")
    options = {"model": {"rope": {"theta": 1e4}, "labels": {0: "a"}, "_name_or_path": "/any"}, "length": None}
    fingerprint = identity.fingerprint([bytes(range(32))], {"preprocessor_config.json": b"{}"}, options)
    image = SimpleNamespace(mm_hash="ab" * 32, mm_position=SimpleNamespace(offset=5, length=4))
    plain = {"lora_request": None, "prompt_embeds": None, "resumable": False, "num_preemptions": 0, "request_id": ""}
    request = SimpleNamespace(all_token_ids=range(16), num_tokens=16, cache_salt="acme", mm_features=[image], **plain)
    layout = GroupLayout(4, 4, (VllmGroup(0, "full", 4),))
    keys = RequestChain(request, StandaloneTickets(fingerprint, 4, None).take(request), layout, print).keys
    return {
        "fingerprint": fingerprint.hex(),
        "namespace": identity.namespace(fingerprint, "0.36.0", ["first", "second"]).hex(),
        "adapter": adapter_digest(folder, SimpleNamespace(max_loras=4, lora_dtype=torch.float16)).hex(),
        "keys": [key.hex() for key in keys],
    }


def test_keys_match_the_golden_vectors(tmp_path):
    assert vectors(tmp_path) == json.loads(GOLDEN.read_text())


@pytest.mark.parametrize(
    ("others", "longest"),
    [
        ([], 400),
        ([VllmGroup(1, "full", 4)], 200),
        ([VllmGroup(1, "window", 4, 7, most_slots=10), VllmGroup(2, "state", 4, most_slots=2)], 352),
    ],
)
def test_the_longest_request_leaves_room_for_its_pages_in_every_group(others, longest):
    assert GroupLayout(4, 4, (VllmGroup(0, "full", 4), *others)).longest_tokens(100) == longest
