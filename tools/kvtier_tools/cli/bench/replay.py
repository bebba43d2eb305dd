"""`kvtier bench replay`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, BadParameter, Option

from kvtier.core.errors import SetupError, quoted
from kvtier.runtime.addresses import split_address
from kvtier.runtime.tls import read_authority
from kvtier_tools.cli.bench import flags
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.replay_output import panels, show
from kvtier_tools.cli.options import read_settings
from kvtier_tools.scratch import FIXED_TIERS, tuning
from kvtier_tools.server_process import flag
from kvtier_tools.settings import UpSettings

if TYPE_CHECKING:
    from kvtier_tools.bench.replay.run import Policy

_WORKERS = 2
_DURATION_S = 180.0
_LEAST, _MOST = 0.001, 1_000_000


def _positive(value: float | None) -> float | None:
    if value is not None and not _LEAST <= value <= _MOST:  # a range of the flag's own would let `nan` through
        raise BadParameter(f"{value} is not from {_LEAST} to {_MOST:,}")
    return value


_AsInUp = Annotated[str | None, Option(metavar="VALUE", help="As in `kvtier up`.")]


def replay(
    trace: Annotated[str, Argument(help="A Mooncake-format file, or system-prompt, chat, rag, agent or batch.")],
    requests: Annotated[int, Option(min=1, help="How many to play. Whole conversations are drawn.")] = 60,
    seed: Annotated[int, Option(help="Of that draw.")] = 0,
    block_tokens: Annotated[
        int | None, Option(min=1, max=512, help="What 512 tokens of the trace become. Default: the block size.")
    ] = None,
    max_output_tokens: Annotated[int, Option(min=1, help="Longer answers are cut to this.")] = 8,
    context_tokens: Annotated[
        int | None, Option(min=2, help="Cut prompts to fit this with their answers. Default: the cluster's limit.")
    ] = None,
    speed: Annotated[
        float | None, Option(callback=_positive, help="Run the trace's clock so many times as fast.")
    ] = None,
    duration_s: Annotated[
        float | None, Option(callback=_positive, help=f"Or fit the arrivals into this time. Default: {_DURATION_S:g}.")
    ] = None,
    timeout_s: Annotated[float, Option(callback=_positive, help="A request that takes longer has failed.")] = 600,
    policy: Annotated[str, Option(help="kvtier, round-robin, or both with a comma between.")] = "kvtier",
    simulate: Annotated[bool, Option("--simulate", help="Also show what the simulator predicts.")] = False,
    profile: Annotated[
        Path | None, Option(help="Simulate with this output of `kvtier doctor --json`, and do not calibrate.")
    ] = None,
    model: Annotated[str | None, Option(help="As in `kvtier up`. With --router, the name to ask for.")] = None,
    workers: Annotated[str | None, Option(metavar="VALUE", help=f"Workers to start. Default: {_WORKERS}.")] = None,
    dtype: _AsInUp = None,
    device: _AsInUp = None,
    block_size: _AsInUp = None,
    device_cache: _AsInUp = None,
    host_cache: Annotated[str | None, Option(metavar="VALUE", help=f"Default: {FIXED_TIERS['host_cache']}.")] = None,
    disk_cache: Annotated[str | None, Option(metavar="VALUE", help=f"Default: {FIXED_TIERS['disk_cache']}.")] = None,
    eviction: _AsInUp = None,
    threads: _AsInUp = None,
    max_running: _AsInUp = None,
    max_batch_tokens: _AsInUp = None,
    data_dir: flags.DataDir = None,
    router: Annotated[str | None, Option(help="Start no cluster, and play against this gRPC HOST:PORT.")] = None,
    api_key: Annotated[str | None, Option(envvar="KVTIER_API_KEY", help="The tenant's key at --router.")] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS to --router, and trust the usual authorities.")] = False,
    tls_ca: Annotated[Path | None, Option(envvar="KVTIER_TLS_CA", help="Use TLS, and trust this authority.")] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Play a trace or a built-in workload, scaled down, against a live cluster."""
    from kvtier_tools.bench.replay.player import Target
    from kvtier_tools.bench.replay.run import OwnCluster, Replay
    from kvtier_tools.simulator.hardware import read_profile
    from kvtier_tools.traces.scaling import Scale
    from kvtier_tools.traces.source import load_trace

    if speed and duration_s:
        raise SetupError("--speed and --duration-s both set the pace; give one of them")
    policies = _policies(policy)
    fleet = {
        "workers": workers, "dtype": dtype, "device": device, "block_size": block_size, "device_cache": device_cache,
        "host_cache": host_cache, "disk_cache": disk_cache, "eviction": eviction, "threads": threads,
        "max_running": max_running, "max_batch_tokens": max_batch_tokens,
    }  # fmt: skip
    given = {name: value for name, value in ({"model": model} | fleet).items() if value is not None}
    settings = read_settings(UpSettings, None, {"workers": _WORKERS} | FIXED_TIERS | given)
    pace = (speed, duration_s or _DURATION_S)
    scale = Scale(requests, block_tokens or settings.block_size, max_output_tokens, *pace, seed)
    run = Replay(load_trace(trace), scale, context_tokens or sys.maxsize, progress)
    if router is None:
        described = settings.model_dump(mode="json", include={"model", *fleet})
        hardware = read_profile(profile) if profile else None
        result = run.against_own(
            OwnCluster(described, data_dir, policies, timeout_s, simulate or bool(profile), hardware)
        )
        described |= tuning()
    else:
        own_only = {"data_dir": data_dir, "simulate": simulate, "profile": profile, "policy": policies != ["kvtier"]}
        _check_router(router, fleet | own_only, tls_ca)
        described = {"router": router, "model": model}
        result = run.against_router(Target([router], timeout_s, model, api_key, tls_ca or tls))
    result = {"options": {"trace": trace} | asdict(scale) | described} | result
    publish("replay", result, panels(result), show, out=out, as_json=as_json)
    samples = [sample for played in result["policies"].values() for sample in played["samples"]]
    if errors := [sample["error"] for sample in samples if sample["error"]]:
        raise SetupError(f"{len(errors):,} of {len(samples):,} requests failed, the first with {errors[0]}")


def _policies(text: str) -> list["Policy"]:
    from kvtier_tools.bench.replay.run import Policy

    names: list[Any] = list(dict.fromkeys(name.strip() for name in text.split(",")))
    if unknown := [name for name in names if name not in get_args(Policy)]:
        raise SetupError(f"--policy {quoted(unknown[0])} is not {' or '.join(get_args(Policy))}")
    return names


def _check_router(router: str, own_only: dict[str, Any], tls_ca: Path | None) -> None:
    if given := [name for name, value in own_only.items() if value]:
        raise SetupError(f"{flag(given[0])} is for a cluster that the replay starts; it cannot go with --router")
    try:
        split_address(router)
    except ValueError as error:
        raise SetupError(f"--router: {error}") from None
    if tls_ca:
        read_authority("--tls-ca", tls_ca)
