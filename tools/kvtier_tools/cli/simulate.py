"""`kvtier simulate`."""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from kvtier.cache.eviction.lru import DEFAULT_EVICTION, Eviction
from kvtier.config.sizes import Size
from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes
from kvtier_tools.bench.report import Panel, progress
from kvtier_tools.cli.bench.output import AsJson, Out, percentages, publish, show_table
from kvtier_tools.cli.lists import listed, number, one_of, worker_count
from kvtier_tools.layer_mix import NAMED_MIXES, LayerMix
from kvtier_tools.simulator.hardware import REFERENCE, Hardware, read_profile
from kvtier_tools.simulator.labels import label, refusals, swept_size, varied
from kvtier_tools.simulator.sizes import disk_tokens, pool_tokens
from kvtier_tools.simulator.spec import FleetSpec, PolicyName
from kvtier_tools.traces.rows import TRACE_BLOCK_TOKENS
from kvtier_workers.service.tiers.auto_sizes import HOST_POOLS, wanted_disk_bytes

_DEFAULT = FleetSpec()
_MAX_RUNS = 1000
_MAX_POOL_TOKENS = 10**10  # of the devices and hosts together: each of their slots takes memory here


def simulate(
    trace: Annotated[
        str, Argument(help="A Mooncake-format file, or a built-in workload: system-prompt, chat, rag, agent, batch.")
    ],
    workers: Annotated[str, Option(metavar="N,...", help="Workers in the fleet.")] = str(_DEFAULT.workers),
    speed: Annotated[float, Option(help="How many times faster than recorded the requests arrive.")] = 1.0,
    device_cache: Annotated[
        str, Option(metavar="SIZE,...", help="A worker's device pool, like 50GiB or 420000tokens.")
    ] = f"{_DEFAULT.device_tokens}tokens",
    host_cache: Annotated[
        str, Option(metavar="SIZE,...", help="A worker's host pool; 0 for off. auto is two device pools.")
    ] = f"{_DEFAULT.host_tokens}tokens",
    disk_cache: Annotated[
        str, Option(metavar="SIZE,...", help="A worker's disk tier; 0 for off. auto is ten device pools.")
    ] = f"{_DEFAULT.disk_tokens}tokens",
    policy: Annotated[str, Option(metavar="NAME,...", help=f"Of {', '.join(get_args(PolicyName))}.")] = "kvtier",
    eviction: Annotated[str, Option(metavar="NAME,...", help="lru or adaptive.")] = DEFAULT_EVICTION,
    queueing: Annotated[bool, Option(help="Without it, the cache alone: each request is served on arrival.")] = True,
    peer_fetch: Annotated[
        bool | None, Option(show_default=False, help="Fetch blocks from peers. Default: only with --policy kvtier.")
    ] = None,
    cheap_first: Annotated[bool, Option(help="Let cheap prompts pass expensive ones in a worker's queue.")] = True,
    profile: Annotated[
        Path | None, Option(help="What `kvtier doctor --json` printed. Default: an H100 with Llama-3.1-8B.")
    ] = None,
    layers: Annotated[
        str | None,
        Option(
            metavar="MIX",
            help=f"The model's layers, like full=12,state:536=36 or full=10,window:1024=52, or one of "
            f"{', '.join(NAMED_MIXES)}. Caches keep their sizes in bytes. Default: the profile's, or all full.",
        ),
    ] = None,
    routers: Annotated[int, Option(min=1, max=64, help="Routers, which get the requests in turn.")] = 1,
    worker_speeds: Annotated[
        str, Option(metavar="FACTOR,...", help="Unequal devices: 1,0.5 makes every second worker half as fast.")
    ] = "1",
    join_at_s: Annotated[float, Option(help="The last worker joins, cold, after so many simulated seconds.")] = 0.0,
    max_running: Annotated[int, Option(min=1, max=4096, help="Requests that a worker runs at once.")] = 64,
    max_batch_tokens: Annotated[int | None, Option(min=64, help="Tokens in a step. Default: as a worker's.")] = None,
    jobs: Annotated[int, Option(min=1, max=256, help="Processes for the runs of a sweep.")] = 1,
    on_ray: Annotated[bool, Option("--ray", help="Make each run a task on the running Ray cluster instead.")] = False,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Play a trace on a simulated fleet, to compare policies or to plan capacity.

    Several values for --workers, a cache size, --policy or --eviction, with commas between, make a sweep.
    """
    from kvtier_tools.simulator.runs import run_all, run_on_ray
    from kvtier_tools.traces.source import load_trace

    if on_ray and jobs > 1:
        raise SetupError("--jobs is for this machine; with --ray the runs take all free CPUs of the cluster")
    hardware = read_profile(profile) if profile else REFERENCE
    try:
        hardware = hardware if layers is None else replace(hardware, layers=LayerMix.parse(layers))
        hardware.layers.paging(TRACE_BLOCK_TOKENS)
    except ValueError as error:
        raise SetupError(
            f"{'the profile' if layers is None else '--layers'} has a bad mix of layers: {error}"
        ) from None
    devices = listed(
        "--device-cache", device_cache, lambda text: pool_tokens("--device-cache", Size.parse(text), hardware)
    )
    auto_host = Size(HOST_POOLS * devices[0], in_tokens=True)
    auto_disk = Size(wanted_disk_bytes(devices[0] * hardware.token_bytes))

    def size(text: str, auto: Size) -> Size:
        """`auto` is what a worker takes on a machine with room to spare."""
        if text.lower() != "auto":
            return Size.parse(text, also="auto")
        if len(devices) > 1:
            raise ValueError("`auto` follows the device pool; give one --device-cache, or sizes")
        return auto

    sweep: dict[str, list[Any]] = {
        "workers": listed("--workers", workers, worker_count),
        "device_tokens": devices,
        "host_tokens": listed(
            "--host-cache", host_cache, lambda text: pool_tokens("--host-cache", size(text, auto_host), hardware)
        ),
        "disk_tokens": listed("--disk-cache", disk_cache, lambda text: disk_tokens(size(text, auto_disk), hardware)),
        "policy": listed("--policy", policy, lambda text: one_of(PolicyName, text)),
        "eviction": listed("--eviction", eviction, lambda text: one_of(Eviction, text)),
    }
    _check(sweep, speed, join_at_s, hardware.layers.page_share(TRACE_BLOCK_TOKENS))
    base = FleetSpec(
        routers=routers,
        hardware=hardware,
        queueing=queueing,
        cheap_first=cheap_first,
        max_running=max_running,
        max_batch_tokens=max_batch_tokens,
        worker_speeds=tuple(
            listed("--worker-speeds", worker_speeds, lambda text: number(text, 0.01, 100), repeats=True)
        ),
        join_at_s=join_at_s,
    )
    specs = [replace(base, **dict(zip(sweep, values, strict=True))) for values in itertools.product(*sweep.values())]
    specs = [replace(s, peer_fetch=s.policy == "kvtier" if peer_fetch is None else peer_fetch) for s in specs]
    rows = load_trace(trace)
    if (shortest := min(row.input_length for row in rows)) > min(spec.max_prompt_tokens for spec in specs):
        raise SetupError(f"--device-cache holds none of the prompts; the shortest has {shortest:,} tokens")
    runs = []
    results = run_on_ray(rows, speed, specs) if on_ray else run_all(rows, speed, specs, jobs)
    try:
        with contextlib.closing(results):
            for run in results:
                runs.append(run)
                if len(specs) > 1:
                    progress(f"run {len(runs)} of {len(specs)}: hit rate {run['hit_rate']:.1%}")
    except (KeyboardInterrupt, SetupError):
        if runs:  # they may have taken hours
            names = [name for name, values in sweep.items() if len(values) > 1] or ["policy"]
            result = {"simulated": True, "runs": runs, "unfinished_runs": len(specs) - len(runs)}
            publish("simulate", result, [], lambda _: _show(_by_label(runs, names)), out=None, as_json=as_json)
        raise
    _publish(runs, hardware, out, as_json=as_json)


def _check(sweep: dict[str, list[Any]], speed: float, join_at_s: float, page_share: float) -> None:
    if not 1e-3 <= speed <= 1e6:
        raise SetupError(f"--speed is {speed:g}; it must be from 0.001 to 1000000")
    if not 0 <= join_at_s < math.inf:
        raise SetupError(f"--join-at-s is {join_at_s:g}; it must be 0 or more")
    if join_at_s and min(sweep["workers"]) < 2:
        raise SetupError("--join-at-s needs --workers of 2 or more, so that one serves from the start")
    if 0 in sweep["device_tokens"]:
        raise SetupError("--device-cache cannot be 0, because running requests live in the device pool")
    most_tokens = int(_MAX_POOL_TOKENS * page_share)
    if max(sweep["workers"]) * (max(sweep["device_tokens"]) + max(sweep["host_tokens"])) > most_tokens:
        raise SetupError(f"all device and host pools together may hold {most_tokens:,} tokens at most")
    if (count := math.prod(map(len, sweep.values()))) > _MAX_RUNS:
        raise SetupError(f"the sweep has {count:,} runs; the limit is {_MAX_RUNS:,}")


def _by_label(runs: list[dict[str, Any]], names: list[str]) -> dict[str, dict[str, Any]]:
    return {label(run, names): run for run in runs}


def _publish(runs: list[dict[str, Any]], hardware: Hardware, out: Path | None, *, as_json: bool) -> None:
    by_label = _by_label(runs, varied(runs) or ["policy"])
    panels = [
        Panel("Hit rate (simulated)", "%", _bars(by_label, "hit_rate", 100, max)),
        Panel("Mean time to first token (simulated)", "seconds", _bars(by_label, "ttft_mean_s", 1, min)),
    ]
    result, size = runs[0] if len(runs) == 1 else {"simulated": True, "runs": runs}, swept_size(runs)
    publish("simulate", result, [] if size else panels, lambda _: _show(by_label), out=out, as_json=as_json)
    if out and size:
        from kvtier_tools.simulator.chart import draw_sweep

        draw_sweep(out / "simulate.png", runs, size, hardware.token_bytes)
        progress(f"wrote {out / 'simulate.png'}")


def _bars(runs: dict[str, dict[str, Any]], field: str, scale: int, best: Callable[..., float]) -> dict[str, float]:
    bars = {name: run[field] * scale for name, run in runs.items()}
    return bars | {"best possible": best(run["best_possible"][field] for run in runs.values()) * scale}


def _show(runs: dict[str, dict[str, Any]]) -> None:
    times = {"TTFT mean": "ttft_mean_s", "p90": "ttft_p90_s", "p99": "ttft_p99_s", "gap p99": "tbt_p99_s"}
    rows = [
        [name, f"{run['hit_rate']:.1%}", f"{run['best_possible']['hit_rate']:.1%}"]
        + [f"{run[field]:.3f} s" for field in times.values()]
        + [percentages(run["hit_rate_by_tier"])]
        for name, run in runs.items()
    ]
    show_table(["simulated", "hit rate", "best", *times, "hits by tier"], rows)
    for name, run in runs.items():
        stored, written = format_bytes(run["stored_bytes"]), run["written_bytes"]
        copies = " and ".join(f"{format_bytes(size)} to {tier}" for tier, size in written.items())
        print(f"{name}: {stored} of distinct pages were cached; written: {copies}")
    for line in refusals(list(runs.values())):
        print(line)
