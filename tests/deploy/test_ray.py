"""The scale test and sweeps, through real `ray job submit`."""

import contextlib
import json
import subprocess

import psutil
import pytest
import yaml

from tests.deploy.ray_head import ray_head
from tests.e2e.running import SMALL, SMALL_FLAGS, write_tenants
from tests.waiting import wait_for

SCALE_TEST = ["python", "deploy/ray/scale_test.py"]
KVTIER = ["python", "-m", "kvtier_tools"]


@pytest.fixture(scope="module")
def head():
    with ray_head() as head:
        yield head


def scale_test(head, out, *flags):
    ran = head.submit(*SCALE_TEST, "--out", out, *flags)
    assert (out / "result.json").exists(), ran.stdout
    assert "Traceback" not in ran.stdout
    wait_for(lambda: not head.leftovers())
    return ran, json.loads((out / "result.json").read_text())


def test_two_real_workers_serve_every_request_and_hit(head, tiny_model, tmp_path):
    (config := tmp_path / "workers.yaml").write_text(yaml.safe_dump(SMALL))
    flags = ["--workers=2", f"--model={tiny_model}", f"--config={config}", "--policy=kvtier", "--trace=agent"]
    ran, result = scale_test(head, tmp_path, *flags, "--duration=5", "--rate=8", "--tenants=2")
    assert ran.returncode == 0, ran.stdout
    assert (result["requests"], result["failed"], result["passed"], result["simulated"]) == (40, 0, True, False)
    (run,) = result["runs"]
    assert run["hit_rate"] > 0.2 and run["hit_rate"] == pytest.approx(sum(run["hit_rate_by_tier"].values()))
    assert list(run["requests_by_worker"]) == ["worker-0", "worker-1"]
    assert sum(run["requests_by_worker"].values()) == sum(point["requests"] for point in run["timeline"]) == 40
    assert run["router_cpu_ms"] > 0 and run["timeline"][-1]["worker_memory_bytes"] > 100e6  # torch is in it
    assert "Passed" in (tmp_path / "report.html").read_text()


def test_answers_outlive_kills_and_drains_and_a_missed_objective_fails_the_job(head, tmp_path):
    events = ["--event=2:kill:30%", "--event=3:add:1", "--event=6:drain:1"]
    load = ["--duration=8", "--rate=8", "--max-output-tokens=100", "--generators=2", "--routers=2"]
    ran, result = scale_test(head, tmp_path, "--simulated", "--workers=3", *events, *load, "--at-least=hit_rate=0.999")
    assert ran.returncode != 0 and "exit code 3" in ran.stdout
    assert (result["requests"], result["failed"], result["passed"], result["simulated"]) == (64, 0, False, True)
    (problem,) = result["problems"]
    assert problem.startswith("kvtier, 3 workers, 8/s: hit_rate is 0.")
    ours, round_robin = result["runs"]
    for run in (ours, round_robin):
        assert [(event["action"], len(event["workers"])) for event in run["events"]] == [
            ("kill", 1),
            ("add", 1),
            ("drain", 1),
        ]
        assert run["failed"] == 0 and run["events"][1]["workers"] == ["worker-3"]
    assert ours["failovers"] + round_robin["failovers"] > 0
    assert round_robin["policy"] == "round-robin" and round_robin["hit_rate_by_tier"]["peer"] == 0


def test_a_worker_that_stops_unasked_fails_the_job_although_no_request_fails(head, tmp_path):
    def worker():
        for process in head.processes():
            with contextlib.suppress(psutil.Error):
                if "ray::WorkerActor" in " ".join(process.cmdline()):
                    return process
        return None

    flags = ["--simulated", "--workers=2", "--policy=kvtier", "--rate=2", "--duration=8", "--event=0:add:1"]
    head.submit(*SCALE_TEST, "--out", tmp_path, *flags, options=["--no-wait", "--submission-id=crash"])
    wait_for(lambda: any("s: add" in log.read_text() for log in head.folder.rglob("job-driver-crash.log")), 240)
    worker().kill()
    result = wait_for(lambda: (now := json.loads((tmp_path / "result.json").read_text() or "{}")).get("runs") and now)
    assert result["problems"] == ["kvtier, 2 workers, 2/s: lost_workers is 1; it must be at most 0"]
    assert [event["action"] for event in result["runs"][0]["events"]] == ["add", "lost"]
    wait_for(lambda: not head.leftovers())


def test_a_deployed_service_gets_the_load_as_a_tenant_that_is_purged_even_if_the_job_is_stopped(
    head, tiny_model, tmp_path
):
    tenants, data = write_tenants(tmp_path / "tenants.json", "acme"), tmp_path / "data"
    up = [*KVTIER, "up", f"--model={tiny_model}", "--workers=1", f"--data-dir={data}", f"--tenants={tenants}"]
    aim = ["--router=127.0.0.1:50051", f"--admin-token-file={data}/secrets/admin-token", "--rate=10"]

    def blocks():
        ran = head.run(*KVTIER, "admin", "status", "--json", f"--data-dir={data}")
        return int(json.loads(ran.stdout)["workers"][0]["indexed_blocks"]) if ran.returncode == 0 else None

    def tenant_ids():
        return [tenant["id"] for tenant in json.loads(tenants.read_text())["tenants"]]

    service = subprocess.Popen(**head.command(*up, *SMALL_FLAGS))
    try:
        wait_for(lambda: blocks() == 0, 240)
        ran, result = scale_test(head, tmp_path / "out", *aim, "--duration=2")
        assert ran.returncode == 0, ran.stdout
        (run,) = result["runs"]
        assert (run["requests"], run["failed"], run["workers"], run["router_cpu_ms"]) == (20, 0, 1, None)
        assert run["hit_rate"] > 0
        assert (blocks(), tenant_ids()) == (0, ["acme"])

        long = [*SCALE_TEST, *aim, "--duration=500", "--out", tmp_path / "out"]
        head.submit(*long, options=["--no-wait", "--submission-id=long"])
        wait_for(blocks, 240)
        assert len(tenant_ids()) == 2
        assert head.run("ray", "job", "stop", "long").returncode == 0
        wait_for(lambda: (blocks(), tenant_ids(), head.leftovers()) == (0, ["acme"], []))
        result = json.loads((tmp_path / "out" / "result.json").read_text())
        assert (result["passed"], result["problems"]) == (False, ["only 0 of 1 runs have ended"])
    finally:
        service.terminate()
        service.wait(200)


def test_a_worker_that_cannot_start_ends_the_job_with_its_reason(head, tmp_path):
    ran, result = scale_test(head, tmp_path, "--workers=1", f"--model={tmp_path}")
    assert ran.returncode != 0
    assert f"error: worker-0 cannot start: the model folder {tmp_path} has no config.json" in ran.stdout
    assert not result["passed"] and "has no config.json" in result["problems"][-1]


def test_a_sweep_on_ray_gives_what_it_gives_here(head, tmp_path):
    rows = [
        {"timestamp": 100 * n, "input_length": 1100, "output_length": 3, "hash_ids": [n % 3, 9 + n % 3, 20 + n]}
        for n in range(12)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sweep = [*KVTIER, "simulate", trace, "--workers=1,2", "--policy=kvtier,round-robin", "--out"]
    for ran in (head.submit(*sweep, tmp_path / "ray", "--ray"), head.run(*sweep, tmp_path / "here")):
        assert ran.returncode == 0, ran.stdout
    on_ray, here = (json.loads((tmp_path / name / "simulate.json").read_text()) for name in ("ray", "here"))
    assert on_ray == here and len(here["runs"]) == 4
