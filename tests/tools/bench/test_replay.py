import json

import pytest
from typer.testing import CliRunner

from kvtier.core.costs import Speeds
from kvtier.core.errors import SetupError
from kvtier.runtime.addresses import free_port
from kvtier_tools.bench.replay.player import Played
from kvtier_tools.bench.replay.prediction import speeds
from kvtier_tools.cli.main import app
from tests.e2e.running import cluster_of, write_tenants

FLEET = ["--block-size=8", "--device=cpu", "--device-cache=1024tokens", "--host-cache=1MiB", "--disk-cache=16MiB"]


def write_trace(path, *prompts):
    """A request every 100 ms. Each prompt is whole blocks with these ids, and then half a block of its own."""
    rows = (
        {"timestamp": 100 * n, "input_length": 512 * len(ids) + 256, "output_length": 40, "hash_ids": [*ids, -1 - n]}
        for n, ids in enumerate(prompts)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def replay(*arguments):
    return CliRunner().invoke(app, ["bench", "replay", *arguments])


def test_each_policy_gets_a_fresh_cluster_and_a_prediction(bench, tmp_path):
    trace = write_trace(tmp_path / "trace", *[range(10)] * 4)
    result = bench("replay", trace, "--speed=1", "--policy=round-robin,kvtier", "--simulate", *FLEET)
    assert (result["traffic"]["prompt_tokens"], result["traffic"]["cut_prompts"]) == (4 * 84, 0)
    turns, ours = result["policies"].values()
    assert [sample["worker"] for sample in turns["samples"]] == ["worker-0", "worker-1"] * 2
    assert turns["measured"]["hit_rate"] == turns["simulated"]["hit_rate"] == 2 * 80 / (4 * 84)
    assert turns["difference"]["hit_rate_points"] == 0
    assert 2 * 80 / (4 * 84) <= ours["measured"]["hit_rate"] <= 3 * 80 / (4 * 84)
    assert {len(sample["gaps_s"]) for sample in ours["samples"]} == {7}
    fleet = ours["fleet"]
    assert (fleet["workers"], fleet["device_tokens"], fleet["host_tokens"]) == (2, 1024, 2048)
    assert (fleet["hardware"]["token_bytes"], fleet["hardware"]["on_cpu"]) == (512, True)
    assert "round-robin, simulated" in result["stdout"]
    assert "kvtier: the simulator is off by" in result["stdout"]


@pytest.fixture(scope="module")
def router(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    tenants = write_tenants(folder / "tenants.json", "acme")
    with cluster_of(tiny_model, folder / "data", tenants=tenants) as cluster:
        yield [f"--router={cluster.grpc_address}", "--block-tokens=8", "--speed=10"]


def test_runs_against_one_router_share_nothing(router, tmp_path):
    trace = write_trace(tmp_path / "trace", range(5), range(5))
    for _ in range(2):
        ran = replay(trace, *router, "--api-key=key-acme", "--json")
        assert ran.exit_code == 0, ran.exception
        assert json.loads(ran.stdout)["policies"]["kvtier"]["measured"]["hit_rate"] == 40 / 88
        assert "key-acme" not in ran.output


def test_a_failed_request_is_reported_and_fails_the_command_until_prompts_are_cut_to_fit(router, tmp_path):
    trace = write_trace(tmp_path / "trace", range(100))
    ran = replay(trace, *router, "--api-key=key-acme", f"--out={tmp_path}")
    assert ran.exit_code == 1
    assert "1 of 1 requests failed, the first with INVALID_ARGUMENT" in str(ran.exception)
    (sample,) = json.loads((tmp_path / "replay.json").read_text())["policies"]["kvtier"]["samples"]
    assert sample["prompt_tokens"] == 512 - 8  # it fits the model, but not the device pool

    ran = replay(trace, *router, "--api-key=key-acme", "--context-tokens=256")
    assert ran.exit_code == 0, ran.exception
    assert "were cut: 1." in ran.stdout


def test_a_router_that_will_not_serve_is_found_out_before_the_replay(router):
    assert "UNAUTHENTICATED" in str(replay("chat", *router, "--api-key=wrong").exception)
    assert "no router answers" in str(replay("chat", f"--router=127.0.0.1:{free_port('127.0.0.1')}").exception)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--policy=kvtier,random"], "--policy 'random' is not kvtier or round-robin"),
        (["--speed=2", "--duration-s=9"], "give one of them"),
        (["--host-cache=lots"], "--host-cache: 'lots' is not a size"),
        (["--context-tokens=16"], "do not fit the 16 tokens"),
        (["--profile=absent.json"], "cannot read the profile absent.json"),
        (["--router=nowhere"], "--router: 'nowhere' is not HOST:PORT"),
        (["--router=nowhere", "--workers=2"], "--workers is for a cluster that the replay starts"),
        (["--router=nowhere", "--simulate"], "--simulate is for a cluster that the replay starts"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(flags, cause):
    ran = replay("chat", "--model=/no/model", *flags)
    assert isinstance(ran.exception, SetupError)
    assert cause in str(ran.exception)


@pytest.mark.parametrize("speed", ["0", "nan", "inf"])
def test_a_speed_must_be_positive_and_finite(speed):
    assert replay("chat", "--model=/no/model", f"--speed={speed}").exit_code == 2


def test_a_profile_of_another_model_is_refused(tiny_model, tmp_path):
    link = {"latency_s": 0, "read_bytes_per_s": 1e9, "write_bytes_per_s": 1e9}
    compute = dict.fromkeys(["prefill_token_s", "attention_pair_s", "decode_step_s", "decode_pair_s"], 1e-6)
    profile = tmp_path / "profile.json"
    profile.write_text(json.dumps({"model": {"token_bytes": 46080}, "compute": compute, "host": link, "disk": link}))
    ran = replay("chat", f"--model={tiny_model}", "--device=cpu", f"--profile={profile}")
    assert "the profile has 46,080 bytes a token, and this model 512" in str(ran.exception)


def test_calibration_finds_the_speeds_behind_its_samples_and_none_is_negative():
    lengths = (64, 256, 1024)
    exact = [Played(n, ttft_s=Speeds(4e-3, 2e-6).prefill_s(0, n), gaps_s=[0.06 + n * 1e-5]) for n in lengths]
    assert list(speeds(exact).values()) == pytest.approx([4e-3, 2e-6, 0.06, 1e-5])
    noisy = [Played(n, ttft_s=0.448, gaps_s=[gap_s]) for n, gap_s in zip(lengths, (0.3, 0.2, 0.1), strict=True)]
    assert list(speeds(noisy).values()) == pytest.approx([1e-3, 0, 0.2, 0])
