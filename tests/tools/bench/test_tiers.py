import json
import mmap
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from typer.testing import CliRunner

from kvtier.core.blocks import Tier
from kvtier.core.errors import SetupError
from kvtier_tools.bench.tiers.run import ratios
from kvtier_tools.cli.main import app
from kvtier_tools.probes import folders as tiers_folders
from kvtier_tools.probes.disk import plan_for, random_blocks, require_same
from kvtier_tools.probes.driver import TierDriver, chain
from kvtier_tools.probes.folders import disk_caveats, drop_page_cache
from kvtier_tools.probes.turns import take_turns


@pytest.fixture(autouse=True)
def _restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def bench(*flags):
    return CliRunner().invoke(app, ["bench", "tiers", "--rounds", "1", "--blocks", "4", *map(str, flags)])


def test_every_part_without_a_cluster_is_measured_and_nothing_is_left_but_the_result(tiny_model, tmp_path):
    children = set(psutil.Process().children())
    parts = "--parts=disk,copy,compression,startup,encryption"
    result = bench(parts, "--model", tiny_model, "--startup-blocks", 600, "--data-dir", tmp_path, "--out", tmp_path)
    assert result.exit_code == 0, result.exception
    assert sorted(path.name for path in tmp_path.iterdir()) == ["tiers.json", "tiers.png"]
    report = json.loads((tmp_path / "tiers.json").read_text())
    assert set(report["disk"]["read"]) == set(report["disk"]["write"]) == {"kvtier", "plain file"}
    assert report["compression"]["raw_bytes"] == 512 * 2 * 2 * 2 * 16 * 2
    assert [store["blocks"] for store in report["startup"]["stores"]] == [60, 600]
    assert set(report["encryption"]["read"]) == {"kvtier", "kvtier, encrypted"}
    assert len(report["ratios"]) >= 7
    assert "600 blocks is ready in" in result.stdout
    for name, ratio in report["ratios"].items():
        assert ratio > 0
        assert name in result.stdout
    assert set(psutil.Process().children()) <= children


def test_kept_stores_are_filled_once_and_one_that_lost_blocks_is_no_result(tmp_path):
    flags = ("--parts", "startup", "--startup-blocks", 5000, "--keep-stores", tmp_path, "--json")
    first = bench(*flags)
    assert first.exit_code == 0, first.exception
    assert "filling" in first.stderr
    shutil.rmtree(tmp_path / "kvtier-startup-5000" / "disk")
    second = bench(*flags)
    assert "filling" not in second.stderr
    assert "500 blocks in" in second.stderr
    assert "advertises 0 blocks instead of 5,000" in str(second.exception)


def test_the_driver_refuses_blocks_from_the_wrong_tier_or_with_other_bytes(tmp_path):
    data, blocks = random_blocks(5, 4096), chain(0, 5)
    with TierDriver([tmp_path], plan_for(data)) as driver:
        driver.start()
        driver.host[driver.offer(blocks)] = data
        driver.release()
        with pytest.raises(SetupError, match="the disk tier gave back only 0 of 5"):
            driver.fetch(blocks, Tier.DISK)
        driver.restart_cold()
        assert not driver.host.any()
        slots = driver.fetch(blocks, Tier.DISK)
        require_same("it", driver.host, slots, data)
        driver.host[slots[3], -1] ^= 1
        with pytest.raises(SetupError, match="changed the bytes of 1 of 5"):
            require_same("it", driver.host, slots, data)


def test_pages_that_cannot_be_dropped_are_noticed(tmp_path):
    (tmp_path / "file").write_bytes(os.urandom(1 << 20))
    with (tmp_path / "file").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
        memory.read()
        assert drop_page_cache([tmp_path]) == 1


@pytest.mark.parametrize(
    ("kind", "cached_share", "words"), [("tmpfs", 1, "is on tmpfs"), ("zfs", 0.5, "50% of the files"), ("ext4", 0, "")]
)
def test_speeds_that_are_not_a_disks_get_a_note(kind, cached_share, words, tmp_path, monkeypatch):
    monkeypatch.setattr(tiers_folders, "file_system_type", lambda _: kind)
    notes = disk_caveats([tmp_path], cached_share)
    assert [words in note for note in notes] == ([True] if words else [])


def test_each_round_has_another_contender_first():
    order = []
    assert take_turns("abc", range(4), lambda name, number: order.append(name) or number)["b"] == [0, 1, 2, 3]
    assert "".join(order) == "abc" + "bca" + "cab" + "abc"


def test_lmcache_counts_at_its_best_setting_for_each_comparison():
    def speeds(**rates):
        return {name.replace("_", " "): {"bytes_per_s": rate} for name, rate in rates.items()}

    disk = {
        "lmcache_version": "0.5.7",
        "write": speeds(kvtier=8, plain_file=10, LMCache_a=4, LMCache_b=2),
        "unsynced_write": speeds(LMCache_a=16, LMCache_b=32),
        "read": speeds(kvtier=6, plain_file=10, LMCache_a=3, LMCache_b=12),
    }
    assert [ratio for _, ratio in ratios({"disk": disk})] == [0.8, 0.6, 2, 0.25, 0.5]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--parts", "disk,tape"], "--parts has 'tape'"),
        (["--parts", "disk", "--lmcache", __file__], "cannot be run"),
        (["--parts", "disk", "--lmcache", sys.executable], "No module named 'lmcache'"),
        (["--parts", "startup", "--startup-blocks", 10**8], "measuring needs"),
    ],
)
def test_bad_input_gets_one_line(flags, words, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    result = bench("--data-dir", tmp_path, *flags)
    assert isinstance(result.exception, SetupError)
    assert words in str(result.exception)
    assert not list(tmp_path.iterdir())


def test_neither_the_command_line_nor_the_measured_start_imports_torch():
    code = "import sys, kvtier_tools.cli.main, kvtier_tools.bench.tiers.startup; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
