import asyncio
import importlib.util
import json
import pkgutil
import subprocess
import sys
import zipfile
from unittest import mock

import psutil
import pytest

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier.core.units import GIB
from kvtier_tools.gpu_report import floors
from kvtier_tools.gpu_report.gpu_tests import ROOT, files_with_gpu_tests, run_gpu_tests
from kvtier_tools.gpu_report.plan import LIMIT_S, ON_CPU, ON_GPU, PARTS, Journal, Part, budget_s, random_tokens
from kvtier_tools.gpu_report.report import comparisons, tables
from kvtier_tools.gpu_report.serving import empty_device_pool
from kvtier_tools.gpu_report.supervisor import Supervisor
from tests.e2e.running import all_gone, cluster_of, tiers

GPU_MARK = "pytest.mark." + "gpu"  # in one piece, it would make this a file with GPU tests


def test_plain_transformers_is_timed_only_on_lengths_that_it_has_run_before(tmp_path, monkeypatch):
    lengths = []
    model = mock.Mock(next_token=lambda prompt: lengths.append(len(prompt)), decode_step_s=lambda *_: 0.0)
    monkeypatch.setattr(floors, "PlainModel", lambda *_: model)
    monkeypatch.setattr(floors, "ms_since", lambda _: 1 if lengths.count(lengths[-1]) > 1 else 1000)
    floors.measure_plain(ON_CPU, tmp_path, journal := Journal(tmp_path))
    assert [figures["ttft_ms"] for figures in journal.read()["plain"]["ttft"].values()] == [1, 1, 1]


def test_whichever_parts_hang_each_gets_its_least_time_and_all_end_within_the_limit():
    assert LIMIT_S < 8 * 60
    for hanging in range(2 ** len(PARTS)):
        left_s = LIMIT_S
        for index, part in enumerate(PARTS):
            seconds = budget_s(part, list(PARTS[index + 1 :]), left_s, LIMIT_S)
            assert max(part.least_s, 1) <= seconds <= left_s
            left_s -= seconds if hanging >> index & 1 else 1


SCRIPT = """
import json, os, subprocess, sys, time
name, scratch = sys.argv[1:]
def record(key, value):
    with open(f"{scratch}/journal.jsonl", "a") as file:
        file.write(f"\\n{json.dumps([[name, key], value])}\\n")
record("began", True)
if name == "hangs":
    record("child", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], process_group=0).pid)
    time.sleep(600)
if name == "dies":
    print('[["dies", "cut', end="", file=open(f"{scratch}/journal.jsonl", "a"), flush=True)
    os.kill(os.getpid(), 9)
while "began" not in json.load(open(f"{scratch}/report.json")).get(name, {}):
    time.sleep(0.05)
record("saw", list(json.load(open(f"{scratch}/report.json"))["parts"].values())[0]["status"])
"""


def test_a_part_that_hangs_or_dies_keeps_its_figures_and_loses_no_other(tmp_path):
    parts = [Part("hangs", "", 0, 5), Part("dies", "", 0, 100), Part("works", "", 0, 100)]
    supervisor = Supervisor(tmp_path, tmp_path, lambda name, *_: [sys.executable, "-c", SCRIPT, name, tmp_path])
    report = supervisor.run(parts, LIMIT_S)
    assert [part["status"] for part in report["parts"].values()] == ["out of time", "failed", "ok"]
    assert report["dies"] == {"began": True}
    assert report["works"] == {"began": True, "saw": "out of time"}
    assert all_gone([process for process in psutil.process_iter() if process.pid == report["hangs"]["child"]])
    assert json.loads((tmp_path / "report.json").read_text()) == report
    assert "failed: exit status -9" in (tmp_path / "report.md").read_text()


def figures_of_a_card():
    def hit(ms):
        return {"median_ttft_ms": ms, "token_ids": [7], "right_tier": True}

    return {
        "parts": {},
        "plan": vars(ON_GPU).copy(),
        "model": {"token_bytes": 2**17, "weight_bytes": 15e9, "token_flop": 14e9, "pair_flop": 2**19},
        "floors": {
            "flop_per_s": 800e12,
            "memory_bytes_per_s": 3e12,
            "to_device_bytes_per_s": 50e9,
            "file_bytes_per_s": 2e9,
        },
        "copies": {
            "engine": {"to_device": {"bytes_per_s": 46e9, "plain_bytes_per_s": 49e9}},
            "connector": {"to_device": {"bytes_per_s": 46e9, "plain_bytes_per_s": 52e9}},
        },
        "decode": {"1": {"median_step_ms": 7.4}, "128": {"median_step_ms": 9.2}},
        "ttft": {"32768": {"cold": hit(1800), "device": hit(14), "host": hit(125)}},
        "plain": {"ttft": {"32768": {"ttft_ms": 2000, "token_id": 7}}},
    }


def host_hit(figures):
    (row,) = (row for row in comparisons(figures)["ttft"] if (row["prefix_tokens"], row["source"]) == (32768, "host"))
    return row["over_copy_and_device_hit"]


def test_floors_and_ratios_are_those_worked_out_by_hand():
    figures = figures_of_a_card()
    rows = comparisons(figures)
    floors_ms = [row["floor_ms"] for row in rows["ttft"] if row["prefix_tokens"] == 32768]
    assert floors_ms == pytest.approx([573.8 + 352.3, 6.43, 85.9 + 6.43, 2147.5 + 6.43], rel=1e-3)
    assert [row["floor_ms"] for row in rows["decode"]] == pytest.approx([5.008, 5.134, 6.074], rel=1e-3)
    assert rows["ttft"][4]["over_plain"] == 0.9 and rows["ttft"][4]["same_token"]
    assert [row["share"] for row in rows["copies"]] == pytest.approx([46 / 50, None, 46 / 52, None])
    one, missing, many = (row["over_floor"] for row in rows["decode"])
    assert [one, many] == pytest.approx([7.4 / 5.008, 9.2 / 6.074], rel=1e-3) and missing is None
    assert host_hit(figures) == pytest.approx(125 / (85.9 + 14), rel=1e-3)


def test_a_hit_from_the_wrong_tier_is_not_compared_with_its_copy():
    figures = figures_of_a_card()
    figures["ttft"]["32768"]["host"]["right_tier"] = False
    assert host_hit(figures) is None


def test_a_report_from_a_cpu_says_so():
    figures = figures_of_a_card()
    figures["plan"]["on_gpu"] = False
    assert "torch sees no GPU" in tables(figures | {"comparisons": comparisons(figures)})


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_each_part_names_a_function(part):
    assert callable(pkgutil.resolve_name(f"kvtier_tools.gpu_report.{part.function}"))


@pytest.mark.parametrize("lost", ["plan", "model", "floors", "copies", "decode", "ttft", "plain"])
def test_the_table_can_be_written_without_any_one_part(lost):
    figures = figures_of_a_card()
    del figures[lost]
    rows = comparisons(figures)
    text = tables(figures | {"comparisons": rows})
    assert ("1,800" in text) == (lost not in ("plan", "ttft"))


TESTS = f"""
import os, pathlib, pytest, time
HERE = pathlib.Path(__file__).parent
pytestmark = {GPU_MARK}
def test_passes(): pass
def test_whole_card():
    "mem_get_info"
    before = (HERE / "ran").read_text()
    time.sleep(0.5)
    assert (HERE / "ran").read_text() == before
def test_crashes(): os._exit(1)
def test_fails(): assert False
@pytest.mark.parametrize("n", range(6))
def test_counts(n):
    time.sleep(0.2)
    with (HERE / "ran").open("a") as file:
        file.write(str(n))
"""


@pytest.mark.parametrize("runners", [1, 2])
def test_each_gpu_test_runs_once_even_after_one_has_killed_its_runner(tmp_path, runners):
    (tests := tmp_path / "tests").mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tests / "test_a.py").write_text(TESTS)
    (tests / "test_broken.py").write_text(f"import absent  # {GPU_MARK}")
    (tests / "test_other.py").write_text("import absent")
    (tests / "ran").touch()
    journal = Journal(tmp_path)
    journal.record("machine", value={"cores": 2 * runners, "vram_bytes": 80 * GIB})
    with pytest.raises(SetupError, match="3 of 11 failed"):
        run_gpu_tests(ON_GPU, tmp_path, journal, tmp_path)
    assert {name: outcome for name, outcome in journal.read()["tests"].items() if outcome != "passed"} == {
        "tests/test_a.py::test_crashes": "unfinished",
        "tests/test_a.py::test_fails": "failed",
        "tests/test_broken.py": "failed",
    }
    assert sorted((tests / "ran").read_text()) == list("012345")


def test_no_gpu_test_is_in_a_file_that_the_report_leaves_out():
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-qq", "-p", "no:cacheprovider"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    files = {ROOT / line.partition(":")[0] for line in lines if line.startswith("tests/")}
    assert files == set(files_with_gpu_tests(ROOT))


def test_a_filler_empties_the_device_pool_even_if_it_is_cancelled_early(tmp_path):
    sizes = {"block_size": 32, "device_cache": "16384tokens", "host_cache": "4096tokens", "disk_cache": "0"}
    prompt = random_tokens("prompt", 260)
    with cluster_of("random:tiny", tmp_path, max_batch_tokens=1, **sizes) as cluster, Client(cluster.grpc_address) as c:
        c.generate(prompt, max_tokens=1)
        asyncio.run(empty_device_pool(cluster.grpc_address, 16384, admission_s=3))  # it would take 16,383 steps
        assert tiers(c.generate(prompt, max_tokens=1)) == {"host": 259}


@pytest.fixture(scope="module")
def gpu_wheels():
    spec = importlib.util.spec_from_file_location("gpu_wheels", ROOT / "tools/gpu_wheels.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def wheel(folder, name, version, *needs):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as files:
        files.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
    return path


def test_the_wheels_must_be_complete_and_small(gpu_wheels, tmp_path, monkeypatch):
    wheels = [
        wheel(tmp_path, "a", "1.0", "B_b>=2", "numpy", "c; extra == 'more'", "d; python_version < '3.12'"),
        wheel(tmp_path, "b.b", "2.0"),
    ]
    gpu_wheels.check(wheels, ["a", "torch"], "3.12")
    for some, needs, python, missing in (
        (wheels[:1], [], "3.12", "a needs B_b>=2"),
        (wheels, ["a>1"], "3.12", "kvtier needs a>1"),
        (wheels, [], "3.11", "a needs d"),
    ):
        with pytest.raises(gpu_wheels.WheelError, match=missing):
            gpu_wheels.check(some, needs, python)
    monkeypatch.setattr(gpu_wheels, "MAX_BYTES", 100)
    with pytest.raises(gpu_wheels.WheelError, match="must stay under"):
        gpu_wheels.check(wheels, [], "3.12")
