import subprocess
import sys

import psutil
import pytest

from kvtier.core.errors import SetupError
from kvtier_tools.bench.slow_disk import throttled
from kvtier_tools.scratch import tuning
from tests.tools.bench.mock_openai import mock_openai
from tests.waiting import wait_for


def hits(group):
    return [{tier: tokens for tier, tokens in sample["by_tier"].items() if tokens} for sample in group["samples"]]


def test_each_prefix_group_hits_the_tier_that_it_names(bench):
    result = bench("prefix", "--prefix-tokens=320", "--repeats=1")
    device, host, disk = ({tier: 320} for tier in ("device", "host", "disk"))
    assert list(map(hits, result["groups"].values())) == [[{}], [{}], [device] * 3, [{}], [host] * 3, [disk]]
    assert result["same_tokens_as_plain"]
    assert result["options"]["load_policy"] == "always"


def test_a_working_set_of_five_device_pools_is_served_by_all_three_tiers_beside_another_server(bench):
    with mock_openai() as other:
        flags = ["--prefixes=5", "--prefix-tokens=160", "--requests=20"]
        result = bench("working-set", f"--url=other={other.url}", "--local", *flags)
    assert result["device_pool_tokens"] == 192
    assert list(result["servers"]) == ["kvtier", "other"]
    assert set(result["servers"]["kvtier"]["shares"]) == {"device", "host", "disk", "recomputed"}
    assert result["servers"]["kvtier"]["warm"]["median_cached_tokens"] == 160


def test_a_working_set_and_its_tiers_can_be_sized(bench):
    sizes = ["--set-pools=1.3", "--host-pools=0.5", "--disk-pools=0"]
    result = bench("working-set", "--prefixes=13", "--prefix-tokens=448", "--requests=40", *sizes)
    assert (result["device_pool_tokens"], result["host_pool_tokens"]) == (4800, 2400)
    assert set(result["servers"]["kvtier"]["shares"]) == {"device", "host", "recomputed"}
    assert result["servers"]["kvtier"]["shares"]["recomputed"] == pytest.approx(20 / 468, abs=0.001)  # the questions


def test_decoding_is_disturbed_by_what_each_condition_names(bench):
    result = bench("decode", "--prefix-tokens=416", "--context-tokens=32", "--new-tokens=16", "--repeats=1")
    assert [step["context_tokens"] for step in result["steps"]["kvtier"]] == [32, 416]
    assert "8 at once" in result["stdout"]
    host, disk = result["disturbed"].values()
    assert host["undisturbed"]["disturbances"] == disk["undisturbed"]["disturbances"] == 0
    for tier, condition in ("host", host["loads from host"]), ("disk", disk["loads from disk"]):
        assert condition["shares"][tier] > 0.75
        assert len(condition["gaps_ms_by_round"][0]) == 15
    assert host["device hits"]["shares"]["device"] > 0.99
    assert host["snapshots"]["snapshot_blocks"] >= 2 * 416 // 32


def test_the_slow_disk_holds_prefixes_that_no_faster_tier_does(bench):
    groups = bench("slow-disk", "--prefix-tokens=320", "--repeats=2")["groups"]
    assert hits(groups["cold"]) == [{}] * 3
    assert hits(groups["on disk"]) == [{"disk": 320}]
    assert [set(tiers) <= {"disk"} for tiers in hits(groups["on the throttled disk"])] == [True] * 2


def test_no_reuse_pairs_every_round(bench):
    result = bench("no-reuse", "--context-tokens=64", "--concurrency=2", "--repeats=2")
    on, off = result["tokens_per_s_by_round"].values()
    assert len(on) == 2
    assert result["on_over_off_by_round"] == pytest.approx([a / b for a, b in zip(on, off, strict=True)], abs=1e-4)


def test_a_throttled_process_is_continued_even_after_an_error():
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)

        def fail_while_stopped():
            with throttled(process, cpu_share=0):
                wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
                raise KeyError

        with pytest.raises(KeyError):
            fail_while_stopped()
        child.communicate(timeout=60)
    assert child.returncode == 0


def test_only_tuning_variables_reach_a_scratch_cluster(monkeypatch):
    monkeypatch.setenv("KVTIER_DISK_DIRS", "/real/cache")
    monkeypatch.setenv("KVTIER_DISK_COMPRESSION", "on")
    assert tuning() == {"disk_compression": "on"}
    monkeypatch.setenv("KVTIER_LOAD_POLICY", "never")
    with pytest.raises(SetupError, match="KVTIER_LOAD_POLICY: 'never' should be"):
        tuning()
