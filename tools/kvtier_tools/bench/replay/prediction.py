"""What the simulator says of a replay. It is told the fleet and its speeds, and nothing that the replay measured."""

import asyncio
import contextlib
import math
import secrets
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from kvtier.core.errors import SetupError
from kvtier.core.units import MIB
from kvtier_tools.bench.replay.player import Played, Target, ask
from kvtier_tools.layer_mix import ALL_FULL, LayerMix
from kvtier_tools.probes.disk import measure_disk
from kvtier_tools.settings import UpSettings
from kvtier_tools.simulator.fleet import simulate
from kvtier_tools.simulator.hardware import REFERENCE, Hardware, LinkSpeed
from kvtier_tools.simulator.spec import FleetSpec, PolicyName, SimRequest
from kvtier_tools.traces.scaling import Arrival
from kvtier_workers.checkpoint import find_model
from kvtier_workers.messages import CacheSpec
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.settings import EngineSettings, WorkerSettings

_MOVED_BYTES = 64 * MIB
_MOVED_BLOCKS = (4, 256)
_ANSWER_TOKENS = 8
_SHORTEST_TOKENS = 64
_LONGEST_TOKENS = 32_768
_ENOUGH_S = 5.0  # no longer prompt follows one that took so long


class Predictor:
    """The simulator's view of a cluster. Make it before that starts: without a profile, it times copies and disk."""

    def __init__(self, settings: UpSettings, profile: Hardware | None) -> None:
        from kvtier_tools.probes.shapes import find_shape  # a replay without the simulator needs no torch
        from kvtier_workers.engine.hardware import choose_device, choose_dtype

        self._settings = settings
        self._device = choose_device(settings.device, 0)
        dtype = choose_dtype(settings.dtype, self._device)
        self._shape = find_shape(str(find_model(settings.model, settings.revision)), settings.block_size, dtype)
        if profile and profile.token_bytes != self._shape.token_bytes:
            raise SetupError(
                f"the profile has {profile.token_bytes:,} bytes a token, and this model {self._shape.token_bytes:,}; "
                "run `kvtier doctor --json` with the same --model and --dtype"
            )
        self._hardware = replace(profile or self._with_own_links(settings.data_dir), layers=self._layers())

    def _layers(self) -> LayerMix:
        """As our own engine keeps them."""
        from kvtier_workers.engine import architectures
        from kvtier_workers.engine.model.loading import layer_groups

        config, only_window = self._shape.config, architectures.only_window(self._shape.config)
        if not (layer_groups(config).windows or (only_window or math.inf) < self._shape.context_tokens):
            return ALL_FULL
        windows = list(filter(None, architectures.layer_windows(config)))
        return LayerMix(config.num_hidden_layers - len(windows), len(windows), max(windows))

    def _with_own_links(self, folder: Path) -> Hardware:
        from kvtier_tools.probes.copies import measure_host

        layout, (fewest, most) = self._shape.layout, _MOVED_BLOCKS
        blocks = min(max(_MOVED_BYTES // layout.block_bytes, fewest), most)
        host, (disk, _) = measure_host(layout, blocks, self._device), measure_disk(layout.block_bytes, blocks, [folder])
        return replace(
            REFERENCE,
            token_bytes=self._shape.token_bytes,
            host_read=LinkSpeed(host.read_bytes_per_s, host.latency_s),
            host_write=LinkSpeed(host.write_bytes_per_s, host.latency_s),
            disk_read=LinkSpeed(disk.read_bytes_per_s, disk.latency_s),
            disk_write=LinkSpeed(disk.write_bytes_per_s, disk.latency_s),
            on_cpu=self._device.type == "cpu",
        )

    def fleet(self, policy: PolicyName, device_tokens: int, speeds: dict[str, Any]) -> FleetSpec:
        settings, size = self._settings, self._settings.block_size
        engine = settings.model_dump(include={*EngineSettings.model_fields, "data_dir"})
        fleet = FleetSpec(hardware=replace(self._hardware, **speeds), block_size=size)
        fleet = replace(fleet, device_tokens=device_tokens, max_batch_tokens=settings.max_batch_tokens)
        paging, page_bytes = fleet.paging, fleet.page_bytes
        pages = paging.pages(device_tokens // size) if paging.groups else device_tokens // size
        if settings.device_cache and not paging.is_plain:  # its longest prompt tells the pool's size only roughly
            groups = 1 + len(paging.groups)
            pages = settings.device_cache.blocks("--device-cache", size, page_bytes * groups) * groups
        model = CacheSpec(b"", b"", "", page_bytes, 0, pages, 0, paging.groups)
        budgets = Budgets.plan(WorkerSettings.model_validate(engine), model)
        device, host, disk = (
            count * page_bytes // self._hardware.token_bytes
            for count in (pages, budgets.host_blocks, budgets.disk_blocks)
        )
        return replace(
            fleet,
            workers=settings.workers,
            device_tokens=device,
            host_tokens=host,
            disk_tokens=disk,
            policy=policy,
            peer_fetch=policy == "kvtier",  # a router with one worker knows no peer
            eviction=settings.eviction,
            max_running=settings.max_running,
        )


def prediction(fleet: FleetSpec, arrivals: list[Arrival], measured: dict[str, Any]) -> dict[str, Any]:
    outcome = simulate([SimRequest(a.at_s, a.packed_prompt, a.output_tokens) for a in arrivals], fleet)
    by_worker = {f"worker-{index}": count for index, count in enumerate(outcome.requests_by_worker)}
    result: dict[str, Any] = {"fleet": asdict(fleet), "simulated": asdict(outcome) | {"requests_by_worker": by_worker}}
    if not measured["failed"]:
        points = 100 * (outcome.hit_rate - measured["hit_rate"])
        share = outcome.ttft_mean_s / measured["ttft_mean_s"] - 1
        result["difference"] = {"hit_rate_points": points, "ttft_mean_share": share}
    return result


async def calibrate(target: Target, context_tokens: int) -> list[Played]:
    """Cold prompts of doubling lengths, through all routers at once, since the workers share a machine."""
    longest = min(context_tokens - _ANSWER_TOKENS, _LONGEST_TOKENS)
    if longest < 2:
        raise SetupError(f"requests of at most {context_tokens} tokens are too short to calibrate with; give --profile")
    length, salt = min(_SHORTEST_TOKENS, longest // 2), secrets.token_hex(16)
    samples: list[Played] = []
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(target.client(router)) for router in target.routers]
        while True:
            prompt = list(secrets.token_bytes(length))
            asked = (ask(client, prompt, _ANSWER_TOKENS, cache_mode="off", cache_salt=salt) for client in clients)
            samples += await asyncio.gather(*asked)
            if errors := [sample.error for sample in samples if sample.error]:
                raise SetupError(f"a request of the calibration failed: {errors[0]}")
            if length == longest or samples[-1].ttft_s > _ENOUGH_S:
                return samples
            length = min(2 * length, longest)


def speeds(samples: list[Played]) -> dict[str, float]:
    """The fields of `Hardware` that say what computing costs."""
    lengths = [sample.prompt_tokens for sample in samples]
    token_s, pair_s = _fit([(n, n * n / 2) for n in lengths], [sample.ttft_s for sample in samples])
    step_s, context_s = _fit([(1, n) for n in lengths], [statistics.fmean(sample.gaps_s) for sample in samples])
    return {"prefill_token_s": token_s, "attention_pair_s": pair_s, "decode_step_s": step_s, "decode_pair_s": context_s}


def _fit(units: list[tuple[float, float]], times_s: list[float]) -> tuple[float, float]:
    """The seconds for each of two kinds of unit. Where noise would make one negative, the first explains it all."""
    counts = np.array(units)
    first_s, second_s = map(float, np.linalg.lstsq(counts, np.array(times_s), rcond=None)[0])
    return (first_s, second_s) if min(first_s, second_s) > 0 else (sum(times_s) / float(counts[:, 0].sum()), 0.0)
