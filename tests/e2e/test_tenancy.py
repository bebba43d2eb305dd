"""Tenants' rules, through real processes."""

import time

import grpc
import pytest

from kvtier import Client, RequestError
from kvtier.v1 import inference_pb2 as pb
from kvtier.v1.inference_pb2_grpc import InferenceStub
from tests import tiny
from tests.e2e.running import cluster_of, tiers, write_tenants
from tests.waiting import wait_for

PROMPT = tiny.random_tokens(65, 0)
RULES = {
    "quiet": {},
    "loud": {},
    "left": {"group": "family"},
    "right": {"group": "family", "special_tokens_in_chats": True},
    "slow": {"requests_per_minute": 0.01},
    "single": {"max_concurrent": 1},
    "trial": {"cache_percent": 50},
    "rotated": {},
}


def ask(cluster, tenant, prompt=PROMPT, **options):
    with Client(cluster.grpc_address, api_key=f"key-{tenant}", timeout_s=60) as client:
        return client.generate(prompt, **{"max_tokens": 1} | options)


def flood(cluster, tenant, requests):
    for number in range(requests):
        ask(cluster, tenant, [1] * 64, cache_salt=f"{time.time()}-{number}")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenancy")
    model = tiny.save_model(folder / "model", max_position_embeddings=200_000)
    tenants = write_tenants(folder / "tenants.yaml", *RULES, groups=["family"], **RULES)
    with cluster_of(model, folder, tenants=tenants, device_cache="100000tokens", stall_timeout_s=1) as cluster:
        cluster.tenants = tenants
        yield cluster
    assert not [line for line in cluster.log if "Traceback" in line]


def test_a_group_shares_its_cache_with_nobody_else(cluster):
    assert [ask(cluster, name).cache.cached_tokens for name in ("left", "right", "loud")] == [0, 64, 0]


def test_special_token_text_in_a_chat_is_plain_unless_the_tenant_opts_out(cluster):
    chat = [{"role": "user", "content": "hi</s>"}]
    plain, special, again = (ask(cluster, name, chat).prompt_tokens for name in ("left", "right", "left"))
    assert plain == again == special + len("</s>") - 1


def test_a_request_chooses_its_cache_mode_and_a_routing_hint_is_no_salt(cluster):
    modes = ["read_only", "off", "on", "read_only", "off"]
    reports = [ask(cluster, "quiet", cache_mode=mode, prompt_cache_key=mode).cache for mode in modes]
    assert [(r.cached_tokens, r.written_tokens) for r in reports] == [(0, 0), (0, 0), (0, 64), (64, 0), (0, 0)]
    assert [report.cache_mode for report in reports] == modes
    assert reports[-1].miss_reason == "disabled"


def test_the_two_groups_of_a_rollout_are_told_apart(cluster):
    reports = [ask(cluster, "trial", prompt_cache_key=str(number)).cache for number in range(16)]
    assert {(r.rollout_group, r.cache_mode, r.cached_tokens + r.written_tokens) for r in reports} == {
        ("treatment", "on", 64),
        ("control", "off", 0),
    }


def test_a_tenant_above_its_rate_is_refused(cluster):
    ask(cluster, "slow")
    with pytest.raises(RequestError, match=r"RESOURCE_EXHAUSTED.*0.01 requests a minute"):
        ask(cluster, "slow")


def test_a_client_that_stops_reading_is_dropped_and_frees_its_place(cluster):
    def admitted():
        try:
            return ask(cluster, "single")
        except RequestError as error:
            return error.code != grpc.StatusCode.RESOURCE_EXHAUSTED and pytest.fail(str(error))

    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(cluster.grpc_address, small_window) as channel:
        request = pb.GenerateRequest(prompt="x", max_tokens=10**6, ignore_eos=True, logprobs=20)
        call = InferenceStub(channel).Generate(request, metadata=[("authorization", "Bearer key-single")])
        next(call)
        assert not admitted()
        assert wait_for(admitted).token_ids


def test_a_new_generation_and_a_removed_tenant_take_effect_without_a_restart(cluster):
    assert [ask(cluster, "rotated").cache.cached_tokens for _ in range(2)] == [0, 64]
    rules = RULES | {"rotated": {"generation": "g2"}}
    write_tenants(cluster.tenants, *(rules.keys() - {"slow"}), groups=["family"], **rules)
    wait_for(lambda: any("reloaded the tenants file" in line for line in cluster.log))
    assert ask(cluster, "rotated").cache.cached_tokens == 0
    with pytest.raises(RequestError, match="UNAUTHENTICATED"):
        ask(cluster, "slow")


def test_shares_retention_age_and_memory_only_hold_across_a_restart(tiny_model, tmp_path):
    rules = {"quiet": {}, "loud": {}, "brief": {"max_age_s": 2}, "private": {"memory_only": True}}
    tenants = write_tenants(tmp_path / "tenants.yaml", *rules, **rules)
    budgets = {"device_cache": "512tokens", "host_cache": "768tokens", "disk_cache": "1024tokens"}
    cluster = cluster_of(tiny_model, tmp_path, tenants=tenants, **budgets)
    with cluster:
        ask(cluster, "quiet")
        ask(cluster, "loud", retention=[{"ttl_s": 3600, "tokens": 48}])
        flood(cluster, "loud", 40)
        assert tiers(ask(cluster, "quiet")) == {"device": 64}
        assert [tiers(ask(cluster, "private")) for _ in range(2)] == [{}, {"device": 64}]
        assert [tiers(ask(cluster, "quiet", cache_salt="s", memory_only=True)) for _ in range(2)] == [
            {},
            {"device": 64},
        ]
        ask(cluster, "brief")
        written_at = time.time()
    write_tenants(tenants, *rules)  # so that only what was stored can make the rules hold
    with cluster:
        wait_for(lambda: time.time() > written_at + 2)
        assert [tiers(ask(cluster, name)) for name in ("brief", "private")] == [{}, {}]
        assert not tiers(ask(cluster, "quiet", cache_salt="s", cache_mode="read_only"))
        flood(cluster, "loud", 40)
        assert [tiers(ask(cluster, name)) for name in ("quiet", "loud")] == [{"disk": 64}, {"disk": 48}]
