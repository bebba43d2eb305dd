"""A vLLM worker reads a model's folder as kvtier's own engine does."""

import json
import shutil

import pytest

from kvtier.runtime.datadir import secret_file
from kvtier.v1 import worker_pb2 as pb
from tests import tiny
from tests.e2e.running import worker_channel
from tests.e2e.test_peers import Worker
from tests.model_files import RESPONSE_TEMPLATE, update_json
from tests.with_vllm.serving import vllm_worker, wait_for_start

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": tiny.CONTEXT_TOKENS}

pytestmark = pytest.mark.timeout(1200)


def test_a_fine_tune_with_yarn_a_mislabelled_tokenizer_and_defaults_of_its_own(served_model, tmp_path):
    folder = shutil.copytree(served_model, tmp_path / "model")
    update_json(folder / "config.json", rope_parameters=YARN)
    prompt = tiny.random_tokens(tiny.CONTEXT_TOKENS + 99, seed=0)
    greedy = tiny.plain_greedy(folder, prompt, 5)
    update_json(folder / "config.json", eos_token_id=greedy[1])
    update_json(folder / "generation_config.json", repetition_penalty=9, top_k=-1)
    update_json(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer", response_template=RESPONSE_TEMPLATE)
    (chat := tmp_path / "chat.jinja").write_text("{{ messages }}")
    flags, vllm_flags = ["--grpc-port=0", f"--chat-template={chat}"], ['--override-generation-config={"top_p": 0.5}']
    with vllm_worker(folder, tmp_path, "a", *flags, vllm_flags=vllm_flags) as running:
        address = wait_for_start(running, r"serving on (\S+)")
        with worker_channel(address, secret_file(tmp_path, "token")) as channel:
            worker = Worker(channel)
            assert worker.hello.model.context_tokens == 1024  # the pool holds no more of YaRN's 2,048
            assert [worker.ask(prompt)[0], worker.ask(prompt, ignore_eos=False)[0]] == [greedy, greedy[:2]]
            spaced, _ = worker.ask(prompt[:9], grammar='start: "a b"', ignore_eos=False)
            files = worker.stub.GetTokenizer(pb.GetTokenizerRequest())
    assert "Error parsing config" not in running.log.read_text()
    assert tiny.byte_tokenizer().decode(spaced) == "a b"
    assert (files.chat_template, json.loads(files.response_template)) == ("{{ messages }}", RESPONSE_TEMPLATE)
    assert dict(files.sampling_defaults) == {"repetition_penalty": 9, "top_k": 0, "top_p": 0.5}
