"""The gRPC API, through a router with tenants and two workers."""

import asyncio
import json
import math
import socket
import urllib.request
from pathlib import Path

import grpc
import pytest
import transformers
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvtier import AsyncClient, Client, RequestError
from tests import tiny
from tests.e2e.running import cluster_of, kvtier, tiers, write_tenants


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with cluster_of(tiny_model, folder, workers=2, tenants=write_tenants(folder / "t.yaml", "a", "b")) as cluster:
        yield cluster
    assert not [line for line in cluster.log if "Traceback" in line or "ERROR" in line]


@pytest.fixture
def client(cluster):
    with Client(cluster.grpc_address, api_key="key-a", timeout_s=60) as client:
        yield client


def test_text_chat_and_token_ids_give_the_tokens_of_transformers(client, tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好"}]
    chat_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    for prompt, ids in [("Grüße", tokenizer.encode("Grüße")), (chat, chat_ids), ([5, 6, 7], [5, 6, 7])]:
        answer = client.generate(prompt, max_tokens=12, ignore_eos=True, model="tiny")
        assert (answer.prompt_tokens, answer.token_ids) == (len(ids), tiny.plain_greedy(tiny_model, ids, 12))
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        assert answer.finish_reason == "length"


def test_a_request_goes_to_the_worker_that_holds_its_prefix(client):
    documents = [tiny.random_tokens(64, seed) for seed in (1, 2)]
    cold = [client.generate([*document, 0], max_tokens=1).cache for document in documents]
    assert {cache.worker for cache in cold} == {"worker-0", "worker-1"}
    assert [(cache.cached_tokens, cache.written_tokens, bool(cache.miss_reason)) for cache in cold] == [
        (0, 64, True)
    ] * 2
    for question, index in enumerate((1, 1, 0, 1, 0, 0), 1):
        warm = client.generate([*documents[index], question, 2], max_tokens=1).cache
        assert (warm.worker, warm.cached_tokens, warm.miss_reason) == (cold[index].worker, 64, None)
        assert warm.ttft_ms >= warm.queue_ms + warm.load_ms + warm.prefill_ms > 0


def test_blocks_cross_neither_tenants_nor_salts(client, cluster):
    prompt = tiny.random_tokens(65, 3)
    with Client(cluster.grpc_address, api_key="key-b") as other:
        asks = [(client, ""), (other, ""), (other, "a"), (client, "a"), (client, "a"), (other, "")]
        cached = [who.generate(prompt, max_tokens=1, cache_salt=salt).cache.cached_tokens for who, salt in asks]
    assert cached == [0, 0, 0, 0, 64, 64]


async def test_a_burst_with_one_new_prefix_computes_it_once(cluster):
    document = tiny.random_tokens(200, 4)
    async with AsyncClient(cluster.grpc_address, api_key="key-a") as client:
        answers = await asyncio.gather(*(client.generate([*document, i], max_tokens=2) for i in range(6)))
    assert sorted(answer.cache.cached_tokens for answer in answers) == [0] + [200] * 5


async def test_more_requests_than_the_pools_hold_all_get_their_own_tokens(cluster, tiny_model):
    prompts = [tiny.random_tokens(40 + seed, 10 + seed) for seed in range(12)]
    async with AsyncClient(cluster.grpc_address, api_key="key-a") as client:
        answers = await asyncio.gather(*(client.generate(p, max_tokens=60, ignore_eos=True) for p in prompts))
    assert [answer.token_ids for answer in answers] == [tiny.plain_greedy(tiny_model, p, 60) for p in prompts]


def test_a_seeded_answer_repeats_and_can_be_taken_up_midway(client):
    options = {"temperature": 1.0, "top_p": 0.95, "top_k": 50, "ignore_eos": True}
    whole = client.generate([1, 2], max_tokens=20, seed=7, **options).token_ids
    assert client.generate([1, 2, *whole[:9]], max_tokens=11, seed=7, **options).token_ids == whole[9:]
    assert len({tuple(client.generate([1, 2], max_tokens=20, **options).token_ids) for _ in range(2)}) == 2


def test_an_answer_ends_at_the_end_token_unless_told_not_to(client):
    options = {"temperature": 100.0, "max_tokens": 250}
    seed, long = next(
        (seed, answer)
        for seed in range(30)
        if tiny.EOS in (answer := client.generate([1], seed=seed, ignore_eos=True, **options)).token_ids[:-1]
    )
    short = client.generate([1], seed=seed, **options)
    assert (short.token_ids, short.finish_reason) == (long.token_ids[: long.token_ids.index(tiny.EOS) + 1], "stop")


def test_a_stop_string_across_tokens_is_never_streamed(client):
    whole = client.generate("stop", max_tokens=40, ignore_eos=True).text
    stop = whole[12:16]
    chunks = list(client.stream("stop", max_tokens=40, ignore_eos=True, stop=["never", stop]))
    assert "".join(chunk.text for chunk in chunks) == whole[: whole.index(stop)]
    assert (chunks[-1].finish_reason, chunks[-1].cache) == ("stop", chunks[0].cache)


def test_logprobs_are_those_of_transformers(client, tiny_model):
    answer = client.generate([9, 8, 7], max_tokens=3, logprobs=4, ignore_eos=True)
    expected = tiny.plain_logits(tiny_model, [9, 8, 7, *answer.token_ids])[2:5].log_softmax(-1)
    for token, row in zip(answer.logprobs, expected, strict=True):
        assert list(token.top) == row.topk(4).indices.tolist()
        assert token.logprob == pytest.approx(float(row.max()), abs=1e-4)


def test_the_longest_prompt_that_a_worker_announces_fits(client, cluster):
    assert any("device 256 tokens" in line and "longest prompt that fits is 256 tokens" in line for line in cluster.log)
    answer = client.generate(tiny.random_tokens(256, 5), max_tokens=2**40, top_k=2**40, ignore_eos=True)
    assert (len(answer.token_ids), answer.finish_reason) == (1, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "code", "message"),
    [
        ("", {}, "INVALID_ARGUMENT", "empty"),
        ([], {}, "INVALID_ARGUMENT", "empty"),
        ([1] * 513, {}, "INVALID_ARGUMENT", "513 tokens.*context length is 512"),
        pytest.param("x" * 20_000_000, {}, "INVALID_ARGUMENT", "at least [0-9]+ tokens.*512", id="huge"),
        ([1] * 257, {}, "INVALID_ARGUMENT", "257 tokens.*pool holds 256"),
        ([1, 258], {}, "INVALID_ARGUMENT", "258 at position 1.*0 to 257"),
        ([-1], {}, "INVALID_ARGUMENT", "-1 at position 0"),
        ([2**70], {}, "INVALID_ARGUMENT", str(2**70)),
        ("\ud800", {}, "INVALID_ARGUMENT", "not valid Unicode"),
        ([{"role": "narrator", "content": "x"}], {}, "INVALID_ARGUMENT", "no narrators"),
        ([{"role": "user"}], {}, "INVALID_ARGUMENT", "needs a role and a content"),
        ("x", {"cache_mode": "maybe"}, "INVALID_ARGUMENT", "not on, read_only or off"),
        ("x", {"retention": [{"ttl_s": 10**6}]}, "INVALID_ARGUMENT", "1000000.0 s.*at most 86400"),
        ("x", {"json_schema": {"type": "nothing"}}, "INVALID_ARGUMENT", "nothing"),
        ("x", {"temperature": -1}, "INVALID_ARGUMENT", "temperature is -1.0.*at least 0"),
        ("x", {"temperature": math.nan}, "INVALID_ARGUMENT", "temperature is nan"),
        ("x", {"top_p": 2}, "INVALID_ARGUMENT", "top_p is 2.0.*at most 1"),
        ("x", {"top_k": -2}, "INVALID_ARGUMENT", "top_k is -2"),
        ("x", {"max_tokens": 0}, "INVALID_ARGUMENT", "max_tokens is 0.*at least 1"),
        ("x", {"logprobs": 21}, "INVALID_ARGUMENT", "logprobs is 21.*20"),
        ("x", {"stop": [""]}, "INVALID_ARGUMENT", "stop string has 0"),
        ("x", {"model": "gpt\n" * 9999}, "NOT_FOUND", r"'gpt\\n.*serves 'tiny'"),
    ],
)
def test_bad_input_gets_its_status_and_disturbs_no_other_request(client, prompt, options, code, message):
    other = client.stream([3], max_tokens=8, ignore_eos=True)
    next(other)
    with pytest.raises(RequestError, match=message) as error:
        client.generate(prompt, **options)
    assert error.value.code.name == code
    assert len(list(other)) == 7


@pytest.mark.parametrize("key", [None, "key-c"])
def test_a_wrong_key_is_refused(cluster, key):
    with Client(cluster.grpc_address, api_key=key) as client, pytest.raises(RequestError, match="UNAUTHENTICATED"):
        client.generate("x")


def test_a_proxy_setting_does_not_apply_to_loopback(cluster, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with Client(cluster.grpc_address, api_key="key-a", timeout_s=20) as client:
            assert client.generate("x", max_tokens=1).token_ids


def test_health_reflection_and_probes_answer(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=10)
        assert any(response.status == health_pb2.HealthCheckResponse.SERVING for response in status)
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert "kvtier.v1.Inference" in reflection.get_services()
        assert reflection.FindFileContainingSymbol("kvtier.v1.Inference").service[0].method[0].name == "Generate"
    for path in ("healthz", "readyz"):
        with urllib.request.urlopen(f"http://{cluster.http_address}/{path}") as response:
            assert response.status == 200


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_neither_router_nor_service_loads_torch(cluster, client):
    client.generate([{"role": "user", "content": "x"}], max_tokens=1)
    for process in (cluster.router, *cluster.workers):
        assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()


def test_the_generate_command_prints_json_or_text(cluster, client, tmp_path):
    text = "a prompt from a file\r\nwith two lines"
    (tmp_path / "prompt").write_bytes(text.encode("utf-8-sig"))
    expected = client.generate(text, max_tokens=6)
    flags = ["generate", "--router", cluster.grpc_address, "--api-key", "key-a", "--max-tokens", 6]
    printed = json.loads(kvtier(*flags, "--prompt-file", tmp_path / "prompt", "--json").stdout)
    assert (printed["text"], printed["token_ids"], printed["prompt_tokens"]) == (expected.text, expected.token_ids, 36)
    assert printed["cache"]["by_tier"] == {"device": 35, "host": 0, "disk": 0, "peer": 0}
    assert "35 of 36 prompt tokens cached" in kvtier(*flags, "--prompt", text).stderr
    refused = kvtier(*flags, "--prompt", "")
    assert (refused.returncode, refused.stderr.count("\n"), tiers(expected)) == (1, 1, {})
