"""Blocks between the host pool and the device, at shuffled slots: through the engine's copier and the connector's."""

import contextlib
import json
import random
import statistics
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from kvtier.core.errors import SetupError
from kvtier_tools.bench.local import BLOCK_SIZE
from kvtier_tools.gpu_report.plan import Journal, ReportPlan
from kvtier_tools.probes.copies import Pools, equal_pools, finish, time_copies, worker_device
from kvtier_tools.probes.disk import TIER, random_blocks
from kvtier_workers.attention.batch import KvLayout
from kvtier_workers.bridge.transfers import Copier
from kvtier_workers.checkpoint import find_model
from kvtier_workers.engine import hardware
from kvtier_workers.engine.copiers import as_bytes
from kvtier_workers.vllm.rank.shard import Shard

_ROUNDS = 7


def measure_engine(plan: ReportPlan, _scratch: Path, journal: Journal) -> None:
    device, layout = _device_and_layout(plan)
    with equal_pools(layout, plan.moved_bytes // layout.block_bytes, device) as pools:
        _measure("engine", pools.copier, pools, journal)


def measure_connector(plan: ReportPlan, _scratch: Path, journal: Journal) -> None:
    from kvtier_workers.vllm.rank.shard_copier import ShardCopier  # if this fails, the engine's figures still come

    device, layout = _device_and_layout(plan)
    blocks = plan.moved_bytes // layout.block_bytes
    with (
        equal_pools(layout, blocks, device) as pools,
        contextlib.closing(ShardCopier(_shard(layout, blocks, device), pools.host)) as copier,
    ):
        journal.record("copies", "connector", "method", value=copier.method)
        _measure("connector", copier, pools, journal)


def _device_and_layout(plan: ReportPlan) -> tuple[torch.device, KvLayout]:
    """Without transformers, which takes longer to import than the copies take."""
    device = worker_device(plan.device)
    config = json.loads((find_model(plan.model) / "config.json").read_bytes())
    layers, kv_heads = config["num_hidden_layers"], config["num_key_value_heads"]
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    return device, KvLayout(layers, kv_heads, BLOCK_SIZE, head_dim, hardware.choose_dtype("auto", device))


def _shard(layout: KvLayout, blocks: int, device: torch.device) -> Shard:
    """As vLLM lays its KV out on CUDA by default: a storage for each layer, and tokens outermost in a page."""
    size = (blocks, layout.block_size, layout.kv_heads, 2 * layout.head_dim)
    caches = {
        f"layer.{layer}": torch.zeros(size, dtype=layout.dtype, device=device).transpose(1, 2)
        for layer in range(layout.layers)
    }
    spec = SimpleNamespace(page_size_bytes=layout.block_bytes // layout.layers)
    return Shard(caches, {0: dict.fromkeys(caches, spec)}, blocks)


def _measure(path: str, copier: Copier, pools: Pools, journal: Journal) -> None:
    host, card = pools.host, as_bytes(pools.device)
    rng = random.Random(0)
    host_slots, device_slots, other_slots = (rng.sample(range(len(host)), len(host)) for _ in range(3))
    sent = torch.from_numpy(random_blocks(*host.shape))
    host.copy_(sent)
    finish(copier.to_device(host_slots, device_slots))
    host.zero_()
    finish(copier.to_host(device_slots, other_slots))
    if not all(host[back].equal(sent[slot]) for slot, back in zip(host_slots, other_slots, strict=True)):
        raise SetupError(f"a trip to {card.device} and back changed the bytes")
    for direction, start, source, target in (
        ("to_device", partial(copier.to_device, host_slots, device_slots), host, card),
        ("to_host", partial(copier.to_host, device_slots, host_slots), card, host),
    ):
        samples_s, launches_s = time_copies(start, source, target, _ROUNDS)
        speeds = {
            "bytes_per_s": host.nbytes / statistics.median(samples_s.pop(TIER)),
            "plain_bytes_per_s": host.nbytes / min(map(min, samples_s.values())),
            "launch_ms": 1000 * statistics.median(launches_s),
        }
        journal.record("copies", path, direction, value=speeds)
