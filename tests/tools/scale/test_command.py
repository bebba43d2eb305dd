"""Flags into a plan. tests/deploy/test_ray.py runs plans."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from kvtier.core.errors import SetupError
from kvtier_tools.cli.main import app as kvtier
from kvtier_tools.scale import fleet, job
from kvtier_tools.scale.command import app
from kvtier_tools.scale.plan import Run, workers_needed

RAYJOB = Path(__file__).parents[3] / "deploy/ray/rayjob.yaml"


@pytest.fixture
def plan_of(monkeypatch, tmp_path):
    def plan_of(flags):
        plans = []
        monkeypatch.setattr(job, "run_job", lambda plan, *_: plans.append(plan) or SimpleNamespace(passed=True))
        monkeypatch.setattr("kvtier_tools.scale.command.load_trace", lambda _: [])
        ran = CliRunner().invoke(app, [*flags.split(), f"--out={tmp_path}"], catch_exceptions=False)
        assert ran.exit_code == 0, ran.output
        return plans[0]

    return plan_of


def test_lists_make_a_run_for_each_combination_beside_round_robin(plan_of):
    assert plan_of("--simulated --workers 8,64 --rate 2.5").runs == [
        Run(policy, workers, 2.5) for workers in (8, 64) for policy in ("kvtier", "round-robin")
    ]


def test_events_are_put_in_order_and_shares_round_up(plan_of):
    events = plan_of("--workers 8 --event 40:add:25% --event 9.5s:KILL:10%,20:drain:2").fleet.events
    assert [(event.at_s, event.action, event.count(8), event.count(70)) for event in events] == [
        (9.5, "kill", 1, 7),
        (20, "drain", 2, 2),
        (40, "add", 2, 18),
    ]
    assert workers_needed(events, 8) == 10


def test_a_simulated_workers_bytes_stand_for_the_tokens_of_the_simulated_model(plan_of, tmp_path):
    (config := tmp_path / "up.yaml").write_text("workers: 3\nblock_size: 32\nhost_cache: 2GiB\ndisk_cache: 1TB\n")
    engine = plan_of(f"--simulated --config {config} --disk-cache 0").fleet.engine
    sizes = [str(size) for size in (engine.device_cache, engine.host_cache, engine.disk_cache, engine.handover_size)]
    assert (engine.block_size, sizes) == (32, ["420000tokens", "16384tokens", "0tokens", "32768tokens"])


def test_a_simulated_workers_auto_follows_its_device_pool(plan_of):
    engine = plan_of("--simulated --device-cache 100000tokens --host-cache auto --disk-cache auto").fleet.engine
    assert engine.host_cache.amount == 200_000 and 840_000 < engine.disk_cache.amount < 850_000


def test_a_config_for_another_engine_is_not_run_on_ours(plan_of, tmp_path):
    (config := tmp_path / "worker.yaml").write_text("engine: vllm\n")
    with pytest.raises(SetupError, match="is 'vllm'; deploy such workers"):
        plan_of(f"--config {config}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workers 0", "--workers: '0' is not a number from 1 to 1024"),
        ("--workers 1,024", "commas separate the values"),
        ("--rate nan", "--rate: 'nan' is not a number"),
        ("--duration nan", "--duration is nan"),
        ("--rate 100000 --duration 1000", "above the limit of 50,000,000 requests"),
        ("--policy random", "not one of kvtier, round-robin"),
        ("--event kill", "is not SECONDS:kill|drain|add:COUNT"),
        ("--event 5:kill:0%", "concerns no worker"),
        ("--event 60:kill:1", "not within the --duration of 60 s"),
        ("--workers 8,2 --event 5:kill:1 --event 6:drain:2", "takes 2 of 2 workers, but 1 are left"),
        ("--event 5:add:1023", "may be 1024 at most"),
        ("--at-most ttft=1", "with one of requests, failed"),
        ("--at-least hit_rate=50%", "needs a plain number"),
        ("--at-least hit_rate=50", "a share from 0 to 1"),
        ("--at-most router_memory_growth=0.1", "needs a --duration of 120"),
        ("--workers 64 --rate 1,2 --at-most router_cpu_ratio=1.5", "compares fleets of several sizes"),
        ("--gpus 2", "a worker uses one device"),
        ("--simulated --model x", "--model is for real workers"),
        ("--profile x", "--profile needs --simulated"),
        ("--host-cache lots", "--host-cache: 'lots' is not a size"),
        ("--simulated --disk-cache 1MiB", "--disk-cache: 1 MiB holds less than one block"),
        ("--simulated --host-cache 1000Mtokens", "a simulated worker's tier may hold"),
        ("--tls", "--tls needs --router"),
        ("--router 127.0.0.1:1 --event 5:kill:1", "--event is for a fleet that the test starts"),
        ("--router nowhere", "is not HOST:PORT"),
        ("--router 127.0.0.1:1", "needs the admin token"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_is_asked(plan_of, flags, cause):
    with pytest.raises(SetupError) as refusal:
        plan_of(flags)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "in_cluster", "each"),
    [("", 0, 0), ("", 2, 1), ("--gpus 0.5", 1, 0.5), ("--gpus 0", 8, 0), ("--gpus 1", 0, 1), ("--simulated", 8, 0)],
)
def test_real_workers_get_a_gpu_each_where_there_are_any(plan_of, monkeypatch, flags, in_cluster, each):
    monkeypatch.setattr(fleet.ray, "cluster_resources", lambda: {"GPU": in_cluster})
    assert fleet.gpus_each(plan_of(flags).fleet, 2) == each


def test_too_few_gpus_are_not_waited_for(plan_of, monkeypatch):
    monkeypatch.setattr(fleet.ray, "cluster_resources", lambda: {"GPU": 1.0})
    with pytest.raises(SetupError, match="2 workers need a GPU each, and the cluster has 1"):
        fleet.gpus_each(plan_of("").fleet, 2)


def test_the_rayjob_example_has_valid_flags_a_gpu_for_each_worker_and_a_volume_for_its_result(plan_of):
    claim, example = yaml.safe_load_all(RAYJOB.read_text())
    _, script, flags = example["spec"]["entrypoint"].split(maxsplit=2)
    assert (RAYJOB.parents[2] / script).is_file()
    cluster = example["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    head, (group,) = cluster["headGroupSpec"]["template"]["spec"], cluster["workerGroupSpecs"]
    gpus = group["replicas"] * group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert max(run.workers for run in plan_of(flags).runs) == gpus
    assert flags.endswith(f"--out {head['containers'][0]['volumeMounts'][0]['mountPath']}")
    assert head["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]


def test_a_sweep_without_ray_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SetupError, match=r"Ray is not installed; .*\[ray\]"):
        CliRunner().invoke(kvtier, ["simulate", "agent", "--ray"], catch_exceptions=False)
