"""`kvtier bench replay`: a trace, scaled down, against a live cluster."""

import asyncio
import contextlib
import sys
from dataclasses import asdict
from typing import Any, Literal, get_args

from kvtier.core.errors import SetupError, quoted
from kvtier.runtime.addresses import split_address
from kvtier.runtime.datadir import read_secret
from kvtier.runtime.tls import read_authority
from kvtier_tools.bench.options import REPLAY_DURATION_S, REPLAY_WORKERS, ReplayOptions
from kvtier_tools.bench.replay.cluster import context_behind, router_each, worker_hello
from kvtier_tools.bench.replay.player import Target, play, summary
from kvtier_tools.bench.replay.prediction import Predictor, calibrate, prediction, speeds
from kvtier_tools.bench.report import progress
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.scratch import FIXED_TIERS, checked_settings, scratch_settings, show_problems, tuning
from kvtier_tools.server_process import flag
from kvtier_tools.settings import UpSettings
from kvtier_tools.simulator.hardware import read_profile
from kvtier_tools.traces.scaling import Arrival, Scale, reuse, scale_trace
from kvtier_tools.traces.source import load_trace

Policy = Literal["kvtier", "round-robin"]

_CLUSTER_SETTINGS = (  # those of `kvtier up` that are flags here
    *("workers", "dtype", "device", "block_size", "device_cache", "host_cache", "disk_cache"),
    *("eviction", "threads", "max_running", "max_batch_tokens"),
)


class Replay:
    """The runs of one trace. It is scaled once, for the first cluster's limit, so that all get the same requests."""

    def __init__(self, options: ReplayOptions) -> None:
        if options.speed and options.duration_s:
            raise SetupError("--speed and --duration-s both set the pace; give one of them")
        self._policies: list[Any] = list(dict.fromkeys(name.strip() for name in options.policy.split(",")))
        if unknown := [name for name in self._policies if name not in get_args(Policy)]:
            raise SetupError(f"--policy {quoted(unknown[0])} is not {' or '.join(get_args(Policy))}")
        names = ("model", *_CLUSTER_SETTINGS)
        given = {name: value for name in names if (value := getattr(options, name)) is not None}
        settings = checked_settings({"workers": str(REPLAY_WORKERS)} | FIXED_TIERS | given, flag)
        self._settings = settings.model_dump(mode="json", include=set(names))
        block_tokens, duration_s = options.block_tokens or settings.block_size, options.duration_s or REPLAY_DURATION_S
        pace = (options.speed, duration_s)
        self._scale = Scale(options.requests, block_tokens, options.max_output_tokens, *pace, options.seed)
        self._options = options
        self._rows = load_trace(options.trace)
        self._arrivals: list[Arrival] = []

    def run(self) -> dict[str, Any]:
        return self._against_own() if self._options.router is None else self._against_router(self._options.router)

    def _against_router(self, router: str) -> dict[str, Any]:
        options = self._options
        given = [name for name in (*_CLUSTER_SETTINGS, "data_dir", "simulate", "profile") if getattr(options, name)]
        if given := given + ["policy"] * (self._policies != ["kvtier"]):
            raise SetupError(f"{flag(given[0])} is for a cluster that the replay starts; it cannot go with --router")
        try:
            split_address(router)
        except ValueError as error:
            raise SetupError(f"--router: {error}") from None
        if options.tls_ca:
            read_authority("--tls-ca", options.tls_ca)
        target = Target([router], options.timeout_s, options.model, options.api_key, options.tls_ca or options.tls)
        longest = max(a.prompt_tokens + a.output_tokens for a in self._scaled())
        self._arrivals = self._scaled(asyncio.run(context_behind(target, longest)))
        return self._result({"kvtier": self._play(target)}, {"router": router, "model": options.model})

    def _against_own(self) -> dict[str, Any]:
        options, runs, predictor = self._options, {}, None
        profile = read_profile(options.profile) if options.profile else None
        self._scaled()  # what cannot fit is refused before anything starts
        for policy in self._policies:
            with scratch_settings(options.data_dir, **self._settings) as settings:
                if (options.simulate or profile) and not predictor:
                    predictor = Predictor(settings, profile)
                runs[policy] = self._run(policy, settings, predictor)
        return self._result(runs, self._settings | tuning())

    def _run(self, policy: Policy, settings: UpSettings, predictor: Predictor | None) -> dict[str, Any]:
        progress(f"{policy}: starting a cluster")
        with LocalCluster(settings, show_problems) as cluster, contextlib.ExitStack() as own_routers:
            hello = asyncio.run(worker_hello(cluster.worker_addresses[0], read_secret(settings.worker_token_path())))
            limit_tokens = min(hello.model.context_tokens, hello.device_tokens)
            self._arrivals = self._arrivals or self._scaled(limit_tokens)
            routers = own_routers.enter_context(router_each(cluster.worker_addresses, settings.data_dir))
            target, calibrated = Target(routers, self._options.timeout_s), {}
            if predictor and not self._options.profile:
                progress(f"{policy}: calibrating")
                calibrated = speeds(asyncio.run(calibrate(target, limit_tokens)))
            if policy == "kvtier":
                own_routers.close()
                target = Target([cluster.grpc_address], self._options.timeout_s)
            run = self._play(target)
        if predictor:
            run |= prediction(predictor.fleet(policy, hello.device_tokens, calibrated), self._arrivals, run["measured"])
        return run

    def _scaled(self, limit_tokens: int = sys.maxsize) -> list[Arrival]:
        return scale_trace(self._rows, self._scale, min(limit_tokens, self._options.context_tokens or sys.maxsize))

    def _play(self, target: Target) -> dict[str, Any]:
        progress(f"playing {len(self._arrivals):,} requests over {self._arrivals[-1].at_s:,.0f} s")
        played = asyncio.run(play(target, self._arrivals))
        samples = [{"at_s": a.at_s} | asdict(request) for a, request in zip(self._arrivals, played, strict=True)]
        return {"measured": summary(played), "samples": samples}

    def _result(self, runs: dict[Policy, dict[str, Any]], cluster: dict[str, Any]) -> dict[str, Any]:
        arrivals = self._arrivals
        traffic = {
            "requests": len(arrivals),
            "span_s": arrivals[-1].at_s,
            "prompt_tokens": sum(arrival.prompt_tokens for arrival in arrivals),
            "cut_prompts": sum(arrival.cut for arrival in arrivals),
            "reuse": reuse([arrival.row for arrival in arrivals], self._scale.block_tokens),
            "trace_requests": len(self._rows),
            "trace_reuse": reuse(self._rows),
        }
        options = {"trace": self._options.trace} | asdict(self._scale) | cluster
        return {"options": options, "traffic": traffic, "policies": runs}
