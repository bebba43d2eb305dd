"""One run of the doctor. A step that fails is reported, and only the steps that need it are left out."""

import logging.handlers
import platform
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from kvtier.core.blocks import Tier
from kvtier.core.errors import SetupError, one_line
from kvtier.core.units import MIB, format_bytes
from kvtier.runtime import process_memory
from kvtier.runtime.file_systems import file_system_type
from kvtier_tools.doctor.compute import estimate_compute
from kvtier_tools.probes.copies import attached_pools, equal_pools, finish, measure_host, worker_device
from kvtier_tools.probes.disk import measure_disk
from kvtier_tools.probes.driver import TierDriver, TierPlan, chain
from kvtier_tools.probes.folders import disk_caveats, nearest_folder, require_memory, require_space, scratch_folders
from kvtier_tools.probes.profile import Compute, TierSpeeds, pays_from_tokens
from kvtier_tools.probes.shapes import ModelShape, find_cached_model
from kvtier_workers.attention.batch import Backend, KvLayout, dtype_name
from kvtier_workers.attention.choice import choose_backend
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.reference import TOLERANCE, worst_error
from kvtier_workers.engine import architectures, hardware
from kvtier_workers.engine.copiers import as_bytes
from kvtier_workers.settings import WorkerSettings

_FORMAT = 1
_DEFAULT_SHAPES = {"cpu": "135m", "cuda": "8b"}
_MOVED_BYTES = 256 * MIB
_MOVED_BLOCKS = (4, 1024)
_TRIP_BLOCKS = 4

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
        process_memory.keep_scratch_memory()
        try:
            self._device = worker_device(settings.device)
        except RuntimeError as error:  # the card is taken, or its driver is broken
            raise SetupError(f"cannot use --device {settings.device}: {one_line(error)[:300]}") from None
        dtype = hardware.choose_dtype(settings.dtype, self._device)
        self._model = find_cached_model(model or _DEFAULT_SHAPES[self._device.type], settings.block_size, dtype)
        self._layout = self._model.page
        self._parents = parents
        self._scratch = scratch
        self._progress = progress
        self._checks: list[dict[str, str]] = []
        self._notes = [] if self._device.type == "cuda" else [_why_no_gpu()]
        self._compute: Compute | None = None
        self._links: dict[str, TierSpeeds] = {}
        block_bytes, (fewest, most) = self._layout.block_bytes, _MOVED_BLOCKS
        self._blocks = min(max(_MOVED_BYTES // block_bytes, fewest), most)
        require_space(parents, TierPlan(block_bytes, self._blocks, self._blocks).disk_bytes(len(parents)))
        require_memory(5 * self._blocks * block_bytes)

    def run(self) -> dict[str, Any]:
        if self._check("device", partial(check_device, self._device, self._layout.dtype)):
            if self._model.shape:
                self._examine_compute(self._model.shape)
            else:
                self._record("attention", "skipped", "only vLLM runs this model, so its prefill is not estimated")
            self._examine_tiers()
        return self._report()

    def _examine_compute(self, shape: ModelShape) -> None:
        place = (shape.layout, shape.heads, self._device)
        backend, logged = _worker_backend(*place, has_sinks=architectures.has_sinks(shape.config))
        self._check("attention", partial(check_attention, backend, logged, *place))
        self._compute = self._attempt("model speed", partial(estimate_compute, shape, self._device, backend))

    def _examine_tiers(self) -> None:
        layout, device = self._layout, self._device
        if device.type != "cuda":
            self._record("pinning", "skipped", "only a GPU needs pinned memory")
        elif not self._check("pinning", partial(check_pinning, layout, self._blocks, device)):
            return
        if not self._check("host tier", partial(check_round_trip, Tier.HOST, layout, device, self._scratch)):
            return
        if host := self._attempt("host speed", partial(measure_host, layout, self._blocks, device)):
            self._links["host"] = host
        if not self._check("disk tier", partial(check_round_trip, Tier.DISK, layout, device, self._scratch)):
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
        model, layout = self._model, self._layout
        return {
            "format": _FORMAT,
            "ok": all(check["status"] != "failed" for check in self._checks),
            "checks": self._checks,
            "notes": self._notes,
            "device": str(self._device),
            "folders": [{"path": str(folder), "file_system": file_system_type(folder)} for folder in self._parents],
            "model": {
                "name": model.name,
                "dtype": dtype_name(layout.dtype),
                "layers": model.mix.count,
                "layer_mix": str(model.mix),
                "context_tokens": model.context_tokens,
                "block_size": layout.block_size,
                "token_bytes": model.token_bytes,
            },
            "compute": asdict(self._compute) if self._compute else None,
            **{tier: asdict(self._links[tier]) if tier in self._links else None for tier in ("host", "disk")},
            "pays_from_tokens": self._pays_from_tokens(),
        }

    def _pays_from_tokens(self) -> dict[str, int | None]:
        if not self._compute or "host" not in self._links:
            return {}
        sizes = (self._model.token_bytes, self._layout.block_size, self._model.context_tokens, self._model.mix)
        links = list(self._links.values())  # the way from the disk leads through the host
        return {tier: pays_from_tokens(self._compute, links[:n], *sizes) for n, tier in enumerate(self._links, 1)}


def _why_no_gpu() -> str:
    if torch.cuda.is_available():
        return "The GPU was not checked, because --device is cpu."
    reason = "torch sees no CUDA device" if torch.version.cuda else "this build of torch has no CUDA"
    return f"There is no GPU to use ({reason}), so the device tier is ordinary memory."


def check_device(device: torch.device, dtype: torch.dtype) -> str:
    """Like every check, it returns what it saw, or raises."""
    ones = torch.ones(64, 64, dtype=dtype, device=device)
    if not bool((ones @ ones == 64).all()):
        raise SetupError(f"a matrix product on {device} is wrong")
    if device.type == "cpu":
        return f"CPU, {platform.machine()}, {torch.get_num_threads()} threads; torch {torch.__version__}"
    free, total = map(format_bytes, torch.cuda.mem_get_info(device))
    return f"{torch.cuda.get_device_name(device)}, {free} of {total} free; torch {torch.__version__}"


def _worker_backend(layout: KvLayout, heads: int, device: torch.device, *, has_sinks: bool) -> tuple[Backend, str]:
    """The attention that a worker would choose, and what it would log about that."""
    log, handler = logging.getLogger(choose_backend.__module__), logging.handlers.BufferingHandler(capacity=100)
    log.addHandler(handler)
    try:
        backend = choose_backend(layout, heads, device, has_sinks=has_sinks)
        return backend, " ".join(record.getMessage() for record in handler.buffer)
    finally:
        log.removeHandler(handler)


def check_attention(backend: Backend, logged: str, layout: KvLayout, heads: int, device: torch.device) -> str:
    if device.type == "cuda" and backend is gathered_attention:
        raise SetupError(logged or "the Triton kernel failed its check")
    name, allowed = backend.__name__.replace("_", " "), TOLERANCE[layout.dtype]
    error = worst_error(backend, layout, heads, device, None)
    seen = f"{name}: {error:.0e} from the reference, limit {allowed:.0e}"
    if not error <= allowed:
        raise SetupError(seen)
    return seen


def check_pinning(layout: KvLayout, blocks: int, device: torch.device) -> str:
    with equal_pools(layout, blocks, device) as pools:
        if not pools.host.is_pinned():
            raise SetupError("CUDA accepted the host pool, but does not treat it as pinned")
        return f"{format_bytes(pools.host.nbytes)} of shared memory, pinned in place"


def check_round_trip(tier: Tier, layout: KvLayout, device: torch.device, folders: list[Path]) -> str:
    """From the device down to `tier`, and back into other slots."""
    disk_blocks = _TRIP_BLOCKS if tier is Tier.DISK else 0
    plan = TierPlan(layout.block_bytes, _TRIP_BLOCKS, disk_blocks, layout.dtype.itemsize, compression="on")
    blocks = chain(0, _TRIP_BLOCKS)
    sources, targets = list(range(0, 2 * _TRIP_BLOCKS, 2)), list(range(2 * _TRIP_BLOCKS - 1, 0, -2))
    with (
        TierDriver(folders, plan) as driver,
        attached_pools(layout, 2 * _TRIP_BLOCKS, device, driver.host_fd, plan.host_slots) as pools,
    ):
        sent = as_bytes(pools.device.normal_())[sources]
        driver.start()
        finish(pools.copier.to_host(sources, driver.offer(blocks)))
        driver.release()
        if tier is Tier.DISK:
            driver.restart_cold()
        finish(pools.copier.to_device(driver.fetch(blocks, tier), targets))
        if not as_bytes(pools.device)[targets].equal(sent):
            raise SetupError(f"the blocks that came back from the {tier.name.lower()} tier are not those that went")
    return f"{_TRIP_BLOCKS} blocks came back bit for bit{', after a restart' if tier is Tier.DISK else ''}"
