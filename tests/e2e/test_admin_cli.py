"""An operator's day, with the real command against a real cluster."""

import json
import os

import psutil
import pytest

from kvtier import Client, RequestError
from tests.e2e.running import cluster_of, kvtier, tiers, write_tenants
from tests.waiting import wait_for

TEXT = "the quick brown fox jumps over the lazy dog " * 3


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("admin")
    tenants = write_tenants(folder / "tenants.yaml", "acme", "other")
    with cluster_of(tiny_model, folder / "data", workers=2, tenants=tenants) as running:
        running.data_dir = folder / "data"
        yield running


def admin(cluster, *arguments, status=0):
    result = kvtier("admin", *arguments, "--router", cluster.grpc_address, "--data-dir", cluster.data_dir, input="")
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr


def ask(cluster, prompt, key="key-acme"):
    with Client(cluster.grpc_address, api_key=key) as client:
        return client.generate(prompt, max_tokens=1)


def test_a_request_is_found_by_explain_lookup_and_top(cluster):
    report = ask(cluster, f"one {TEXT}").cache
    explained = admin(cluster, "explain", report.request_id)
    assert "new_prefix" in explained and "worker-0" in explained and "worker-1" in explained
    found = admin(cluster, "lookup", "--tenant", "acme", "--prompt", f"one {TEXT}", "--json")
    assert (found["cached_tokens"], found["candidates"][0]["worker"]) == (found["reusable_tokens"], report.worker)
    assert admin(cluster, "lookup", "--tenant", "other", "--prompt", f"one {TEXT}", "--json")["cached_tokens"] == 0
    assert admin(cluster, "top", "--once", "--json")["miss_reasons"]["new_prefix"] >= 1
    assert "equal" in admin(cluster, "verify")
    admin(cluster, "explain", "00000000-1", status=4)


def test_a_warmed_and_pinned_prompt_hits_until_it_is_purged(cluster, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": f"two {TEXT}"}))
    assert admin(cluster, "warm", path, "--tenant", "acme", "--json")["warmed"][0]["added_tokens"]
    prompt = ["--tenant", "acme", "--prompt", f"two {TEXT}"]
    assert "Pinned" in admin(cluster, "pin", *prompt, "--ttl", "10m")
    wait_for(lambda: any(worker["pinned_blocks"] for worker in admin(cluster, "workers", "--json")["workers"]))
    assert tiers(ask(cluster, f"two {TEXT}"))
    assert "Unpinned" in admin(cluster, "unpin", *prompt)
    admin(cluster, "purge", *prompt, status=1)
    assert "No pin ended" in admin(cluster, "unpin", *prompt)
    assert "Nothing was purged" in admin(cluster, "purge", *prompt, "--chat", "--yes")
    purged = admin(cluster, "purge", *prompt, "--yes")
    assert "Purged the prefix" in purged
    report = ask(cluster, f"two {TEXT}").cache
    assert (report.cached_tokens, report.miss_reason) == (0, "purged")
    assert '"verb": "purge"' in (cluster.data_dir / "audit.log").read_text()


def test_a_drained_worker_gets_no_requests_until_it_is_undrained(cluster):
    admin(cluster, "drain", "worker-0")
    assert {ask(cluster, f"{number} drained").cache.worker for number in range(4)} == {"worker-1"}
    assert "draining" in admin(cluster, "status")
    admin(cluster, "undrain", "worker-0")
    admin(cluster, "drain", "worker-1")  # or it would get every request if it has measured itself as the faster
    assert ask(cluster, "again").cache.worker == "worker-0"
    admin(cluster, "undrain", "worker-1")


def test_a_tenant_is_added_switched_off_rotated_and_removed(cluster):
    key = admin(cluster, "tenants", "add", "new", "--json")["api_key"]
    admin(cluster, "cache", "off", "--tenant", "new")
    assert ask(cluster, TEXT, key).cache.miss_reason == "disabled"
    rotated = admin(cluster, "tenants", "rotate", "new", "--yes", "--json")["api_key"]
    assert ask(cluster, TEXT, rotated).cache.cache_mode == "off"
    admin(cluster, "tenants", "remove", "new", "--yes")
    for old in (key, rotated):
        with pytest.raises(RequestError, match="UNAUTHENTICATED"):
            ask(cluster, TEXT, old)
    assert [item["id"] for item in admin(cluster, "tenants", "list", "--json")["tenants"]] == ["acme", "other"]


def test_a_tenants_key_can_do_nothing_and_the_read_only_token_can_only_look(cluster):
    admin(cluster, "status", "--token", "key-acme", status=6)
    read_only = ["--token-file", cluster.data_dir / "secrets" / "admin-read-token"]
    admin(cluster, "status", *read_only)
    admin(cluster, "purge", "--all", "--yes", *read_only, status=6)


def test_the_shell_completes_verbs():
    variables = {"_KVTIER_COMPLETE": "complete_bash", "COMP_WORDS": "kvtier admin un", "COMP_CWORD": "2"}
    assert set(kvtier(env=os.environ | variables).stdout.split()) == {"unpin", "undrain"}


def test_an_operators_drain_outlasts_a_kill_and_a_restart_and_the_drain_of_a_stop_does_not(tiny_model, tmp_path):
    cluster = cluster_of(tiny_model, tmp_path)
    cluster.data_dir = tmp_path
    with cluster:
        admin(cluster, "drain", "worker-0")
        psutil.Process(cluster.workers[0].pid).kill()
    with cluster:  # it starts, though it has no worker that serves
        with pytest.raises(RequestError, match="draining"):
            ask(cluster, TEXT)
        admin(cluster, "undrain", "worker-0")
        assert ask(cluster, TEXT).cache.worker == "worker-0"
    assert not (tmp_path / "worker-0" / "drained").exists()
