"""The flags of `deploy/ray/scale_test.py`. Exit status: 0 passed, 1 could not run, 2 wrong usage, 3 not passed."""

import itertools
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.addresses import split_address
from kvtier.runtime.datadir import read_secret
from kvtier_tools.__main__ import unwinding_on_signals
from kvtier_tools.bench.report import progress
from kvtier_tools.cli.bench.output import writable
from kvtier_tools.cli.lists import MAX_WORKERS, listed, number, one_of, worker_count
from kvtier_tools.scale.plan import (
    Event,
    OwnFleet,
    Policy,
    Run,
    ScalePlan,
    Service,
    Traffic,
    check_events,
    workers_needed,
)
from kvtier_tools.scale.results.objectives import Objective
from kvtier_tools.scale.results.result import MIN_GROWTH_S
from kvtier_tools.scale.worker_settings import worker_settings
from kvtier_tools.server_process import ERROR_PREFIX, flag
from kvtier_tools.simulator.hardware import REFERENCE, read_profile
from kvtier_tools.traces.source import load_trace

NOT_PASSED = 3
_MAX_RUNS = 100
_MAX_REQUESTS = 50_000_000  # in a run
_MAX_DURATION_S = 86_400
_OWN_FLEET_FLAGS = "workers simulated routers gpus policy event config profile device_cache host_cache disk_cache"
_SERVICE_FLAGS = "admin_token_file tls tls_ca"
_FLEET_FIGURES = "failovers lost_workers router_cpu_ms router_cpu_ratio router_memory_growth worker_memory_growth"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def scale_test(
    context: typer.Context,
    workers: Annotated[str | None, Option(metavar="N,...", help="Workers in the fleet. Default: 2.")] = None,
    simulated: Annotated[bool, Option("--simulated", help="Simulate the model's time. It needs no download.")] = False,
    duration: Annotated[float, Option(metavar="SECONDS", help="For how long each run sends requests.")] = 60,
    rate: Annotated[
        str | None, Option(metavar="N,...", help="Requests a second, in all. Default: 10 if simulated, or else 1.")
    ] = None,
    policy: Annotated[str | None, Option(metavar="NAME,...", help="kvtier or round-robin. Default: both.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For result.json and report.html. Default: a new temporary folder.")
    ] = None,
    trace: Annotated[
        str, Option(help="A Mooncake-format file, or a built-in workload: system-prompt, chat, rag, agent, batch.")
    ] = "chat",
    tenants: Annotated[int, Option(min=1, max=1000, help="Among so many the conversations are divided.")] = 8,
    block_tokens: Annotated[
        int | None, Option(min=1, max=4096, help="What 512 tokens of the trace become. Default: a worker's block.")
    ] = None,
    max_output_tokens: Annotated[int, Option(min=1, help="Longer answers are cut.")] = 8,
    generators: Annotated[int, Option(min=1, max=256, help="Load generators, which share the requests.")] = 1,
    routers: Annotated[int | None, Option(min=1, max=64, help="They get the requests in turn. Default: 1.")] = None,
    event: Annotated[
        list[str] | None, Option(metavar="SECONDS:ACTION:COUNT", help="kill, drain or add workers: 30:kill:10%.")
    ] = None,
    at_most: Annotated[
        list[str] | None,
        Option(metavar="FIGURE=NUMBER", help="An objective: ttft_p99_s=2. Default: failed=0 and lost_workers=0."),
    ] = None,
    at_least: Annotated[list[str] | None, Option(metavar="FIGURE=NUMBER", help="An objective: hit_rate=0.5.")] = None,
    model: Annotated[str | None, Option(help="As for `kvtier up`; with --router, the name to ask for.")] = None,
    device_cache: Annotated[str | None, Option(metavar="SIZE", help="A worker's device pool.")] = None,
    host_cache: Annotated[str | None, Option(metavar="SIZE", help="A worker's host pool; 0 for off.")] = None,
    disk_cache: Annotated[str | None, Option(metavar="SIZE", help="A worker's disk tier; 0 for off.")] = None,
    config: Annotated[Path | None, Option(help="A YAML file as for `kvtier up`, for the workers' settings.")] = None,
    gpus: Annotated[
        float | None, Option(help="A worker's share of a GPU, from 0 to 1. Default: 1 if the cluster has any.")
    ] = None,
    profile: Annotated[
        Path | None, Option(help="What to simulate, from `kvtier doctor --json`. Default: an H100 with Llama-3.1-8B.")
    ] = None,
    router: Annotated[str | None, Option(metavar="HOST:PORT", help="Test this deployed service instead.")] = None,
    admin_token_file: Annotated[Path | None, Option(help="Its admin token. Default: KVTIER_ADMIN_TOKEN.")] = None,
    tls: Annotated[bool, Option("--tls", help="Call it over TLS.")] = False,
    tls_ca: Annotated[Path | None, Option(help="Call it over TLS, and trust this authority.")] = None,
) -> None:
    """Put load on kvtier on a Ray cluster, and write result.json and report.html.

    Several values for --workers, --rate or --policy, with commas between, make a run for each combination.
    --event, --at-most and --at-least may be repeated.
    """
    _check_flags(context.params)
    traffic = Traffic(trace, duration, tenants, generators, block_tokens, max_output_tokens)
    rates = listed("--rate", ("10" if simulated else "1") if rate is None else rate, lambda t: number(t, 1e-3, 1e6))
    objectives = _each("--at-most", at_most, lambda text: Objective.parse(text, "at most"))
    objectives += _each("--at-least", at_least, lambda text: Objective.parse(text, "at least"))
    if router is not None:
        service = _service(router, model, admin_token_file, tls_ca, tls=tls)
        plan = ScalePlan(service, traffic, [Run("kvtier", 0, rate) for rate in rates])
    else:
        hardware = (read_profile(profile) if profile else REFERENCE) if simulated else None
        flags = {"model": model, "device_cache": device_cache, "host_cache": host_cache, "disk_cache": disk_cache}
        events = sorted(_each("--event", event, Event.parse), key=lambda event: event.at_s)
        fleet = OwnFleet(worker_settings(config, flags, hardware), hardware, routers or 1, gpus, events)
        sizes = listed("--workers", "2" if workers is None else workers, worker_count)
        policies: list[Any] = listed(
            "--policy", "kvtier,round-robin" if policy is None else policy, lambda text: one_of(Policy, text)
        )
        plan = ScalePlan(
            fleet, traffic, [Run(p, size, rate) for size, rate, p in itertools.product(sizes, rates, policies)]
        )
    _check_plan(plan, objectives)
    rows = load_trace(trace)
    folder = (writable(out) or Path(tempfile.mkdtemp(prefix="kvtier-result-"))).resolve()
    if "working_dir_files" in folder.parts:
        progress(
            "warning: --out is in Ray's copy of the working directory, which Ray may delete; give an absolute path"
        )

    from kvtier_tools.scale.job import run_job  # Ray and matplotlib are slow to import

    if not run_job(plan, rows, objectives, folder, context.obj or {}).passed:
        raise typer.Exit(NOT_PASSED)


def _each(name: str, texts: list[str] | None, parse: Any) -> list[Any]:
    try:
        return [parse(part.strip()) for text in texts or () for part in text.split(",")]
    except ValueError as error:
        raise SetupError(f"{name}: {error}") from None


def _check_flags(flags: dict[str, Any]) -> None:
    given = {name for name, value in flags.items() if value is not None and value is not False and value != ()}
    for names, applies, reason in (
        (_OWN_FLEET_FLAGS, "router" not in given, "is for a fleet that the test starts, and not for --router"),
        (_SERVICE_FLAGS, "router" in given, "needs --router"),
        ("model gpus", "simulated" not in given, "is for real workers, and not for --simulated"),
        ("profile", "simulated" in given, "needs --simulated"),
    ):
        if not applies and (wrong := [name for name in names.split() if name in given]):
            raise SetupError(f"{flag(wrong[0])} {reason}")
    if not 1 <= flags["duration"] <= _MAX_DURATION_S:
        raise SetupError(f"--duration is {flags['duration']:g}; it must be from 1 to {_MAX_DURATION_S} seconds")
    if (gpus := flags["gpus"]) and not 0.01 <= gpus <= 1:
        raise SetupError(f"--gpus is {gpus:g}; a worker uses one device, so it must be 0, or from 0.01 to 1")


def _check_plan(plan: ScalePlan, objectives: list[Objective]) -> None:
    duration_s = plan.traffic.duration_s
    if len(plan.runs) > _MAX_RUNS:
        raise SetupError(f"the test has {len(plan.runs):,} runs; the limit is {_MAX_RUNS}")
    if max(run.rate for run in plan.runs) * duration_s > _MAX_REQUESTS:
        raise SetupError(f"--rate times --duration is above the limit of {_MAX_REQUESTS:,} requests in a run")
    if isinstance(plan.fleet, OwnFleet):
        for run in plan.runs:
            check_events(plan.fleet.events, run.workers, duration_s)
            if workers_needed(plan.fleet.events, run.workers) > MAX_WORKERS:
                raise SetupError(f"--workers and those that --event adds may be {MAX_WORKERS} at most")
    for figure in (objective.figure for objective in objectives):
        if isinstance(plan.fleet, Service) and figure in _FLEET_FIGURES.split():
            raise SetupError(f"{figure} is measured only in a fleet that the test starts, and not with --router")
        if figure == "router_cpu_ratio" and len({run.workers for run in plan.runs}) == 1:
            raise SetupError(f"{figure} compares fleets of several sizes; give them like --workers 8,64")
        if figure.endswith("memory_growth") and duration_s < MIN_GROWTH_S:
            raise SetupError(f"{figure} needs a --duration of {MIN_GROWTH_S} seconds or more")


def _service(router: str, model: str | None, token_file: Path | None, tls_ca: Path | None, *, tls: bool) -> Service:
    """Secrets are no flags, because Ray shows a job's command line."""
    try:
        split_address(router)
    except ValueError as error:
        raise SetupError(f"--router: {error}") from None
    if not (token := read_secret(token_file) if token_file else os.environ.get("KVTIER_ADMIN_TOKEN", "").strip()):
        raise SetupError(
            "--router needs the admin token, to purge afterwards; give --admin-token-file or KVTIER_ADMIN_TOKEN"
        )
    return Service(router, model, tls, tls_ca, token, os.environ.get("KVTIER_API_KEY", "").strip() or None)


def main(runtime_env: dict[str, Any]) -> None:
    """`runtime_env` is what the actors need to import kvtier."""
    with unwinding_on_signals():
        try:
            app(prog_name="scale_test.py", obj=runtime_env)
        except SetupError as error:
            sys.exit(f"{ERROR_PREFIX}{one_line(error)}")
