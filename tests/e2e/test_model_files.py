"""What a real worker makes of a model's folder and of an operator's templates."""

import json
import shutil

import pytest

from kvtier import Client
from kvtier.v1 import worker_pb2 as pb
from tests import tiny
from tests.e2e.running import cluster_of, kvtier, worker_channel
from tests.e2e.test_peers import Worker
from tests.model_files import RESPONSE_TEMPLATE, update_json


def test_routers_get_the_templates_and_defaults_and_an_answer_ends_at_the_tokenizers_end_token(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    prompt = tiny.random_tokens(9, seed=0)
    greedy = tiny.plain_greedy(tiny_model, prompt, 3)
    update_json(folder / "tokenizer_config.json", eos_token=tiny.byte_tokenizer().id_to_token(greedy[-1]))
    update_json(folder / "generation_config.json", top_k=1)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    (response := tmp_path / "response.json").write_text(json.dumps(RESPONSE_TEMPLATE))
    with (
        cluster_of(folder, tmp_path / "data", response_template=response) as cluster,
        worker_channel(cluster.worker_addresses[0], tmp_path / "data/secrets/worker-token") as channel,
        Client(cluster.grpc_address) as client,
    ):
        worker = Worker(channel)
        files = worker.stub.GetTokenizer(pb.GetTokenizerRequest())
        answer = client.generate(prompt, max_tokens=9)
    assert (files.chat_template, files.tool_chat_template) == (tiny.CHAT_TEMPLATE, "{{ tools }}")
    assert (json.loads(files.response_template), dict(files.sampling_defaults)) == (RESPONSE_TEMPLATE, {"top_k": 1})
    assert (answer.token_ids, answer.finish_reason) == (greedy, "stop")


@pytest.mark.parametrize("command", ["up", "worker"])
def test_a_bad_template_is_refused_before_the_model_is_looked_for(tmp_path, command):
    (config := tmp_path / "kvtier.yaml").write_text(f"chat_template: {tmp_path / 'missing.jinja'}\nmodel: /nowhere\n")
    ports = ["--grpc-port=0", *["--http-port=0"] * (command == "up")]
    result = kvtier(command, "--config", config, "--data-dir", tmp_path / "data", *ports)
    assert result.returncode == 1
    assert (
        result.stderr == f"error: cannot read the chat template {tmp_path}/missing.jinja: No such file or directory\n"
    )
