"""The admin service of two real routers, over two real workers."""

import contextlib
import hashlib
import json
import urllib.request
from types import SimpleNamespace

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvtier import Client, RequestError
from kvtier.runtime.datadir import read_secret
from kvtier.v1 import admin_pb2 as pb
from tests import tiny
from tests.e2e.running import cluster_of, server, tiers, write_tenants
from tests.router.admin_rig import Admin, problems
from tests.waiting import wait_for

NAMES = ["status", "bodies", "prefix", "pins", "away", "bystander"]
TEXT = "You answer questions about the harbour's tides, and about nothing else."


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("admin")
    tenants = write_tenants(folder / "tenants.json", *NAMES)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(cluster_of(tiny_model, folder, workers=2, tenants=tenants))
        flags = ["--data-dir", folder, "--tenants", tenants, "--grpc-port=0", "--http-port=0"]
        workers = ["--worker-addresses", ",".join(cluster.worker_addresses)]
        second = stack.enter_context(server(folder / "second.log", "router", *workers, *flags))
        addresses = [cluster.grpc_address, second.wait_for_line(r"gRPC on (\S+),")[1]]
        second.wait_for_line(r"(?s) is in.* is in")
        channels = [stack.enter_context(grpc.insecure_channel(address)) for address in addresses]
        admins = [Admin(channel, read_secret(folder / "secrets/admin-token")) for channel in channels]
        yield SimpleNamespace(cluster=cluster, addresses=addresses, channel=channels[0], admins=admins, admin=admins[0])
        assert "Traceback" not in second.log.read_text() + "\n".join(cluster.log)


def generate(fleet, tenant, tokens, router=0):
    with Client(fleet.addresses[router], api_key=f"key-{tenant}") as client:
        return client.generate(tokens, max_tokens=1)


def prompt(tenant, tokens):
    return pb.Prompt(tenant=tenant, tokens={"ids": tokens})


def held(fleet, asked):
    """The tokens that each worker has."""
    matches = {item.worker: item.match for item in fleet.admin.Lookup(prompt=asked).candidates}
    return [match.device + match.host + match.disk for _, match in sorted(matches.items())]


def used(fleet, worker, tier):
    return next((item.used_blocks for item in fleet.admin.Status().workers[worker].tiers if item.tier == tier), None)


def warm_both(fleet, asked):
    for worker in ("worker-0", "worker-1"):
        fleet.admin.Warm(prompt=asked, worker=worker)


def test_either_router_reports_explains_and_verifies_for_both(fleet):
    assert "kvtier.v1.Admin" in ProtoReflectionDescriptorDatabase(fleet.channel).get_services()
    request_id = generate(fleet, "status", tiny.random_tokens(50, 0), router=1).cache.request_id
    first, second = (admin.Status() for admin in fleet.admins)
    assert [item.id for item in first.routers] == [item.id for item in reversed(second.routers)]
    assert request_id.startswith(f"{first.routers[1].id}-") and first.routers[1].traffic.requests == 1
    assert [(item.name, item.state) for item in first.workers] == [("worker-0", "serving"), ("worker-1", "serving")]
    explanation = fleet.admin.Explain(request_id=request_id)
    assert (explanation.tenant, explanation.prompt_tokens, len(explanation.candidates)) == ("status", 50, 2)
    assert [item.equal for item in fleet.admin.Verify().verdicts] == [True] * 4


@pytest.mark.parametrize(
    ("kind", "path", "body"),
    [
        ("openai_body", "completions", {"prompt": TEXT}),
        (
            "openai_body",
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]},
        ),
        ("anthropic_body", "messages", {"system": TEXT, "messages": [{"role": "user", "content": "潮"}]}),
    ],
)
def test_a_warmed_body_is_a_full_hit_when_a_client_sends_it(fleet, kind, path, body):
    text = json.dumps(body | {"max_tokens": 1, "model": "tiny", "cache_salt": path})
    asked = pb.Prompt(tenant="bodies", **{kind: text})
    warmed = fleet.admin.Warm(prompt=asked)
    reusable = fleet.admin.Lookup(prompt=asked).reusable_tokens
    assert warmed.added_tokens >= reusable > 60
    url = f"http://{fleet.cluster.http_address}/v1/{path}"
    request = urllib.request.Request(url, text.encode(), {"x-api-key": "key-bodies"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        report = json.load(answer)["kvtier"]
    assert (report["worker"], report["cached_tokens"]) == (warmed.worker, warmed.prompt_tokens - 1)


def test_a_prefix_is_purged_from_a_token_on_with_all_that_follows_it(fleet):
    tokens = tiny.random_tokens(81, 1)
    mine, theirs = prompt("prefix", tokens), prompt("bystander", tokens)
    for asked in (mine, theirs):
        warm_both(fleet, asked)
    wait_for(lambda: held(fleet, mine) == held(fleet, theirs) == [80, 80])
    receipt = fleet.admins[1].Purge(prefix=prompt("prefix", tokens[:40]), from_token=20)
    assert receipt.confirmed and [max(item.blocks.values()) for item in receipt.workers] == [8, 8]
    assert generate(fleet, "prefix", tokens).cache.cached_tokens == 16
    assert held(fleet, theirs) == [80, 80]


def test_a_prompt_is_computed_pinned_prefetched_and_unpinned(fleet):
    asked = prompt("pins", tiny.random_tokens(41, 2))
    (worker,) = (receipt := fleet.admin.Pin(prompt=asked, ttl_s=600)).workers
    number = int(worker.name[-1])
    assert receipt.confirmed, receipt
    wait_for(lambda: fleet.admin.Status().workers[number].pinned_blocks == 5)
    for seed in range(10, 13):
        fleet.admin.Warm(prompt=prompt("pins", tiny.random_tokens(200, seed)), worker=worker.name)
    moved = fleet.admin.Warm(prompt=asked, prefetch_tier="device", worker=worker.name)
    assert (moved.found.host + moved.found.disk, moved.added_tokens) == (40, 40)
    assert tiers(generate(fleet, "pins", list(asked.tokens.ids))) == {"device": 40}
    assert fleet.admins[1].Unpin(tenant="pins").confirmed
    wait_for(lambda: not fleet.admin.Status().workers[number].pinned_blocks)


def test_a_drained_worker_gets_no_requests_from_any_router_until_it_is_undrained(fleet):
    tokens = tiny.random_tokens(50, 3)
    worker = generate(fleet, "status", tokens).cache.worker
    assert fleet.admin.Drain(worker=worker, wait_s=60).confirmed
    assert worker not in {generate(fleet, "status", tokens, router).cache.worker for router in (0, 1)}
    assert fleet.admins[1].Drain(worker=worker, undrain=True).confirmed
    assert fleet.admins[1].Warm(prompt=prompt("status", tokens), worker=worker).worker == worker
    wait_for(lambda: fleet.admin.Status().routers[0].serving_workers == 2)


def test_a_tenant_is_added_switched_off_and_removed_on_both_routers(fleet):
    tokens, digest = tiny.random_tokens(50, 4), hashlib.sha256(b"key-new").hexdigest()
    assert fleet.admin.EditTenant(action="ACTION_ADD", id="new", api_key_sha256=digest).confirmed
    assert generate(fleet, "new", tokens, router=1).cache.written_tokens == 50
    assert fleet.admin.SwitchCache(tenant="new", mode="CACHE_MODE_OFF").confirmed
    assert generate(fleet, "new", tokens, router=1).cache.miss_reason == "disabled"
    receipt = fleet.admin.EditTenant(action="ACTION_REMOVE", id="new")
    assert receipt.confirmed and max(count for item in receipt.workers for count in item.blocks.values()) == 7
    with pytest.raises(RequestError, match="UNAUTHENTICATED"):
        generate(fleet, "new", tokens, router=1)


def test_a_worker_that_was_away_for_a_purge_is_named_and_drops_the_blocks_when_it_returns(fleet):
    assert fleet.admin.Purge(all=True).confirmed
    wait_for(lambda: used(fleet, 1, "disk") == 0)
    tokens = tiny.random_tokens(81, 5)
    mine, theirs = prompt("away", tokens), prompt("bystander", tokens[:33])
    for asked in (mine, theirs):
        warm_both(fleet, asked)
    fleet.cluster.workers[1].terminate()
    fleet.cluster.workers[1].wait(60)

    receipt = fleet.admins[1].Purge(tenant="away")
    assert not receipt.confirmed and list(problems(receipt.workers)) == ["worker-1"]
    assert receipt.workers[0].blocks["host"] == 10 and len(receipt.routers) == 2 and not problems(receipt.routers)
    assert {item.tenants_version for item in fleet.admin.Status().routers} == {receipt.tenants.version}
    report = generate(fleet, "away", tokens).cache
    assert (report.cached_tokens, report.miss_reason) == (0, "purged")

    fleet.cluster.restart_worker(1)
    fleet.cluster.wait_ready()
    wait_for(lambda: fleet.admin.Status().workers[1].indexed_blocks == used(fleet, 1, "disk") == 4)
    assert held(fleet, theirs) == [32, 32]
