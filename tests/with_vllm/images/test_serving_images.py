"""Images through a router to vLLM workers, against what vLLM alone answers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import anthropic
import openai
import pytest

from kvtier import Client
from kvtier.runtime.addresses import free_port
from kvtier.runtime.datadir import secret_file
from tests.e2e.running import Server, all_gone, kvtier, server, write_tenants
from tests.pictures import block, picture, response_part, user
from tests.waiting import wait_for
from tests.with_vllm.images.vision import IMAGE_TOKENS, PLACEHOLDERS, with_plugins
from tests.with_vllm.serving import BLOCK, VLLM_FLAGS, family, vllm_worker, wait_for_start

CAT, DOG, BIRD = picture(1), picture(2), picture(3, (200, 90), "JPEG")
INTRO = "Here is a picture from a long walk in the hills, taken early in the morning."
QUESTION = "What is in it, and what else can you say about the weather?"
CHATS = {
    "cat": [user(INTRO, CAT, QUESTION)],
    "dog": [user(INTRO, DOG, QUESTION)],
    "turns": [user(INTRO, CAT, QUESTION), {"role": "assistant", "content": "A cat."}, user(BIRD, CAT, "And these?")],
    "text": [{"role": "user", "content": INTRO}],
}
GREEDY = {"model": "tiny", "max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}}
ERRORS = (openai.APIConnectionError, openai.InternalServerError)

pytestmark = pytest.mark.timeout(1800)


def ask(client, messages):
    """The prompt's tokens, the answer's with their log-probabilities, and the response."""
    answer = client.chat.completions.create(messages=messages, logprobs=True, **GREEDY)
    scores = [each.logprob for each in answer.choices[0].logprobs.content]
    return SimpleNamespace(
        said=(answer.usage.prompt_tokens, answer.choices[0].message.content), scores=scores, response=answer
    )


def cached(answer):
    return answer.response.usage.prompt_tokens_details.cached_tokens


def agree(ours, theirs):
    """vLLM leaves an unfinished character out of the text."""
    said = [(tokens, text.rstrip("\ufffd")) for tokens, text in (ours.said, theirs.said)]
    return said[0] == said[1] and ours.scores == pytest.approx(theirs.scores, abs=2e-3)


def when_up(client):
    def is_up():
        with contextlib.suppress(*ERRORS):
            return client.models.list().data

    wait_for(is_up, 120)
    return client


@contextlib.contextmanager
def vllm_serve(model, folder, *flags):
    port = free_port("127.0.0.1")
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", f"--model={model}", *VLLM_FLAGS]
    command += [f"--block-size={BLOCK}", "--served-model-name=tiny", "--host=127.0.0.1", f"--port={port}"]
    command += ["--enable-prompt-tokens-details", "--kv-cache-memory-bytes=67108864", *flags]
    path = os.pathsep.join([str(with_plugins(folder)), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = os.environ | {"PYTHONPATH": path, "VLLM_SERVER_DEV_MODE": "1"}
    with (log := folder / "vllm.log").open("w") as file:
        running = Server(subprocess.Popen(command, stdout=file, stderr=file, env=variables), log)
    try:
        wait_for_start(running, "Application startup complete")
        yield when_up(openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0))
    finally:
        processes = family(running) if running.process.poll() is None else []
        running.process.terminate()
        running.process.wait(120)
        assert all_gone(processes)


class Fleet(SimpleNamespace):
    def openai(self, tenant="acme"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=f"key-{tenant}", max_retries=0)

    def admin(self, *arguments):
        result = kvtier("admin", *arguments, "--router", self.address, "--data-dir", self.folder / "router", input="")
        return result.returncode, result.stdout + result.stderr


@contextlib.contextmanager
def fleet_of(model, folder, names):
    tenants = write_tenants(folder / "tenants.yaml", "acme", "other", "sdks", "purged")
    ports = {name: free_port("127.0.0.1") for name in (*names, "grpc", "http")}
    with contextlib.ExitStack() as stack:
        workers = {
            n: stack.enter_context(
                vllm_worker(model, folder, n, f"--grpc-port={ports[n]}", "--device-cache=4096tokens")
            )
            for n in names
        }
        for worker in workers.values():
            wait_for_start(worker, "serving on")
        flags = ["--worker-addresses=" + ",".join(f"127.0.0.1:{ports[name]}" for name in names)]
        flags += [f"--grpc-port={ports['grpc']}", f"--http-port={ports['http']}", f"--tenants={tenants}"]
        flags += [f"--data-dir={folder / 'router'}", f"--worker-token-file={secret_file(folder, 'token')}"]
        router = stack.enter_context(server(folder / "router.log", "router", *flags))
        wait_for_start(router, r"is in, with", len(names))
        url, address = f"http://127.0.0.1:{ports['http']}", f"127.0.0.1:{ports['grpc']}"
        fleet = Fleet(folder=folder, workers=workers, url=url, address=address)
        when_up(fleet.openai())
        yield fleet


@pytest.fixture(scope="module", params=list(PLACEHOLDERS))
def fleet(request, vision_model, tmp_path_factory):
    model = vision_model(request.param)
    with vllm_serve(model, tmp_path_factory.mktemp("alone")) as client:
        alone = {name: ask(client, messages) for name, messages in CHATS.items()}
    assert not agree(alone["cat"], alone["dog"]), "the model does not look at the picture"
    with fleet_of(model, tmp_path_factory.mktemp("fleet"), "ab") as running:
        running.alone, running.placeholder = alone, PLACEHOLDERS[request.param]
        yield running


def report(answer):
    return answer.response.model_extra["kvtier"]


def test_answers_are_vllms_own_and_the_same_image_hits_on_its_holder(fleet):
    client = fleet.openai()
    cold = ask(client, CHATS["cat"])
    whole, holder = (cold.said[0] - 1) // BLOCK * BLOCK, report(cold)["worker"]
    assert agree(cold, fleet.alone["cat"]) and cached(cold) == 0
    fleet.workers[holder].process.send_signal(signal.SIGUSR1)
    wait_for_start(fleet.workers[holder], "emptied vLLM")
    for tier in ("host", "device", "device"):
        warm = ask(client, CHATS["cat"])
        assert agree(warm, cold) and (report(warm)["worker"], report(warm)["by_tier"][tier]) == (holder, whole)
    later = ask(client, CHATS["turns"])
    assert agree(later, fleet.alone["turns"]) and cached(later) >= whole
    other = ask(client, CHATS["dog"])
    assert agree(other, fleet.alone["dog"]) and cached(other) < cold.said[0] - len(QUESTION) - 60
    assert agree(ask(client, CHATS["text"]), fleet.alone["text"])
    assert cached(ask(fleet.openai("other"), CHATS["cat"])) == 0


def test_every_api_gives_the_same_prompt_and_answer(fleet):
    tokens, text = fleet.alone["cat"].said
    options = {"model": "tiny", "extra_body": {"ignore_eos": True, "temperature": 0}}
    given = [user(INTRO, CAT, QUESTION, part=response_part)]
    response = fleet.openai("sdks").responses.create(input=given, max_output_tokens=8, **options)
    assert (response.usage.input_tokens, response.output_text.rstrip("\ufffd")) == (tokens, text.rstrip("\ufffd"))
    claude = anthropic.Anthropic(base_url=fleet.url, api_key="key-sdks", max_retries=0)
    given = [user(INTRO, CAT, QUESTION, part=block)]
    assert claude.messages.count_tokens(model="tiny", messages=given).input_tokens == tokens
    with claude.messages.stream(messages=given, max_tokens=8, **options) as stream:
        assert "".join(stream.text_stream) == response.output_text
        assert stream.get_final_message().usage.cache_read_input_tokens == (tokens - 1) // BLOCK * BLOCK
    with Client(fleet.address, api_key="key-sdks") as client:
        answer = client.generate([{"role": "user", "content": "Hi", "images": [CAT]}], max_tokens=8, ignore_eos=True)
    assert (answer.prompt_tokens, answer.text) == ask(fleet.openai("sdks"), [user(CAT, "Hi")]).said


def test_a_typed_placeholder_stays_text_and_bad_images_are_refused(fleet):
    client = fleet.openai()
    plain, typed = (ask(client, [user(text, CAT)]).said[0] for text in ("A", "A" + fleet.placeholder))
    assert typed == plain + len(fleet.placeholder)
    for files, why in [
        ([DOG, CAT[:200]], "image 2 is corrupt"),
        ([picture(seed) for seed in range(1024 // IMAGE_TOKENS + 1)], "context length is 1024"),
    ]:
        with pytest.raises(openai.BadRequestError, match=why):
            ask(client, [user(*files)])


def test_an_operator_can_warm_find_and_purge_a_prompt_with_an_image(fleet):
    (body := fleet.folder / "body.json").write_text(json.dumps({"messages": CHATS["cat"]}))
    prompt, client = ["--tenant=purged", f"--request-file={body}"], fleet.openai("purged")
    whole = (fleet.alone["cat"].said[0] - 1) // BLOCK * BLOCK
    status, said = fleet.admin("pin", *prompt, "--ttl=1h")
    assert status == 0, said
    assert cached(ask(client, CHATS["cat"])) == whole
    status, said = fleet.admin("purge", *prompt, "--yes")
    assert status == 0, said
    after = ask(client, CHATS["cat"])
    assert cached(after) < whole and report(after)["miss_reason"] == "purged" and agree(after, fleet.alone["cat"])


def test_an_answer_goes_on_elsewhere_when_its_worker_dies(fleet):
    client, long = fleet.openai("other"), GREEDY | {"max_tokens": 300}
    expected = client.chat.completions.create(messages=CHATS["dog"], **long)
    chunks = client.chat.completions.create(messages=CHATS["dog"], stream=True, **long)
    texts = [next(chunks).choices[0].delta.content or ""]
    fleet.workers[expected.model_extra["kvtier"]["worker"]].process.kill()
    texts += [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]
    assert "".join(texts) == expected.choices[0].message.content
    assert agree(ask(client, CHATS["turns"]), fleet.alone["turns"])


def test_the_connector_alone_keeps_images_and_opens_no_embedding_input(vision_model, tmp_path):
    options = {"data_dir": str(tmp_path / "data"), "host_cache": "64MiB", "disk_cache": "0", "load_policy": "always"}
    transfer = {"kv_connector": "KVTierConnector", "kv_connector_module_path": "kvtier_workers.vllm"}
    transfer |= {"kv_role": "kv_both", "kv_connector_extra_config": options}
    with vllm_serve(vision_model("smolvlm"), tmp_path, f"--kv-transfer-config={json.dumps(transfer)}") as client:
        cold = ask(client, CHATS["cat"])
        reset = str(client.base_url.join("/reset_prefix_cache"))
        wait_for(lambda: (client.post(reset, cast_to=object) or {}).get("success", True))
        warm = ask(client, CHATS["cat"])
        assert agree(warm, cold) and cached(warm) == (cold.said[0] - 1) // BLOCK * BLOCK
        wait_for(lambda: (client.post(f"{reset}?reset_external=true", cast_to=object) or {}).get("success", True))
        again = ask(client, CHATS["cat"])
        assert agree(again, cold) and cached(again) == 0
        with pytest.raises(openai.BadRequestError, match="--enable-mm-embeds"):
            ask(client, [{"role": "user", "content": [{"type": "image_embeds", "image_embeds": "AAAA"}]}])
