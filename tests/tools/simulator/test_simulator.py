import contextlib
import json
import os
import random
import signal
import subprocess
from dataclasses import replace
from functools import partial
from typing import get_args

import psutil
import pytest

from kvtier.core.errors import SetupError
from kvtier.disk_process.layout import DiskLayout
from kvtier_tools.simulator.best import best_possible
from kvtier_tools.simulator.chart import sweep_figure
from kvtier_tools.simulator.engine import EngineProcess
from kvtier_tools.simulator.fleet import simulate
from kvtier_tools.simulator.hardware import REFERENCE, read_profile
from kvtier_tools.simulator.runs import run
from kvtier_tools.simulator.spec import FleetSpec, PolicyName, SimRequest
from kvtier_tools.traces.rows import Row, simulated_prompt
from tests.e2e.running import KVTIER, all_gone, kvtier
from tests.waiting import wait_for

ONE = FleetSpec(workers=1, eviction="lru")


def row(at_s, ids, output=1, tail=100):
    return Row(at_s * 1000, len(ids) * 512 + tail, output, [*ids, 10**6 + round(at_s * 1000)])


def play(rows, spec=ONE, **changes):
    requests = [SimRequest(r.timestamp / 1000, partial(simulated_prompt, r), r.output_length) for r in rows]
    return simulate(requests, replace(spec, **changes))


def write(path, rows):
    path.write_text(
        "".join(json.dumps({name: getattr(r, name) for name in Row.__struct_fields__}) + "\n" for r in rows)
    )
    return path


def chats(count=240, per_s=6.0, seed=0):
    """Conversations that share their first block, and grow by some blocks a turn."""
    rng, histories, rows, at_s = random.Random(seed), [[0] for _ in range(40)], [], 0.0
    for number in range(count):
        history = rng.choice(histories)
        history += range(100 * number + 1, 100 * number + 1 + rng.choice([1, 2, 4, 24]))
        rows.append(row(at_s := at_s + rng.expovariate(per_s), history, rng.randrange(1, 80)))
    return rows


def test_a_lone_request_takes_the_reference_fleets_times():
    outcome = play([row(0, range(40), output=700, tail=0)])
    tokens = 40 * 512
    assert outcome.ttft_mean_s == pytest.approx((16e9 * tokens + 0.262e6 * tokens**2) / 500e12, rel=0.01)
    assert outcome.tbt_p99_s == pytest.approx(0.015, rel=0.01)


@pytest.mark.parametrize("queueing", [True, False])
@pytest.mark.parametrize(
    ("tier", "tokens", "bytes_per_s"),
    [("device", (60_000, 0, 0), 1e99), ("host", (21_000, 60_000, 0), 50e9), ("disk", (21_000, 21_000, 60_000), 6e9)],
)
def test_a_prefix_comes_from_the_tier_that_has_room_at_that_tiers_speed(tier, tokens, bytes_per_s, queueing):
    rows = [row(0, range(40)), row(10, range(100, 140)), row(20, range(40))]
    sizes = dict(zip(("device_tokens", "host_tokens", "disk_tokens"), tokens, strict=True))
    outcome = play(rows, queueing=queueing, **sizes)
    assert outcome.hit_rate_by_tier[tier] == pytest.approx(1 / 3, abs=0.025)
    warm_s = 3 * outcome.ttft_mean_s - 2 * outcome.ttft_max_s
    assert warm_s == pytest.approx(40 * 512 * 131072 / bytes_per_s, rel=0.15, abs=0.01)


def test_without_queueing_a_burst_is_served_as_if_each_request_were_alone():
    rows = [row(0, range(10 * n, 10 * n + 10)) for n in range(8)]
    assert play(rows, queueing=False).ttft_max_s == pytest.approx(REFERENCE.speeds().prefill_s(0, 5220))
    assert play(rows).ttft_max_s == pytest.approx(8 * REFERENCE.speeds().prefill_s(0, 5220), rel=0.05)


def test_skipping_uneventful_decode_steps_changes_nothing(monkeypatch):
    rows = [row(r.timestamp / 1000, r.hash_ids[:-1], 12 * r.output_length) for r in chats(40, per_s=0.5)]
    quick = play(rows)
    monkeypatch.setattr(EngineProcess, "_uneventful_steps", lambda *_: 0)
    slow = play(rows)
    assert quick.hit_rate == slow.hit_rate
    assert (quick.ttft_mean_s, quick.tbt_mean_s) == pytest.approx((slow.ttft_mean_s, slow.tbt_mean_s), rel=0.01)


def test_every_policy_serves_every_request_and_ours_is_well_ahead_of_the_plain_ones():
    rows = chats()
    outcomes = {name: play(rows, workers=4, policy=name, peer_fetch=name == "kvtier") for name in get_args(PolicyName)}
    assert {outcome.requests for outcome in outcomes.values()} == {len(rows)}
    assert outcomes["round-robin"].requests_by_worker == [60] * 4
    assert max(outcomes["longest-match"].requests_by_worker) == len(rows)
    assert outcomes["kvtier"].hit_rate_by_tier["peer"] > 0 == outcomes["llm-d"].hit_rate_by_tier["peer"]
    assert outcomes["kvtier"].ttft_mean_s < 0.7 * min(outcomes[n].ttft_mean_s for n in ("round-robin", "longest-match"))
    assert outcomes["kvtier"] == play(rows, workers=4)


def test_routing_holds_with_unequal_workers_a_cold_one_and_several_routers():
    rows = chats()
    plain = play(rows, workers=4)
    assert play(rows, workers=4, routers=3).ttft_mean_s < 1.2 * plain.ttft_mean_s
    joined = play(rows, workers=4, join_at_s=15.0)
    assert joined.requests_by_worker[-1] > 15 and joined.hit_rate > plain.hit_rate - 0.03
    unequal = {"workers": 4, "worker_speeds": (1.0, 0.25)}
    ours, blind = play(rows, **unequal), play(rows, **unequal, policy="llm-d")
    assert ours.ttft_mean_s < 0.85 * blind.ttft_mean_s


def test_the_best_possible_keeps_what_comes_back_soonest():
    rows = [row(n, [n % 3]) for n in range(30)]
    assert play(rows, queueing=False, device_tokens=1536, host_tokens=0, disk_tokens=0).hit_rate == 0
    assert best_possible(rows, 1024, REFERENCE.speeds()).hit_rate == pytest.approx(18 * 512 / (30 * 612))


def test_the_best_possible_computes_on_the_fastest_worker():
    result = run([row(0, range(10))], 1.0, replace(ONE, worker_speeds=(4.0, 8.0)))
    assert result["best_possible"]["ttft_mean_s"] == pytest.approx(result["ttft_mean_s"], rel=0.01)


def test_a_chart_has_each_fleets_own_best_and_tells_of_prompts_left_out():
    rows = [*(row(n, [n % 9]) for n in range(27)), row(27, range(100, 120))]
    small = replace(ONE, device_tokens=1024, disk_tokens=0, queueing=False)
    runs = [run(rows, 1.0, replace(small, workers=n, host_tokens=host)) for n in (1, 2) for host in (1024, 0)]
    figure = sweep_figure(runs, "host_tokens", 2**20)
    hits = figure.axes[0]
    lines = {line.get_label(): list(line.get_ydata()) for line in hits.lines}
    best = [result["best_possible"]["hit_rate"] for result in runs]
    assert lines["best possible, workers 1"] == [best[1], best[0]] != lines["best possible, workers 2"]
    assert hits.get_ylim()[1] > 1.05 * max(best)
    assert [tick.get_text() for tick in hits.get_xticklabels()] == ["off", "1,024\n1 GiB"]
    assert "1,024 tokens: 1 of 28 prompts" in figure.get_suptitle()


@pytest.fixture
def sweep(tmp_path):
    """Its first run leaves out all prompts but one, and ends long before the others."""
    rows = [row(0, [0]), *(row(n, range(10 * n, 10 * n + 8), output=10**5) for n in range(1, 300))]
    trace = write(tmp_path / "long.jsonl", rows)
    flags = ["--device-cache=2048tokens,200ktokens,300ktokens,400ktokens", "--jobs=2", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*KVTIER, "simulate", trace, *flags], process_group=0, **pipes) as process:

        def children():
            found = [child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())]
            return len(found) == 2 and found

        try:
            yield process, wait_for(children, 60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_ctrl_c_ends_a_sweep_that_is_starting_without_a_word(sweep):
    process, children = sweep
    os.killpg(process.pid, signal.SIGINT)
    assert (*process.communicate(timeout=60), process.returncode) == ("", "", 130) and all_gone(children)


def test_a_sweep_that_loses_a_process_says_so_and_prints_the_runs_that_ended(sweep):
    process, children = sweep
    assert process.stderr.readline().startswith("run 1 of 4")
    children[0].kill()
    printed, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.count("\n")) == (1, 1) and "lower --jobs" in errors
    result = json.loads(printed)
    assert (len(result["runs"]), result["unfinished_runs"]) == (1, 3) and all_gone(children)


def test_the_processes_of_a_sweep_do_not_outlive_it(sweep):
    process, children = sweep
    process.kill()
    assert all_gone(children)


def test_a_profile_from_a_failed_check_is_told_from_a_wrong_file(tmp_path):
    (path := tmp_path / "p").write_text('{"model": {"token_bytes": 1}, "compute": null, "host": null, "disk": null}')
    with pytest.raises(SetupError, match="no compute or host or disk speed"):
        read_profile(path)


@pytest.fixture
def trace(tmp_path):
    return write(tmp_path / "trace.jsonl", chats(60))


def test_a_disk_in_bytes_holds_what_a_workers_would(tmp_path):
    done = kvtier("simulate", write(tmp_path / "one.jsonl", [row(0, [0])]), "--disk-cache=1TiB", "--json")
    block_bytes = 32 * REFERENCE.token_bytes
    real = DiskLayout.plan(2**40, block_bytes).blocks(block_bytes) * 32
    assert real - 512 < json.loads(done.stdout)["fleet"]["disk_tokens"] <= real < 0.86 * 2**40 / REFERENCE.token_bytes


def test_a_sweep_gives_each_run_and_a_chart(trace, tmp_path):
    flags = ["--workers=1", "--no-queueing", "--host-cache=0", "--disk-cache=0", "--jobs=2", "--json"]
    done = kvtier("simulate", trace, "--device-cache=20ktokens,64GiB", *flags, "--out", tmp_path)
    small, large = json.loads(done.stdout)["runs"]
    assert small["refused"] > 0 and small["hit_rate"] < large["hit_rate"] == large["best_possible"]["hit_rate"]
    assert large["fleet"]["device_tokens"] == 2**19
    assert (tmp_path / "simulate.png").read_bytes().startswith(b"\x89PNG")


def test_a_doctors_profile_sets_the_hardware(trace, tmp_path):
    link = {"latency_s": 0, "read_bytes_per_s": 1e15, "write_bytes_per_s": 1e15}
    compute = {"prefill_token_s": 1e-3, "attention_pair_s": 0, "decode_step_s": 0.1, "decode_pair_s": 0}
    profile = {"device": "cpu", "model": {"token_bytes": 1000}, "compute": compute, "host": link, "disk": link}
    (tmp_path / "profile.json").write_text(json.dumps(profile), "utf-16")
    done = kvtier("simulate", trace, "--profile", tmp_path / "profile.json", "--no-queueing", "--json")
    result, rows = json.loads(done.stdout), chats(60)
    computed = (1 - result["hit_rate"]) * sum(r.input_length for r in rows)
    assert result["ttft_mean_s"] == pytest.approx(computed / 60 * 1e-3, rel=0.01)
    assert {"ttft_p90_s", "ttft_p99_s"} < result.keys()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--policy=fastest", "--policy: 'fastest' is not one of kvtier, "),
        ("--speed=nan", "--speed is nan"),
        ("--workers=0", "--workers: '0' is not a number from 1 to"),
        ("--workers=1,024", "write '1,024' without them"),
        ("--disk-cache=65MiB", "--disk-cache: 65 MiB holds less than one block"),
        ("--device-cache=0", "--device-cache cannot be 0"),
        ("--host-cache=3M", "--host-cache is 2.861 MiB, less than one block"),
        ("--device-cache=512tokens", "holds none of the prompts"),
        (f"--profile={__file__}", "is not what `kvtier doctor --json` prints"),
    ],
)
def test_a_bad_flag_is_named(trace, flag, cause):
    done = kvtier("simulate", trace, flag)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and cause in done.stderr
