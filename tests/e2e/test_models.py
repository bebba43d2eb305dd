"""Adapters, grammars and several base models behind one router."""

import asyncio
import contextlib
import json

import pytest

from kvtier import AsyncClient, Client, RequestError
from tests import tiny
from tests.adapters import peft_greedy, save_adapter
from tests.e2e.running import SMALL_FLAGS, cluster_of, server, write_tenants

PROMPT = tiny.random_tokens(65, 0)


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    first, second = (save_adapter(tiny_model, folder / str(seed), seed) for seed in (1, 2))
    return {"first": str(first), "second": str(second), "alias": str(first)}


@pytest.fixture(scope="module")
def cluster(tiny_model, adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with cluster_of(tiny_model, folder, adapters=adapters, tenants=write_tenants(folder / "t", "a", "b")) as cluster:
        yield cluster


async def test_adapters_in_one_batch_answer_as_peft_does_cold_and_cached(cluster, adapters, tiny_model):
    expected = [tiny.plain_greedy(tiny_model, PROMPT, 8)]
    expected += [peft_greedy(tiny_model, adapters[name], PROMPT, 8) for name in ("first", "second")]
    assert len(set(map(tuple, expected))) == 3
    async with AsyncClient(cluster.grpc_address, api_key="key-a") as client:
        for cached_tokens in (0, 64):
            asks = [client.generate(PROMPT, model=m, max_tokens=8, ignore_eos=True) for m in ("", "first", "second")]
            answers = await asyncio.gather(*asks)
            assert [(a.token_ids, a.cache.cached_tokens) for a in answers] == [(ids, cached_tokens) for ids in expected]


def test_an_adapters_blocks_follow_its_content_and_reach_no_other_tenant_or_salt(cluster):
    def cached(tenant, model, cache_salt=""):
        with Client(cluster.grpc_address, api_key=f"key-{tenant}") as client:
            return client.generate(PROMPT[::-1], model=model, cache_salt=cache_salt, max_tokens=1).cache.cached_tokens

    asks = [("a", "first"), ("a", "alias"), ("a", "tiny", "first"), ("b", "first"), ("b", "first", "a")]
    assert [cached(*ask) for ask in asks] == [0, 64, 0, 0, 0]


def test_a_schema_is_enforced_over_grpc(cluster):
    properties = {"ok": {"type": "boolean"}, "colour": {"enum": ["red", "猫"]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    with Client(cluster.grpc_address, api_key="key-a") as client:
        for seed in range(5):
            answer = client.generate("x", json_schema=schema, temperature=2, seed=seed, model="first")
            assert json.loads(answer.text) in [{"ok": ok, "colour": c} for ok in (True, False) for c in ("red", "猫")]
            assert answer.finish_reason == "stop"


def test_one_router_serves_several_base_models(tiny_model, tmp_path):
    models = {"llama": tiny_model, "gpt2": tiny.save_model(tmp_path / "model", "gpt2")}
    (tmp_path / "token").write_text("t" * 32)
    with contextlib.ExitStack() as stack:

        def start(name, *flags):
            shared = ["--data-dir", tmp_path / name, "--worker-token-file", tmp_path / "token", "--grpc-port=0"]
            return stack.enter_context(server(tmp_path / f"{name}.log", *flags, *shared))

        workers = [start(n, "worker", "--model", m, "--served-model-name", n, *SMALL_FLAGS) for n, m in models.items()]
        addresses = ",".join(worker.wait_for_line(r"serving on (\S+)")[1] for worker in workers)
        router = start("router", "router", "--worker-addresses", addresses, "--http-port=0")
        client = stack.enter_context(Client(router.wait_for_line(r"(?s)gRPC on (\S+),.* is in.* is in")[1]))
        for name, folder in models.items():
            answer = client.generate(PROMPT, model=name, max_tokens=4, ignore_eos=True)
            assert (answer.token_ids, answer.cache.cached_tokens) == (tiny.plain_greedy(folder, PROMPT, 4), 0)
        with pytest.raises(RequestError, match="name a model"):
            client.generate(PROMPT)
