"""What a worker is compared with: the hardware in plain calls, at the best of its runs, and plain transformers."""

import importlib.metadata
import os
import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch

from kvtier.core.units import MIB
from kvtier.runtime.resources import usable_cores
from kvtier_tools.bench.local import BLOCK_SIZE
from kvtier_tools.bench.plain import PlainModel
from kvtier_tools.bench.samples import ms_since
from kvtier_tools.gpu_report.plan import BATCHES, Journal, ReportPlan
from kvtier_tools.probes.copies import timed_s, worker_device
from kvtier_tools.probes.disk import plain_trip, random_blocks
from kvtier_tools.probes.folders import disk_caveats, scratch_folders
from kvtier_tools.probes.shapes import ModelShape, find_shape
from kvtier_workers.attention.batch import dtype_name
from kvtier_workers.checkpoint import find_model
from kvtier_workers.engine import hardware

_RUNS = 10
_MATRIX_SIDE = {"cpu": 1024, "cuda": 8192}
_MEMORY_MOVES = 3  # times `moved_bytes`: enough to hide a launch, and fewer than 2**31 values
_FILE_WRITE_BYTES = 4 * MIB
_NEW_TOKENS = 32  # few, for its steps are slow


def measure_floors(plan: ReportPlan, scratch: Path, journal: Journal) -> None:
    device = worker_device(plan.device)
    dtype = hardware.choose_dtype("auto", device)
    journal.record("machine", value=_machine(device))
    journal.record("model", value=_model(find_shape(plan.model, BLOCK_SIZE, dtype)))
    journal.record("floors", "flop_per_s", value=_flop_per_s(dtype, device))
    journal.record("floors", "memory_bytes_per_s", value=_bandwidth(_MEMORY_MOVES * plan.moved_bytes, dtype, device))
    host = torch.ones(plan.moved_bytes, dtype=torch.uint8, pin_memory=plan.on_gpu)
    card = torch.ones_like(host, device=device)
    to_device_s = _best_s(lambda: card.copy_(host, non_blocking=True), device)
    to_host_s = _best_s(lambda: host.copy_(card, non_blocking=True), device)
    journal.record("floors", "to_device_bytes_per_s", value=host.nbytes / to_device_s)
    journal.record("floors", "to_host_bytes_per_s", value=host.nbytes / to_host_s)
    with scratch_folders([scratch]) as folders:
        trip = plain_trip(random_blocks(plan.moved_bytes // _FILE_WRITE_BYTES, _FILE_WRITE_BYTES), folders)
    journal.record("floors", "file_bytes_per_s", value=plan.moved_bytes / trip.read_s)
    journal.record("notes", "file", value=disk_caveats([scratch.parent], trip.cached_share))


def _machine(device: torch.device) -> dict[str, object]:
    names = {package.name for package in importlib.metadata.distributions()} & {"torch", "triton", "transformers"}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})",
        "vram_bytes": torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else 0,
        "cores": usable_cores(),
        "load_average": os.getloadavg()[0],
        "versions": {"Python": platform.python_version()} | {n: importlib.metadata.version(n) for n in sorted(names)},
    }


def _model(shape: ModelShape) -> dict[str, object]:
    layout = shape.layout
    layer_weights = layout.layers * shape.layer_weights
    return {
        "dtype": dtype_name(layout.dtype),
        "block_bytes": layout.block_bytes,
        "token_bytes": shape.token_bytes,
        "weight_bytes": (layer_weights + shape.output_weights) * layout.dtype.itemsize,  # those that a step reads
        "token_flop": 2 * layer_weights,
        "pair_flop": 4 * layout.layers * shape.heads * layout.head_dim,  # for a query and a key that it attends to
    }


def _flop_per_s(dtype: torch.dtype, device: torch.device) -> float:
    side = _MATRIX_SIDE[device.type]
    left, right = (torch.randn(side, side, dtype=dtype, device=device) for _ in range(2))
    return 2 * side**3 / _best_s(lambda: torch.nn.functional.linear(left, right), device)


def _bandwidth(size_bytes: int, dtype: torch.dtype, device: torch.device) -> float:
    """The better of a copy, with both its reads and its writes counted, and a product with one vector."""
    matrix = torch.rand(size_bytes // dtype.itemsize // 4096, 4096, dtype=dtype, device=device)
    other, vector = matrix.clone(), matrix[:1].clone()
    copy_s = _best_s(lambda: other.copy_(matrix), device)
    return size_bytes / min(copy_s / 2, _best_s(lambda: torch.nn.functional.linear(vector, matrix), device))


def _best_s(work: Callable[[], object], device: torch.device) -> float:
    return min(timed_s(work, device) for _ in range(_RUNS))


def measure_plain(plan: ReportPlan, _scratch: Path, journal: Journal) -> None:
    """With the worker's weights and prompts."""
    model = PlainModel(find_model(plan.model), "auto")
    for size in BATCHES:
        for _ in range(2):  # the first round chooses an attention kernel for each length
            step_s = model.decode_step_s(plan.batch(size), min(plan.new_tokens, _NEW_TOKENS))
        journal.record("plain", "step_ms", size, value=1000 * step_s)
    for length in plan.prefix_tokens:
        prompt = plan.prompt(length)
        for _ in range(2):  # the first allocates memory too. Its figure stands only if time runs out
            started_at = time.perf_counter()
            token_id = model.next_token(prompt)
            journal.record("plain", "ttft", length, value={"ttft_ms": ms_since(started_at), "token_id": token_id})
