"""A vLLM that serves with a draft, behind a router."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvtier.runtime.addresses import free_port
from kvtier.runtime.datadir import secret_file
from tests import tiny
from tests.e2e.running import server, tiers, write_tenants
from tests.with_vllm.serving import BLOCK, vllm_worker, wait_for_start
from tests.with_vllm.test_serving_fleet import Fleet
from tests.with_vllm.test_serving_hybrids import MODELS, POOL_BYTES, SHAPE

pytestmark = pytest.mark.timeout(1200)


def save_eagle(folder, hidden_size):
    weights = load_file(
        file := tiny.save_model(folder, hidden_size=hidden_size, num_hidden_layers=1) / "model.safetensors"
    )
    layer = {name.removeprefix("model."): value for name, value in weights.items() if ".layers." in name}
    del layer["layers.0.input_layernorm.weight"]
    save_file(layer | {"fc.weight": torch.randn(hidden_size, 2 * hidden_size) / hidden_size}, file)
    return folder


def save_with_mtp(folder):
    """A Qwen3-Next, whose draft is a copy of its layer with full attention."""
    tiny.save_model(folder, "qwen3_next", **SHAPE | MODELS["qwen3_next"][-1])
    weights, size = load_file(file := folder / "model.safetensors"), SHAPE["hidden_size"]
    last = f"model.layers.{SHAPE['num_hidden_layers'] - 1}."
    draft = {name.replace(last, "mtp.layers.0."): value.clone() for name, value in weights.items() if last in name}
    draft |= {
        f"mtp.{name}.weight": torch.zeros(size) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    save_file(weights | draft | {"mtp.fc.weight": torch.randn(size, 2 * size) / size}, file, {"format": "pt"})
    return folder


@contextlib.contextmanager
def behind_a_router(model, folder, *flags, vllm_flags):
    ports = {name: free_port("127.0.0.1") for name in ("a", "grpc", "http")}
    router = [
        f"--worker-addresses=127.0.0.1:{ports['a']}",
        f"--grpc-port={ports['grpc']}",
        f"--http-port={ports['http']}",
    ]
    router += [f"--data-dir={folder / 'router'}", f"--worker-token-file={secret_file(folder, 'token')}"]
    router += [f"--tenants={write_tenants(folder / 'tenants.yaml', 'acme')}"]
    with vllm_worker(model, folder, "a", f"--grpc-port={ports['a']}", *flags, vllm_flags=vllm_flags) as worker:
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


def test_a_recurrent_model_with_mtp_resumes_from_the_host_with_the_tokens_of_a_miss(tmp_path):
    model, flags = save_with_mtp(tmp_path / "model"), [f"--device-cache={POOL_BYTES}", "--host-cache=64MiB"]
    vllm_flags = ["--dtype=bfloat16", '--speculative-config={"method": "mtp", "num_speculative_tokens": 1}']
    with behind_a_router(model, tmp_path, *flags, vllm_flags=vllm_flags) as fleet:
        with fleet.direct("a") as worker:
            block = worker.hello.model.block_size
        cold = fleet.ask(prompt := tiny.random_tokens(3 * block + 9, seed=1))
        fleet.reset_vllm("a")
        warm = fleet.ask(prompt)
        assert (warm.token_ids, tiers(warm), warm.cache.miss_reason) == (cold.token_ids, {"host": 3 * block}, None)
