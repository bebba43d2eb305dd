"""A vLLM that serves, in the other ways to set it up."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from kvtier.runtime.addresses import free_port
from kvtier.runtime.datadir import secret_file
from tests import tiny
from tests.adapters import save_adapter
from tests.e2e.running import Server, all_gone, worker_channel
from tests.e2e.test_peers import Worker
from tests.waiting import wait_for
from tests.with_vllm.serving import BLOCK, VLLM_FLAGS, family, vllm_worker, wait_for_start

PROMPT = tiny.random_tokens(6 * BLOCK + 9, seed=1)

pytestmark = pytest.mark.timeout(1200)


@contextlib.contextmanager
def vllm_serve(model, folder):
    """Yields a function that posts to it."""
    options = {"data_dir": str(folder / "data"), "host_cache": "64MiB", "disk_cache": "256MiB", "load_policy": "always"}
    transfer = {"kv_connector": "KVTierConnector", "kv_connector_module_path": "kvtier_workers.vllm"}
    transfer |= {"kv_role": "kv_both", "kv_connector_extra_config": options}
    port = free_port("127.0.0.1")
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", f"--model={model}"]
    command += [*VLLM_FLAGS, f"--block-size={BLOCK}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details", "--num-gpu-blocks-override=40"]
    command += [f"--kv-transfer-config={json.dumps(transfer)}"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
        with opener.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def is_listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with (log := folder / "vllm.log").open("w") as file:
        running = Server(subprocess.Popen(["env", "VLLM_SERVER_DEV_MODE=1", *command], stdout=file, stderr=file), log)
    try:
        wait_for_start(running, "Application startup complete")
        wait_for(is_listening)  # uvicorn says so before it listens
        yield post
    finally:
        processes = family(running) if running.process.poll() is None else []
        running.process.terminate()
        running.process.wait(120)
        assert all_gone(processes)


def test_vllm_serve_with_the_connector_alone_keeps_a_prefix_over_a_reset_and_a_restart(served_model, tmp_path):
    def ask(post, **more):
        body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        answer = post("/v1/completions", **body, **more)
        assert answer["choices"][0]["token_ids"] == tiny.plain_greedy(served_model, PROMPT, 8)
        return (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    with vllm_serve(served_model, tmp_path) as post:
        assert ask(post) == 0
        wait_for(lambda: (post("/reset_prefix_cache") or {}).get("success", True))
        assert "Successfully reset prefix cache" in (tmp_path / "vllm.log").read_text()
        assert [ask(post), ask(post, cache_salt="other")] == [6 * BLOCK, 0]
    with vllm_serve(served_model, tmp_path) as post:
        assert ask(post) == 6 * BLOCK
        wait_for(lambda: (post("/reset_prefix_cache?reset_external=true") or {}).get("success", True))
        assert ask(post) == 0


@pytest.mark.parametrize("kind", ["adapter", "two shards"])
def test_a_hit_gives_the_tokens_of_a_miss(served_model, tmp_path, kind):
    flags, vllm_flags = ["--grpc-port=0"], ["--tensor-parallel-size=2"]
    if kind == "adapter":
        adapter = save_adapter(served_model, tmp_path / "sql", r=8, target_modules=["q_proj", "k_proj", "v_proj"])
        flags, vllm_flags = [*flags, f"--adapters=sql={adapter}"], ["--dtype=bfloat16"]
    with vllm_worker(served_model, tmp_path, "a", *flags, vllm_flags=vllm_flags) as running:
        address = wait_for_start(running, r"serving on (\S+)")
        with worker_channel(address, secret_file(tmp_path, "token")) as channel:
            worker = Worker(channel)
            fields = {"adapter_digest": worker.hello.model.adapters["sql"]} if kind == "adapter" else {}
            cold, _ = worker.ask(PROMPT, **fields)
            running.process.send_signal(signal.SIGUSR1)
            wait_for_start(running, "emptied vLLM")
            warm, report = worker.ask(PROMPT, **fields)
            assert (warm, report.by_tier.host) == (cold, 6 * BLOCK)
            base, report = worker.ask(PROMPT)
    if kind == "adapter":
        assert base != cold and report.cached_tokens == 0
    else:
        assert cold == tiny.plain_greedy(served_model, PROMPT, 5)


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({}, ["--no-such-flag"], "error: in vLLM's arguments: unrecognized arguments: --no-such-flag"),
        ({}, ["--load-format=sharded_state"], "error: kvtier cannot cache weights from"),
        ({"model_type": "mamba2", "num_heads": 8}, [], "error: kvtier cannot cache a model without attention layers"),
    ],
    ids=["flag", "weights", "no attention"],
)
def test_a_worker_that_cannot_work_ends_with_one_line_that_says_why(tmp_path, options, flags, message):
    model = tiny.save_model(tmp_path / "model", hidden_size=256, **options)
    with vllm_worker(model, tmp_path, "a", "--grpc-port=0", vllm_flags=flags) as running:
        assert running.process.wait(500) == 1
        assert running.log.read_text().splitlines()[-1].startswith(message)
