"""Blocks between the host pool and the device, at shuffled slots: through the engine's copier and the connector's."""

import contextlib
import json
import random
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch

from kvtier.core.errors import SetupError
from kvtier.runtime.resources import usable_cores
from kvtier_tools.bench.local import BLOCK_SIZE
from kvtier_tools.gpu_report.journal import Journal
from kvtier_tools.gpu_report.plan import Plan
from kvtier_tools.probes.copies import Pools, equal_pools, finish, timed_s
from kvtier_tools.probes.disk import random_blocks
from kvtier_workers.attention.batch import KvLayout
from kvtier_workers.bridge.transfers import Copier, Copy
from kvtier_workers.checkpoint import find_model
from kvtier_workers.engine import hardware
from kvtier_workers.engine.copiers import as_bytes
from kvtier_workers.vllm.rank.shard import Shard

_ROUNDS = 7


def measure_engine(plan: Plan, journal: Journal) -> None:
    device, layout = _device_and_layout(plan)
    with equal_pools(layout, plan.moved_bytes // layout.block_bytes, device) as pools:
        _measure("engine", pools.copier, pools, journal)


def measure_connector(plan: Plan, journal: Journal) -> None:
    from kvtier_workers.vllm.rank.shard_copier import ShardCopier  # if this fails, the engine's figures still come

    device, layout = _device_and_layout(plan)
    blocks = plan.moved_bytes // layout.block_bytes
    with (
        equal_pools(layout, blocks, device) as pools,
        contextlib.closing(ShardCopier(_shard(layout, blocks, device), pools.host)) as copier,
    ):
        journal.record("copies", "connector", "method", value=copier.method)
        _measure("connector", copier, pools, journal)


def _device_and_layout(plan: Plan) -> tuple[torch.device, KvLayout]:
    """Without transformers, which takes longer to import than the copies take."""
    torch.set_num_threads(usable_cores())
    device = hardware.choose_device("cuda" if plan.on_gpu else "cpu", 0)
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
    return Shard(caches, dict.fromkeys(caches, spec), blocks)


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
    up = _speeds(lambda: copier.to_device(host_slots, device_slots), host, card, card.device)
    journal.record("copies", path, "to_device", value=up)
    down = _speeds(lambda: copier.to_host(device_slots, host_slots), card, host, card.device)
    journal.record("copies", path, "to_host", value=down)


def _speeds(
    start: Callable[[], Copy], source: torch.Tensor, target: torch.Tensor, device: torch.device
) -> dict[str, float]:
    """In turns with one plain copy of as many bytes. The launch is what the model's thread pays."""
    launches_s: list[float] = []

    def copy() -> None:
        started_at = time.perf_counter()
        running = start()
        launches_s.append(time.perf_counter() - started_at)
        finish(running)

    own_s, plain_s = [], []
    for _ in range(_ROUNDS):
        own_s.append(timed_s(copy, device))
        plain_s.append(timed_s(lambda: target.copy_(source, non_blocking=True), device))
    return {
        "bytes_per_s": source.nbytes / statistics.median(own_s),
        "plain_bytes_per_s": source.nbytes / min(plain_s),
        "launch_ms": 1000 * statistics.median(launches_s),
    }
