"""The same answer from every tier. The CUDA cases are for `make test-gpu`."""

import asyncio
import random

import pytest
import torch

from kvtier import AsyncClient, Client
from kvtier.core.errors import SetupError
from kvtier.core.units import GIB, MIB
from kvtier_tools.probes.process import worker_memory_bytes
from kvtier_tools.scratch import load_tokenizer, logbook_tokens
from kvtier_workers.checkpoint import find_model
from kvtier_workers.cpu_kernels.build import compiled_kernels
from kvtier_workers.settings import DEFAULT_MODEL
from tests import tiny
from tests.e2e.running import cluster_of, tiers

BF16_TOLERANCE = 0.15  # on log-probabilities, against transformers in float32; these logits span about 6


def through_every_tier(cluster, prompts, filler, **options):
    """Yields (tier, answers): cold and from each tier, for the first prompt alone and for the others in a batch."""

    async def ask_all(some):
        async with AsyncClient(cluster.grpc_address) as client:
            return await asyncio.gather(*(client.generate(p, ignore_eos=True, **options) for p in some))

    def ask():
        return asyncio.run(ask_all(prompts[:1])) + asyncio.run(ask_all(prompts[1:]))

    with cluster:
        yield None, ask()
        yield "device", ask()
        with Client(cluster.grpc_address) as client:
            client.generate(filler, max_tokens=1)
        yield "host", ask()
    with cluster:
        yield "disk", ask()


def test_the_real_model_gives_the_greedy_tokens_of_transformers_within_its_memory(tmp_path):
    try:
        folder = find_model(DEFAULT_MODEL)
    except SetupError as error:
        pytest.skip(str(error))
    tokenizer = load_tokenizer(folder)
    prompts = [[1000 + seed, *logbook_tokens(tokenizer, 99 + seed, seed)] for seed in range(4)]
    assert len({prompt[0] for prompt in prompts}) == 4
    expected = [tiny.plain_greedy(folder, prompt, 8) for prompt in prompts]
    budgets = {"block_size": 32, "device_cache": "768tokens", "host_cache": "96MiB", "disk_cache": "128MiB"}
    cluster = cluster_of(folder, tmp_path, dtype="float32", **budgets)
    weights_bytes = 4 * tiny.plain_model(folder).num_parameters()
    for tier, answers in through_every_tier(cluster, prompts, list(range(768)), max_tokens=8):
        assert [answer.token_ids for answer in answers] == expected
        assert [tiers(answer) for answer in answers] == [{tier: len(prompt) - 1} if tier else {} for prompt in prompts]
        assert (worker_memory_bytes(cluster.workers[0].pid) or 0) <= weights_bytes + (34 + 96) * MIB + GIB


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_logits_are_within_tolerance_from_every_tier(device, tmp_path):
    shape = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.06, "max_position_embeddings": 1024}
    folder = tiny.save_model(tmp_path / "model", **shape)
    prompts = [tiny.random_tokens(100 + seed, seed) for seed in range(4)]
    budgets = {"block_size": 32, "device_cache": "768tokens", "host_cache": "3072tokens"}
    cluster = cluster_of(folder, tmp_path, device=device, dtype="bfloat16", **budgets)
    for tier, answers in through_every_tier(cluster, prompts, tiny.random_tokens(768, 9), max_tokens=8, logprobs=20):
        for prompt, answer in zip(prompts, answers, strict=True):
            assert tiers(answer) == ({tier: len(prompt) - 1} if tier else {})
            expected = tiny.plain_logits(folder, prompt + answer.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
            for token, row in zip(answer.logprobs, expected, strict=True):
                assert (torch.tensor(list(token.top.values())) - row[list(token.top)]).abs().max() <= BF16_TOLERANCE
    attention = "triton" if device == "cuda" else "compiled" if compiled_kernels() else "gathered"
    assert any(f"{attention} attention" in line for line in cluster.log)
    assert any(f"CUDA graphs: {'on' if device == 'cuda' else 'off'}" in line for line in cluster.log)


@pytest.mark.gpu
def test_by_default_the_device_pool_takes_most_of_the_free_vram(tmp_path):
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=16, head_dim=128, num_key_value_heads=4)
    free_bytes, _ = torch.cuda.mem_get_info()
    with cluster_of(folder, tmp_path, device="cuda", device_cache="auto", block_size=32) as cluster:
        assert torch.cuda.mem_get_info()[0] < free_bytes / 4
        with Client(cluster.grpc_address) as client:
            assert len(client.generate(tiny.random_tokens(500, 0), max_tokens=8, ignore_eos=True).token_ids) == 8
    assert any("CUDA graphs: on" in line for line in cluster.log)  # the pool left room for them


@pytest.mark.parametrize(
    ("budgets", "evicted", "restarted"),
    [
        ({"host_cache": "0"}, {"disk": 99}, {"disk": 99}),
        ({"disk_cache": "0"}, {"host": 99}, {}),
        ({"host_cache": "0", "disk_cache": "0"}, {}, {}),
    ],
)
def test_a_tier_can_be_off(tiny_model, tmp_path, budgets, evicted, restarted):
    prompt = tiny.random_tokens(100, 0)
    tour = through_every_tier(cluster_of(tiny_model, tmp_path, **budgets), [prompt], [7] * 256, max_tokens=4)
    answers = [answer for _, (answer,) in tour]
    assert [tiers(answer) for answer in answers] == [{}, {"device": 99}, evicted, restarted]
    assert [answer.token_ids for answer in answers] == [tiny.plain_greedy(tiny_model, prompt, 4)] * 4


def test_new_weights_under_the_old_name_hit_nothing(tmp_path):
    prompt = tiny.random_tokens(100, 0)
    for seed in range(2):
        tiny.save_model(tmp_path / "model", seed=seed)
        with cluster_of(tmp_path / "model", tmp_path) as cluster, Client(cluster.grpc_address) as client:
            assert client.generate(prompt, max_tokens=1).cache.cached_tokens == 0


def test_a_host_tier_of_half_a_pool_serves_a_working_set_of_1_3_pools_and_a_small_disk_restarts_warm(
    tiny_model, tmp_path
):
    prompts = [[seed, *tiny.random_tokens(80, seed)] for seed in range(13)]  # 13 times 10 blocks, and a token
    in_order = list(range(13))

    def ask(client, indexes):
        answers = [client.generate(prompts[index], max_tokens=1) for index in indexes]
        assert [answer.token_ids for answer in answers] == [expected[index] for index in indexes]
        return [tiers(answer) for answer in answers]

    expected = [tiny.plain_greedy(tiny_model, prompt, 1) for prompt in prompts]
    budgets = {"device_cache": "800tokens", "host_cache": "400tokens"}
    with cluster_of(tiny_model, tmp_path, disk_cache="0", **budgets) as cluster, Client(cluster.grpc_address) as client:
        assert ask(client, in_order) == [{}] * 13
        hits = ask(client, 2 * in_order + random.Random(0).choices(in_order, k=26))
    assert [sum(hit.values()) for hit in hits] == [80] * 52
    assert {tier for hit in hits for tier in hit} == {"device", "host"}

    cluster = cluster_of(tiny_model, tmp_path, disk_cache="400tokens", **budgets)
    with cluster, Client(cluster.grpc_address) as client:
        ask(client, in_order)
    with cluster, Client(cluster.grpc_address) as client:
        assert ask(client, [12, 11, 10]) == [{"disk": 80}] * 3
