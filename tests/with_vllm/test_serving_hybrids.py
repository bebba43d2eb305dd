"""Models with windows and recurrent layers in workers whose vLLM serves, against vLLM alone."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import pytest

from kvtier.runtime.datadir import secret_file
from kvtier.v1 import worker_pb2 as pb
from tests import tiny
from tests.e2e.running import worker_channel
from tests.e2e.test_peers import Worker
from tests.with_vllm.serving import vllm_worker, wait_for_start

POOL_BYTES = 32 << 20
SHAPE = {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": 4, "max_position_embeddings": 2048}
_RECURRENT = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN = _RECURRENT | _EXPERTS | {"linear_num_value_heads": 1, "shared_expert_intermediate_size": 64}
_GEMMA = {"sliding_window": 48, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
MODELS = {"qwen3_next": (256, "bfloat16", _QWEN), "gemma3_text": (32, "float32", _GEMMA)}
_TIE = 0.1  # in logprobs, within the rounding of bf16

pytestmark = pytest.mark.timeout(2400)


def pool_tokens(log):
    return re.findall(r"KV cache size: ([\d,]+) tokens", log)[-1]


def run_alone(model, folder, block, dtype, turns, max_tokens):
    """Each turn's prompt, answer and margins over the next best tokens, and the size of vLLM's pool."""
    options = {"model": str(model), "dtype": dtype, "enforce_eager": True, "gpu_memory_utilization": 0.2}
    options |= {"block_size": block, "kv_cache_memory_bytes": POOL_BYTES, "max_num_seqs": 256}
    options |= {"max_num_batched_tokens": 2048}
    (job := folder / "job.json").write_text(json.dumps({"options": options, "turns": turns, "max_tokens": max_tokens}))
    command = [sys.executable, "-m", "tests.with_vllm.alone", job]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    assert not done.returncode, done.stdout[-6000:]
    return json.loads(job.read_text()), pool_tokens(done.stdout)


@pytest.mark.parametrize("model_type", MODELS)
def test_hits_from_host_peer_and_disk_give_the_tokens_of_vllm_alone_in_as_large_a_pool(tmp_path, model_type):
    block, dtype, options = MODELS[model_type]
    model = tiny.save_model(tmp_path / "model", model_type, **SHAPE | options)
    added = [tiny.random_tokens(4 * block - 10, seed=1), [1, 2, 3]]
    turns, pool = run_alone(model, tmp_path, block, dtype, added, max_tokens=24)
    ends = [3, 4]  # in blocks: of the first prompt, and of its answer

    answers = {}

    @contextlib.contextmanager
    def serving(name):
        flags = ["--grpc-port=0", f"--block-size={block}", f"--device-cache={POOL_BYTES}"]
        vllm_flags = [f"--dtype={dtype}", "--max-num-batched-tokens=2048"]
        with vllm_worker(model, tmp_path, name, *flags, vllm_flags=vllm_flags) as running:
            address = wait_for_start(running, r"serving on (\S+)")
            with worker_channel(address, secret_file(tmp_path, "token")) as channel:
                yield running, Worker(channel)

    def ask(worker, turn, **fields):
        tokens, cache = worker.ask(turns[turn][0], max_tokens=24, **fields)
        _, wanted, margins = turns[turn]
        assert tokens == answers.setdefault(turn, tokens)
        if turn and dtype == "bfloat16":  # vLLM 0.32 alone computes the last answer again, which rounds differently
            parts_at = next((index for index, token in enumerate(tokens) if token != wanted[index]), None)
            assert parts_at is None or margins[parts_at] < _TIE
        else:
            assert tokens == wanted
        return cache

    def reset(running):
        times = running.log.read_text().count("emptied vLLM") + 1
        running.process.send_signal(signal.SIGUSR1)
        wait_for_start(running, "emptied vLLM", times)

    with serving("a") as (running, a):
        assert pool_tokens(running.log.read_text()) == pool
        assert ask(a, 0).cached_tokens == 0
        assert ask(a, 1).by_tier.device == 4 * block
        for turn, end in enumerate(ends):
            reset(running)
            assert ask(a, turn).by_tier.host > 0 and ask(a, turn).by_tier.device == end * block
        with serving("b") as (_, b):
            cache = ask(b, 1, peer=pb.PeerHint(address=a.peer_address, blocks=4))
            assert cache.by_tier.peer > 0 and cache.cached_tokens == 4 * block
    with serving("a") as (_, a):
        for turn, end in reversed(list(enumerate(ends))):  # the first turn would leave all that the second needs
            cache = ask(a, turn)
            assert cache.by_tier.disk > 0 and cache.cached_tokens == end * block
