"""A scale test from its first run to its files."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError, one_line
from kvtier_tools.bench.report import progress
from kvtier_tools.cli.admin.exits import AdminError
from kvtier_tools.cli.bench.output import show_table
from kvtier_tools.ray_cluster import ray_cluster
from kvtier_tools.scale.fleet import gpus_each
from kvtier_tools.scale.plan import OwnFleet, ScalePlan, workers_needed
from kvtier_tools.scale.results.objectives import Objective, judged, misses, with_cpu_ratios
from kvtier_tools.scale.results.report import BRIEF, html_report, table
from kvtier_tools.scale.results.result import Result, RunResult
from kvtier_tools.scale.run import Runner
from kvtier_tools.traces.rows import Row


def run_job(
    plan: ScalePlan, rows: list[Row], objectives: list[Objective], out: Path, runtime_env: dict[str, Any]
) -> Result:
    """`result.json` is written after each run, since `ray job stop` leaves only seconds. The report comes last."""
    runner, runs = Runner(plan, rows, runtime_env), list[RunResult]()

    def save(*problems: str) -> Result:
        result = _result(plan, runner, with_cpu_ratios(runs), objectives, problems)
        _write(out / "result.json", json.dumps(asdict(result), indent=2) + "\n")
        return result

    def unfinished() -> list[str]:
        return [f"only {len(runs)} of {len(plan.runs)} runs have ended"] if len(runs) < len(plan.runs) else []

    _write(out / "report.html", html_report(result := save(*unfinished())))  # in place of an earlier test's
    try:
        with ray_cluster():
            if isinstance(fleet := plan.fleet, OwnFleet):
                gpus_each(fleet, max(workers_needed(fleet.events, run.workers) for run in plan.runs))
            for run in plan.runs:
                runs.append(runner.run(run))
                result = save(*unfinished())
    except (SetupError, AdminError) as error:
        result = save(*unfinished(), one_line(error))
        raise SetupError(str(error)) from None
    finally:
        _write(out / "report.html", html_report(result))
        if runs:
            _show(result)
            progress(f"wrote {out / 'result.json'} and {out / 'report.html'}")
    return result


def _result(
    plan: ScalePlan, runner: Runner, runs: list[RunResult], objectives: list[Objective], problems: tuple[str, ...]
) -> Result:
    problems = (*problems, *runner.problems, *misses(objectives, runs))
    behind = [
        f"{run.label}: the load generator fell behind, and sent one request in a hundred {run.late_p99_s:.2f} s late "
        "or more. TTFT includes that; raise --generators, or give the cluster more CPUs"
        for run in runs
        if run.generator_behind
    ]
    return Result(
        simulated=isinstance(plan.fleet, OwnFleet) and plan.fleet.hardware is not None,
        model=runner.model,
        trace=plan.traffic.trace,
        duration_s=plan.traffic.duration_s,
        tenants=plan.traffic.tenants,
        requests=sum(run.requests for run in judged(runs)),
        failed=sum(run.failed for run in judged(runs)),
        passed=not problems,
        problems=list(problems),
        warnings=[*behind, *runner.notes],
        runs=runs,
    )


def _show(result: Result) -> None:
    headings, rows = table(result.runs, BRIEF)
    show_table(["simulated" if result.simulated else "run", *headings[1:]], rows)
    for line in result.warnings:
        print(f"warning: {one_line(line)}")
    for line in result.problems:
        print(f"not passed: {one_line(line)}")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}") from None
