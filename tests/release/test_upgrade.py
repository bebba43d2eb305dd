"""This code, started once on the release's data folder, tenants file and config, and called by the release's tools.

Each test has prompts of its own, so they pass in any order.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

import kvtier
from tests.release.recorded import RECORDED, RELEASE
from tests.waiting import wait_for

OLD_TOOLS = RELEASE / "client.zip"  # the release's client, stubs and admin command
PYTHON = [sys.executable, "-P"]
BLOCK_SIZE = 8
ANSWERS = RECORDED["answers"]


@dataclass
class Cluster:
    folder: Path
    router: str

    def python(self, *arguments, old):
        environment = os.environ | ({"PYTHONPATH": str(OLD_TOOLS)} if old else {})
        done = subprocess.run([*PYTHON, *arguments], env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def old_admin(self, *arguments):
        flags = ["--router", self.router, "--data-dir", self.folder / "data", "--json"]
        return self.python("-m", "kvtier_tools", "admin", *flags, *arguments, old=True)

    def ask(self, name, tenant, api_key=None):
        """Checks that the answer is the one that the release computed, and returns the cached tokens by tier."""
        recorded = ANSWERS[name]
        with kvtier.Client(self.router, api_key=api_key or f"key-{tenant}", timeout_s=120) as client:
            answer = client.generate(recorded["prompt"], max_tokens=8, logprobs=1, ignore_eos=True)
        assert answer.token_ids == recorded["token_ids"]
        assert [token.logprob for token in answer.logprobs] == pytest.approx(recorded["logprobs"], abs=1e-3)
        return {tier: tokens for tier, tokens in answer.cache.by_tier.items() if tokens}


def reusable_tokens(name):
    return (len(ANSWERS[name]["prompt"]) - 1) // BLOCK_SIZE * BLOCK_SIZE  # a token is a byte


def whole_blocks(name):
    return len(ANSWERS[name]["prompt"]) // BLOCK_SIZE


def blocks_of(receipt):
    assert receipt["confirmed"]
    return receipt["workers"][0]["blocks"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(RELEASE / "deployment.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    shutil.copyfile(RELEASE / "tenants.yaml", folder / "tenants.yaml")
    command, log = [*PYTHON, "-m", "kvtier_tools", "up", "--config", RELEASE / "up.yaml"], folder / "up.log"
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stdout=file, stderr=file) as up:

        def ready():
            assert up.poll() is None, log.read_text()
            return re.search(r"kvtier is ready: gRPC on (\S+),", log.read_text())

        try:
            yield Cluster(folder, wait_for(ready, 300)[1])
            up.terminate()
            assert up.wait(180) == 0, log.read_text()
        finally:
            up.kill()


def test_stored_blocks_are_hit_from_disk_by_their_tenant_alone(cluster):
    assert cluster.ask("plain", "search") == {}
    assert cluster.ask("plain", "acme") == {"disk": reusable_tokens("plain")}


def test_a_group_still_shares_its_blocks(cluster):
    assert cluster.ask("shared", "acme") == {}
    assert cluster.ask("shared", "wiki") == {"disk": reusable_tokens("shared")}


def test_a_purge_that_the_disk_had_not_confirmed_is_carried_out(cluster):
    assert cluster.ask("marked", "acme") == {}
    wait_for(lambda: not (cluster.folder / "data/worker-0/purges.json").exists())


def test_a_tenant_that_the_release_purged_is_served_in_its_new_generation(cluster):
    assert cluster.ask("retired", "initech") == {}
    assert cluster.ask("retired", "initech") == {"device": len(ANSWERS["retired"]["prompt"]) - 1}


def test_a_stored_pin_holds_until_it_is_ended(cluster):
    receipt = cluster.old_admin("unpin", "--tenant", "acme", "--prompt", ANSWERS["pinned"]["prompt"])
    assert blocks_of(receipt) == {"disk": whole_blocks("pinned")}
    assert cluster.ask("pinned", "acme") == {"disk": reusable_tokens("pinned")}


def test_the_old_admin_command_shows_a_healthy_cluster(cluster):
    status = cluster.old_admin("status")
    (worker,) = status["workers"]
    assert status["problems"] == [] and (worker["name"], worker["state"]) == ("worker-0", "serving")
    assert not any(worker["incidents"].values())


def test_the_old_admin_command_pins_and_purges(cluster):
    prompt = ["--tenant", "acme", "--prompt", ANSWERS["spare"]["prompt"]]
    assert blocks_of(cluster.old_admin("pin", *prompt, "--ttl", "12h")) == {"disk": whole_blocks("spare")}
    assert blocks_of(cluster.old_admin("purge", *prompt, "--yes"))["disk"] >= whole_blocks("spare")
    assert cluster.ask("spare", "acme") == {}


def test_the_old_admin_command_lists_and_adds_tenants(cluster):
    listed = cluster.old_admin("tenants")
    assert listed["tenants_version"] == RECORDED["tenants_version"]
    groups = {tenant["id"]: tenant["group"] for tenant in listed["tenants"]}
    assert groups == {"acme": "", "search": "in-house", "wiki": "in-house", "initech": ""}
    assert cluster.ask("plain", "globex", cluster.old_admin("tenants", "add", "globex")["api_key"]) == {}
    lines = (cluster.folder / "tenants.yaml").read_text().splitlines()
    assert set((RELEASE / "tenants.yaml").read_text().splitlines()) < set(lines)


@pytest.mark.parametrize("package", ["old", "new"])
def test_a_program_from_the_old_docs_sees_what_it_saw(cluster, package):
    seen = cluster.python(RELEASE / "program.py", cluster.router, "key-acme", package, old=package == "old")
    assert seen.pop("package") == (str(OLD_TOOLS / "kvtier/__init__.py") if package == "old" else kvtier.__file__)
    expected = dict(RECORDED["program"])
    for report, recorded in zip(seen.pop("reports"), expected.pop("reports"), strict=True):
        steady = {name: value for name, value in recorded.items() if name != "request_id" and not name.endswith("_ms")}
        steady |= {"cached_tokens": 23, "by_tier": steady["by_tier"] | {"device": 23}}  # now all but the last token
        assert recorded.keys() <= report.keys() and {name: report[name] for name in steady} == steady
        assert report["request_id"] and report["ttft_ms"] > 0
    assert seen == expected
