"""Pipeline stages, replicas and NIXL, with a vLLM that serves."""

import contextlib
import importlib.util
import json
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from kvtier.runtime.addresses import free_port
from kvtier.runtime.datadir import secret_file
from tests import tiny
from tests.e2e.running import Server, all_gone, worker_channel
from tests.e2e.test_peers import Worker
from tests.waiting import wait_for
from tests.with_vllm.serving import BLOCK, VLLM_FLAGS, family, vllm_worker, wait_for_start

PROMPT = tiny.random_tokens(6 * BLOCK + 9, seed=1)

pytestmark = pytest.mark.timeout(1200)


def connector(folder):
    options = {"data_dir": str(folder), "host_cache": "64MiB", "disk_cache": "256MiB", "load_policy": "always"}
    ours = {"kv_connector": "KVTierConnector", "kv_connector_module_path": "kvtier_workers.vllm", "kv_role": "kv_both"}
    return ours | {"kv_connector_extra_config": options | {"disk_compression": "off"}}


class Vllm:
    def __init__(self, model, port, running):
        self._model, self._port, self.running = model, port, running
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, path, headers=None, **body):
        headers = {"Content-Type": "application/json"} | (headers or {})
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}{path}", json.dumps(body).encode(), headers)
        with self._opener.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def wait(self):
        def answers():
            with contextlib.suppress(urllib.error.URLError):
                return self.reset()

        wait_for_start(self.running, "Application startup complete")
        wait_for(answers)
        return self

    def reset(self, query=""):
        return (self.post(f"/reset_prefix_cache{query}") or {}).get("success", True)

    def cached(self, prompt=PROMPT, replica=None, **more):
        """How many of the prompt's tokens were. The answer must be that of the plain model."""
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        headers = None if replica is None else {"X-data-parallel-rank": str(replica)}
        answer = self.post("/v1/completions", headers, **body, **more)
        assert answer["choices"][0]["token_ids"] == tiny.plain_greedy(self._model, prompt, 8)
        return (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


@contextlib.contextmanager
def vllm_serve(model, log, transfer, *flags, variables=()):
    """It is not yet serving on return."""
    port = free_port("127.0.0.1")
    command = ["env", "VLLM_SERVER_DEV_MODE=1", *variables, sys.executable]
    command += ["-m", "vllm.entrypoints.launchers.api_server.entry", f"--model={model}", *VLLM_FLAGS, *flags]
    command += [f"--block-size={BLOCK}", "--num-gpu-blocks-override=40", "--kv-cache-memory-bytes=64M"]
    command += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
    with log.open("w") as file:
        process = subprocess.Popen([*command, f"--kv-transfer-config={json.dumps(transfer)}"], stdout=file, stderr=file)
    try:
        yield Vllm(model, port, running := Server(process, log))
    finally:
        processes = family(running) if process.poll() is None else []
        process.terminate()
        process.wait(120)
        assert all_gone(processes)


def test_a_worker_with_replicas_is_a_worker_for_each_and_takes_vllms_block_size(served_model, tmp_path):
    prompt = tiny.random_tokens(300, seed=1)
    flags = {"vllm_flags": ["-dp", "2", "--max-model-len=512"], "block_size": None}
    with vllm_worker(served_model, tmp_path, "a", "--grpc-port=0", **flags) as running, contextlib.ExitStack() as stack:
        addresses = [wait_for_start(running, rf"a-{index}\b.*serving on (\S+)") for index in range(2)]
        first, second = (
            Worker(stack.enter_context(worker_channel(one, secret_file(tmp_path, "token")))) for one in addresses
        )
        assert (second.hello.model.block_size, second.hello.device_tokens) == (128, 512)
        cold, _ = first.ask(prompt)
        first.wait_for_disk(2)
        warm, report = second.ask(prompt, peer={"address": first.peer_address, "blocks": 2})
        assert (warm, report.by_tier.peer) == (cold, 256)
        assert cold == tiny.plain_greedy(served_model, prompt, 5)
        processes = family(running)
        running.process.send_signal(signal.SIGTERM)
        assert running.process.wait(120) == 0 and all_gone(processes)


def test_pipeline_stages_load_the_kv_that_they_computed(served_model, tmp_path):
    with vllm_serve(served_model, tmp_path / "log", connector(tmp_path / "data"), "-pp=2") as vllm:
        vllm.wait().post("/collective_rpc", method="execute_dummy_batch")  # an eager CPU build's stages need one
        assert vllm.cached() == 0
        wait_for(vllm.reset)
        assert vllm.cached() == 6 * BLOCK


def test_replicas_hit_each_others_prefixes_and_a_reset_reaches_both(served_model, tmp_path):
    other = tiny.random_tokens(len(PROMPT), seed=2)
    with vllm_serve(served_model, tmp_path / "log", connector(tmp_path / "data"), "-dp=2") as vllm:
        assert [vllm.wait().cached(replica=0), vllm.cached(replica=1)] == [0, 6 * BLOCK]
        wait_for(lambda: vllm.reset("?reset_external=true"))
        assert [vllm.cached(replica=1), vllm.cached(other, replica=0)] == [0, 0]
    with vllm_serve(served_model, tmp_path / "log-again", connector(tmp_path / "data")) as vllm:
        assert [vllm.wait().cached(), vllm.cached(other)] == [6 * BLOCK] * 2


@pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs `pip install nixl`")
def test_prefill_and_decode_instances_use_nixl_and_kvtier_in_either_order(served_model, tmp_path):
    def instance(role, order):
        children = [{"kv_connector": "NixlConnector", "kv_role": role}, connector(tmp_path / role)][::order]
        both = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        both["kv_connector_extra_config"] = {"connectors": children}
        variables = [f"VLLM_NIXL_SIDE_CHANNEL_PORT={free_port('127.0.0.1')}", "VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1"]
        return vllm_serve(served_model, tmp_path / f"{role}.log", both, variables=[*variables, "UCX_NET_DEVICES=lo"])

    with instance("kv_producer", 1) as prefill, instance("kv_consumer", -1) as decode:
        body = {"prompt": PROMPT, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        params = prefill.wait().post("/v1/completions", **body)["kv_transfer_params"]
        decode.wait().cached(kv_transfer_params=params)  # its count is the prefill instance's
        log = decode.running.log.read_text()
        assert "NIXL compatibility check passed" in log and "load failure" not in log
        for vllm in (prefill, decode):
            wait_for(vllm.reset)
            assert vllm.cached() == 6 * BLOCK
