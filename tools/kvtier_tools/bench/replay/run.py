"""`kvtier bench replay`: a trace, scaled down, against a live cluster."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kvtier.runtime.datadir import read_secret
from kvtier_tools.bench.replay.calibration import calibrate, speeds
from kvtier_tools.bench.replay.cluster import context_behind, router_each, worker_hello
from kvtier_tools.bench.replay.player import Target, play, summary
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.scratch import scratch_settings, show_problems
from kvtier_tools.settings import UpSettings
from kvtier_tools.traces.rows import Row
from kvtier_tools.traces.scaling import Arrival, Scale, reuse, scale_trace

if TYPE_CHECKING:
    from kvtier_tools.bench.replay.prediction import Predictor
    from kvtier_tools.simulator.hardware import Hardware

Policy = Literal["kvtier", "round-robin"]


@dataclass(frozen=True)
class OwnCluster:
    settings: dict[str, Any]  # of `kvtier up`
    parent: Path | None  # of the data folders
    policies: list[Policy]
    timeout_s: float
    simulate: bool = False
    profile: "Hardware | None" = None


class Replay:
    """The trace is scaled once, for the first cluster's limit, so that every run gets the same requests."""

    def __init__(self, rows: list[Row], scale: Scale, context_tokens: int, progress: Callable[[str], None]) -> None:
        self._rows = rows
        self._scale = scale
        self._context_tokens = context_tokens
        self._progress = progress
        self._arrivals: list[Arrival] = []

    def against_router(self, target: Target) -> dict[str, Any]:
        longest = max(a.prompt_tokens + a.output_tokens for a in self._scaled(self._context_tokens))
        self._arrivals = self._scaled(asyncio.run(context_behind(target, longest)))
        return self._result({"kvtier": self._play(target)})

    def against_own(self, own: OwnCluster) -> dict[str, Any]:
        self._scaled(self._context_tokens)  # what cannot fit is refused before anything starts
        runs, predictor = {}, None
        for policy in own.policies:
            with scratch_settings(own.parent, **own.settings) as settings:
                if own.simulate and not predictor:
                    from kvtier_tools.bench.replay.prediction import Predictor

                    predictor = Predictor(settings, own.profile)
                runs[policy] = self._run(own, policy, settings, predictor)
        return self._result(runs)

    def _run(
        self, own: OwnCluster, policy: Policy, settings: UpSettings, predictor: "Predictor | None"
    ) -> dict[str, Any]:
        self._progress(f"{policy}: starting a cluster")
        with LocalCluster(settings, show_problems) as cluster, contextlib.ExitStack() as own_routers:
            hello = asyncio.run(worker_hello(cluster.worker_addresses[0], read_secret(settings.worker_token_path())))
            limit_tokens = min(hello.model.context_tokens, hello.device_tokens)
            self._arrivals = self._arrivals or self._scaled(limit_tokens)
            routers = own_routers.enter_context(router_each(cluster.worker_addresses, settings.data_dir))
            target, calibrated = Target(routers, own.timeout_s), {}
            if predictor and not own.profile:
                self._progress(f"{policy}: calibrating")
                calibrated = speeds(asyncio.run(calibrate(target, limit_tokens)))
            if policy == "kvtier":
                own_routers.close()
                target = Target([cluster.grpc_address], own.timeout_s)
            run = self._play(target)
        if predictor:
            from kvtier_tools.bench.replay.prediction import prediction

            run |= prediction(predictor.fleet(policy, hello.device_tokens, calibrated), self._arrivals, run["measured"])
        return run

    def _scaled(self, limit_tokens: int) -> list[Arrival]:
        return scale_trace(self._rows, self._scale, min(limit_tokens, self._context_tokens))

    def _play(self, target: Target) -> dict[str, Any]:
        self._progress(f"playing {len(self._arrivals):,} requests over {self._arrivals[-1].at_s:,.0f} s")
        played = asyncio.run(play(target, self._arrivals, self._progress))
        samples = [{"at_s": a.at_s} | asdict(request) for a, request in zip(self._arrivals, played, strict=True)]
        return {"measured": summary(played), "samples": samples}

    def _result(self, runs: dict[Policy, dict[str, Any]]) -> dict[str, Any]:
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
        return {"traffic": traffic, "policies": runs}
