"""What the simulator says of a replay. It is told the fleet and its speeds, and nothing that the replay measured."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError
from kvtier.core.units import MIB
from kvtier_tools.probes.links import measure_disk, measure_host
from kvtier_tools.probes.shapes import find_shape
from kvtier_tools.settings import UpSettings
from kvtier_tools.simulator.fleet import simulate
from kvtier_tools.simulator.hardware import REFERENCE, Hardware, Link
from kvtier_tools.simulator.spec import FleetSpec, PolicyName, SimRequest
from kvtier_tools.traces.scaling import Arrival
from kvtier_workers.checkpoint import find_model
from kvtier_workers.engine.hardware import choose_device, choose_dtype
from kvtier_workers.messages import Loaded
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.settings import EngineSettings, WorkerSettings

_HIT_RATE_POINTS = 3
_TTFT_SHARE = 0.25
_MOVED_BYTES = 64 * MIB
_MOVED_BLOCKS = (4, 256)


class Predictor:
    """Make it before the cluster starts: without a profile, it times copies and the disk."""

    def __init__(self, settings: UpSettings, profile: Hardware | None) -> None:
        self._settings = settings
        self._device = choose_device(settings.device, 0)
        dtype = choose_dtype(settings.dtype, self._device)
        self._shape = find_shape(str(find_model(settings.model, settings.revision)), settings.block_size, dtype)
        if profile and profile.token_bytes != self._shape.token_bytes:
            raise SetupError(
                f"the profile has {profile.token_bytes:,} bytes a token, and this model {self._shape.token_bytes:,}; "
                "run `kvtier doctor --json` with the same --model and --dtype"
            )
        self._hardware = profile or self._with_own_links(settings.data_dir)

    def _with_own_links(self, folder: Path) -> Hardware:
        layout, (fewest, most) = self._shape.layout, _MOVED_BLOCKS
        blocks = min(max(_MOVED_BYTES // layout.block_bytes, fewest), most)
        host, (disk, _) = measure_host(layout, blocks, self._device), measure_disk(layout.block_bytes, blocks, [folder])
        return replace(
            REFERENCE,
            token_bytes=self._shape.token_bytes,
            host_read=Link(host.read_bytes_per_s, host.latency_s),
            host_write=Link(host.write_bytes_per_s, host.latency_s),
            disk_read=Link(disk.read_bytes_per_s, disk.latency_s),
            disk_write=Link(disk.write_bytes_per_s, disk.latency_s),
            on_cpu=self._device.type == "cpu",
        )

    def fleet(self, policy: PolicyName, device_tokens: int, speeds: dict[str, Any]) -> FleetSpec:
        settings, size = self._settings, self._settings.block_size
        engine = settings.model_dump(include={*EngineSettings.model_fields, "data_dir"})
        model = Loaded(b"", b"", "", self._shape.layout.block_bytes, 0, device_tokens // size, 0, 0, "", "", {})
        budgets = Budgets.plan(WorkerSettings.model_validate(engine), model)
        return FleetSpec(
            workers=settings.workers,
            hardware=replace(self._hardware, **speeds),
            block_size=size,
            device_tokens=device_tokens,
            host_tokens=budgets.host_blocks * size,
            disk_tokens=budgets.disk_blocks * size,
            policy=policy,
            peer_fetch=policy == "kvtier",  # a router with one worker knows no peer
            eviction=settings.eviction,
            max_running=settings.max_running,
            max_batch_tokens=settings.max_batch_tokens,
        )


def prediction(fleet: FleetSpec, arrivals: list[Arrival], measured: dict[str, Any]) -> dict[str, Any]:
    outcome = simulate([SimRequest(a.at_s, a.packed_prompt, a.output_tokens) for a in arrivals], fleet)
    by_worker = {f"worker-{index}": count for index, count in enumerate(outcome.requests_by_worker)}
    result: dict[str, Any] = {"fleet": asdict(fleet), "simulated": asdict(outcome) | {"requests_by_worker": by_worker}}
    if not measured["failed"]:
        points = 100 * (outcome.hit_rate - measured["hit_rate"])
        share = outcome.ttft_mean_s / measured["ttft_mean_s"] - 1
        result["difference"] = {
            "hit_rate_points": points,
            "hit_rate_target_points": _HIT_RATE_POINTS,
            "ttft_mean_share": share,
            "ttft_mean_target_share": _TTFT_SHARE,
            "within_targets": abs(points) <= _HIT_RATE_POINTS and abs(share) <= _TTFT_SHARE,
        }
    return result
