"""One run of the doctor. A step that fails is reported, and only the steps that need it are left out."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from kvtier.core.blocks import Tier
from kvtier.core.errors import SetupError, one_line
from kvtier.core.units import MIB
from kvtier.runtime import process_memory
from kvtier.runtime.file_systems import file_system_type
from kvtier.runtime.resources import usable_cores
from kvtier_tools.bench.tiers.driver import TierPlan
from kvtier_tools.bench.tiers.folders import (
    disk_caveats,
    nearest_folder,
    require_memory,
    require_space,
    scratch_folders,
)
from kvtier_tools.doctor import checks
from kvtier_tools.doctor.compute import estimate_compute
from kvtier_tools.probes.links import measure_disk, measure_host
from kvtier_tools.probes.profile import Compute, Link, pays_from_tokens
from kvtier_tools.probes.shapes import find_shape
from kvtier_workers.attention.batch import dtype_name
from kvtier_workers.engine import hardware
from kvtier_workers.settings import WorkerSettings

_FORMAT = 1
_DEFAULT_SHAPES = {"cpu": "135m", "cuda": "8b"}
_MOVED_BYTES = 256 * MIB
_MOVED_BLOCKS = (4, 1024)

_T = TypeVar("_T")


def examine(settings: WorkerSettings, model: str | None, progress: Callable[[str], None]) -> dict[str, Any]:
    """The report. Raises SetupError, before it measures anything, for settings that cannot be tried."""
    parents = [nearest_folder(folder) for folder in settings.disk_dirs or [settings.data_dir]]
    with scratch_folders(parents) as scratch:
        return _Examination(settings, model, parents, scratch, progress).run()


class _Examination:
    def __init__(
        self,
        settings: WorkerSettings,
        model: str | None,
        parents: list[Path],
        scratch: list[Path],
        progress: Callable[[str], None],
    ) -> None:
        torch.set_num_threads(usable_cores())
        process_memory.keep_scratch_memory()
        try:
            self._device = hardware.choose_device(settings.device, 0)
        except RuntimeError as error:  # the card is taken, or its driver is broken
            raise SetupError(f"cannot use --device {settings.device}: {one_line(error)[:300]}") from None
        dtype = hardware.choose_dtype(settings.dtype, self._device)
        self._shape = find_shape(model or _DEFAULT_SHAPES[self._device.type], settings.block_size, dtype)
        self._layout = self._shape.layout
        self._parents = parents
        self._scratch = scratch
        self._progress = progress
        self._checks: list[dict[str, str]] = []
        self._notes = [] if self._device.type == "cuda" else [_why_no_gpu()]
        self._compute: Compute | None = None
        self._links: dict[str, Link] = {}
        block_bytes, (fewest, most) = self._layout.block_bytes, _MOVED_BLOCKS
        self._blocks = min(max(_MOVED_BYTES // block_bytes, fewest), most)
        require_space(parents, TierPlan(block_bytes, self._blocks, self._blocks).disk_bytes(len(parents)))
        require_memory(5 * self._blocks * block_bytes)

    def run(self) -> dict[str, Any]:
        if self._check("device", partial(checks.check_device, self._device, self._layout.dtype)):
            self._examine_compute()
            self._examine_tiers()
        return self._report()

    def _examine_compute(self) -> None:
        place = (self._layout, self._shape.heads, self._device)
        backend, logged = checks.worker_backend(*place)
        self._check("attention", partial(checks.check_attention, backend, logged, *place))
        self._compute = self._attempt("model speed", partial(estimate_compute, self._shape, self._device, backend))

    def _examine_tiers(self) -> None:
        layout, device = self._layout, self._device
        if device.type != "cuda":
            self._record("pinning", "skipped", "only a GPU needs pinned memory")
        elif not self._check("pinning", partial(checks.check_pinning, layout, self._blocks, device)):
            return
        if not self._check("host tier", partial(checks.check_round_trip, Tier.HOST, layout, device, self._scratch)):
            return
        if host := self._attempt("host speed", partial(measure_host, layout, self._blocks, device)):
            self._links["host"] = host
        if not self._check("disk tier", partial(checks.check_round_trip, Tier.DISK, layout, device, self._scratch)):
            return
        if disk := self._attempt("disk speed", partial(measure_disk, layout.block_bytes, self._blocks, self._scratch)):
            self._links["disk"], cached_share = disk
            self._notes += disk_caveats(self._parents, cached_share)

    def _check(self, name: str, check: Callable[[], str]) -> bool:
        if seen := self._attempt(name, check):
            self._record(name, "ok", seen)
        return bool(seen)

    def _attempt(self, name: str, step: Callable[[], _T]) -> _T | None:
        self._progress(f"checking: {name}")
        try:
            return step()
        except Exception as error:  # whatever a driver or a disk throws is a finding
            kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
            self._record(name, "failed", f"{kind}{one_line(error)[:700]}")
            return None

    def _record(self, name: str, status: str, detail: str) -> None:
        self._checks.append({"name": name, "status": status, "detail": detail})

    def _report(self) -> dict[str, Any]:
        shape, layout = self._shape, self._layout
        return {
            "format": _FORMAT,
            "ok": all(check["status"] != "failed" for check in self._checks),
            "checks": self._checks,
            "notes": self._notes,
            "device": str(self._device),
            "folders": [{"path": str(folder), "file_system": file_system_type(folder)} for folder in self._parents],
            "model": {
                "name": shape.name,
                "dtype": dtype_name(layout.dtype),
                "layers": layout.layers,
                "context_tokens": shape.context_tokens,
                "block_size": layout.block_size,
                "token_bytes": shape.token_bytes,
            },
            "compute": asdict(self._compute) if self._compute else None,
            **{tier: asdict(self._links[tier]) if tier in self._links else None for tier in ("host", "disk")},
            "pays_from_tokens": self._pays_from_tokens(),
        }

    def _pays_from_tokens(self) -> dict[str, int | None]:
        if not self._compute or "host" not in self._links:
            return {}
        sizes = (self._shape.token_bytes, self._layout.block_size, self._shape.context_tokens)
        links = list(self._links.values())  # the way from the disk leads through the host
        return {tier: pays_from_tokens(self._compute, links[:n], *sizes) for n, tier in enumerate(self._links, 1)}


def _why_no_gpu() -> str:
    if torch.cuda.is_available():
        return "The GPU was not checked, because --device is cpu."
    reason = "torch sees no CUDA device" if torch.version.cuda else "this build of torch has no CUDA"
    return f"There is no GPU to use ({reason}), so the device tier is ordinary memory."
