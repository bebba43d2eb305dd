"""A vLLM that serves with a draft, behind a router."""

import contextlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvtier.runtime.addresses import free_port
from kvtier.runtime.datadir import secret_file
from tests import tiny
from tests.e2e.running import server, tiers, write_tenants
from tests.with_vllm.serving import BLOCK, vllm_worker, wait_for_start
from tests.with_vllm.test_serving_fleet import Fleet

pytestmark = pytest.mark.timeout(1200)


def save_eagle(folder, hidden_size):
    weights = load_file(
        file := tiny.save_model(folder, hidden_size=hidden_size, num_hidden_layers=1) / "model.safetensors"
    )
    layer = {name.removeprefix("model."): value for name, value in weights.items() if ".layers." in name}
    del layer["layers.0.input_layernorm.weight"]
    save_file(layer | {"fc.weight": torch.randn(hidden_size, 2 * hidden_size) / hidden_size}, file)
    return folder


def save_with_mtp(folder, hidden_size):
    """A MiMo, which is a Qwen2 with one more layer for its draft."""
    tiny.save_model(folder, "qwen2", hidden_size=hidden_size)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    weights, last = load_file(file := folder / "model.safetensors"), "model.layers.1."
    draft = {name.removeprefix(last): value.clone() for name, value in weights.items() if name.startswith(last)}
    draft |= {f"{name}_layernorm.weight": torch.ones(hidden_size) for name in ("token", "hidden", "final")}
    draft["input_proj.weight"] = torch.randn(hidden_size, 2 * hidden_size) / hidden_size
    save_file(weights | {f"model.mtp_layers.0.{name}": value for name, value in draft.items()}, file, {"format": "pt"})
    return folder


@contextlib.contextmanager
def behind_a_router(model, folder, vllm_flags):
    ports = {name: free_port("127.0.0.1") for name in ("a", "grpc", "http")}
    router = [
        f"--worker-addresses=127.0.0.1:{ports['a']}",
        f"--grpc-port={ports['grpc']}",
        f"--http-port={ports['http']}",
    ]
    router += [f"--data-dir={folder / 'router'}", f"--worker-token-file={secret_file(folder, 'token')}"]
    router += [f"--tenants={write_tenants(folder / 'tenants.yaml', 'acme')}"]
    with vllm_worker(model, folder, "a", f"--grpc-port={ports['a']}", vllm_flags=vllm_flags) as worker:
        wait_for_start(worker, "serving on")
        with server(folder / "router.log", "router", *router):
            fleet = Fleet(folder=folder, workers={"a": worker}, ports=ports, address=f"127.0.0.1:{ports['grpc']}")
            fleet.wait_until_ready()
            yield fleet


def test_with_eagle_the_router_predicts_a_hit_from_the_host_and_from_disk(served_model, tmp_path):
    prompt = tiny.random_tokens(6 * BLOCK + 9, seed=1)
    draft = f'{{"method": "eagle", "model": "{save_eagle(tmp_path / "eagle", 256)}", "num_speculative_tokens": 2}}'
    flags = [f"--speculative-config={draft}", f"--block-size={BLOCK}"]

    def ask(fleet, tokens):
        answer = fleet.ask(tokens)
        assert answer.token_ids == tiny.plain_greedy(served_model, tokens, 8)
        return tiers(answer), answer.cache.miss_reason

    with behind_a_router(served_model, tmp_path, vllm_flags=flags) as fleet:
        assert ask(fleet, prompt) == ({}, "new_prefix")
        fleet.reset_vllm("a")
        assert ask(fleet, prompt)[0] == {"host": 6 * BLOCK}
        fleet.reset_vllm("a")
        # The draft's KV at the end of the fourth block came from another next token.
        assert ask(fleet, [*prompt[: 4 * BLOCK], prompt[4 * BLOCK] ^ 1, 5, 6])[0] == {"host": 3 * BLOCK}
    with behind_a_router(served_model, tmp_path, vllm_flags=flags) as fleet:
        assert ask(fleet, prompt) == ({"disk": 6 * BLOCK}, None)


def test_with_mtp_a_hit_from_the_host_gives_the_models_own_tokens(tmp_path):
    """Recurrent layers beside a draft need a Triton kernel, which vLLM for CPUs lacks."""
    model, prompt = save_with_mtp(tmp_path / "model", 256), tiny.random_tokens(6 * BLOCK + 9, seed=1)
    flags = ['--speculative-config={"method": "mtp", "num_speculative_tokens": 1}', f"--block-size={BLOCK}"]
    with behind_a_router(model, tmp_path, vllm_flags=flags) as fleet:
        cold = fleet.ask(prompt)
        fleet.reset_vllm("a")
        warm = fleet.ask(prompt)
    assert cold.token_ids == warm.token_ids == tiny.plain_greedy(model, prompt, 8)
    assert (tiers(warm), warm.cache.miss_reason) == ({"host": 6 * BLOCK}, None)
