"""The connector in a rank: it makes the copies that each step lists, and says which are complete.

On CUDA they run beside the steps, and vLLM may ask after them at any time between two calls of the model.
"""

import logging
import math
import os
import platform
from collections import Counter, deque
from pathlib import Path
from typing import Any

import torch

from kvtier.core.errors import SetupError
from kvtier_workers.bridge.transfers import Copy
from kvtier_workers.engine.hardware import map_host_pool
from kvtier_workers.engine.pinning import PinError, pin, unpin
from kvtier_workers.vllm.rank.common_layers import SharingCopier, part_of, split_shard
from kvtier_workers.vllm.rank.pool_mapping import HostPool, PoolListener, out_of_reach
from kvtier_workers.vllm.rank.shard import Shard
from kvtier_workers.vllm.rank.shard_copier import ShardCopier
from kvtier_workers.vllm.slot_plan import RankParts
from kvtier_workers.vllm.steps import ConnectorStep, CopyJob, ShardFacts, StepResult
from kvtier_workers.vllm.support import layer_specs, refusal

log = logging.getLogger(__name__)


class RankHalf:
    def __init__(self, config: Any, kv_cache_config: Any) -> None:
        self._config = config
        self._kv_cache_config = kv_cache_config
        self._rank: int = config.parallel_config.rank
        self._listener = PoolListener(self._attach)
        self._copier: ShardCopier | SharingCopier | None = None
        self._pinned: torch.Tensor | None = None
        self._step_number = -1
        self._unstarted_saves: list[CopyJob] = []
        self._loading: deque[tuple[Copy, list[int]]] = deque()  # each with the jobs that it does
        self._saving: deque[tuple[Copy, list[int]]] = deque()
        self._last_jobs: dict[str, int | None] = {}  # of the requests whose loads are about to end
        self._unfilled: set[int] = set()
        self._failed: set[str] = set()
        self._done: Counter[int] = Counter()
        self.facts = ShardFacts(self._rank, problem="vLLM gave the connector no KV tensors")

    def register(self, caches: dict[str, Any]) -> None:
        """A problem goes to the scheduler half, so that it is told once, and in one line."""
        try:
            specs = layer_specs(self._kv_cache_config)
            self._shard = shard = Shard(caches, specs, self._kv_cache_config.num_blocks)
            layers = self._config.compilation_config.static_forward_context
            names = [name for group in specs.values() for name in group]
            backends = "+".join(sorted({layers[name].get_attn_backend().get_name() for name in names}))
            self._split = split_shard(caches, specs, self._kv_cache_config.num_blocks)
            maker = f"{_hardware(shard.device)} {backends}"
            parts = RankParts(*(part_of(one, maker) for one in (shard, *self._split)))
        except SetupError as error:
            self.facts = ShardFacts(self._rank, problem=str(error))
            return
        self.facts = ShardFacts(self._rank, parts, shard.value_bytes, backends, self._listener.address)

    def before_forward(self, step: ConnectorStep) -> None:
        """Loads start here, so that they run beside this step."""
        if step.number <= self._step_number:
            return
        self._step_number = step.number
        for job in step.loads:
            assert self._copier
            self._loading.append((self._copier.to_device(job.host_slots, job.device_slots), [job.job_id]))
        self._unstarted_saves += step.saves
        self._last_jobs |= step.loaded
        self._unfilled.update(step.unfilled_slots)
        self._failed |= step.failed

    def start_saves(self) -> None:
        """After the step's last layer, a draft's included, for they may read what the step writes."""
        if jobs := self._unstarted_saves:
            assert self._copier
            device_slots = [slot for job in jobs for slot in job.device_slots]
            host_slots = [slot for job in jobs for slot in job.host_slots]
            self._saving.append((self._copier.to_host(device_slots, host_slots), [job.job_id for job in jobs]))
            self._unstarted_saves = []

    def take_ended_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and those of them that have failed."""
        for queue in (self._loading, self._saving):
            while queue and queue[0][0].query():
                self._done.update(queue.popleft()[1])
        first_open = self._loading[0][1][0] if self._loading else math.inf
        ended = {request_id for request_id, job_id in self._last_jobs.items() if job_id is None or job_id < first_open}
        for request_id in ended:
            del self._last_jobs[request_id]
        failed = ended & self._failed
        self._failed -= failed
        return ended, failed

    def take_unfilled(self) -> set[int]:
        unfilled, self._unfilled = self._unfilled, set()
        return unfilled

    def take_result(self) -> StepResult:
        done, self._done = self._done, Counter()
        return StepResult(done, self._step_number)

    def close(self) -> None:
        self._listener.close()
        if self._copier:
            self._copier.close()
        if self._pinned is not None:  # else the driver would keep its pages while the process lives
            unpin(self._pinned)
            self._pinned = None

    def _attach(self, pool: HostPool) -> None:
        """On the listener's thread, while the scheduler waits and no step runs."""
        block_bytes, device = sum(pool.shard_bytes), self._shard.device
        try:
            stat = Path(pool.path).stat()
            if (stat.st_ino, stat.st_size) != (pool.inode, pool.slots * block_bytes):
                raise FileNotFoundError
            fd = os.open(pool.path, os.O_RDWR)
        except OSError:
            raise out_of_reach(self._rank) from None
        try:
            host = map_host_pool(fd, pool.slots, block_bytes, torch.device("cpu"))
        finally:
            os.close(fd)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            try:
                pin(host)
                self._pinned = host
            except PinError as error:
                if pool.must_pin:
                    raise
                log.warning("%s. Until then it is not pinned, so copies are slower", error)
        parts = list(host.split(pool.shard_bytes, dim=1))
        if pool.stage_ranks:
            self._copier = SharingCopier(self._split, parts, self._rank, pool.stage_ranks)
        else:
            self._copier = ShardCopier(self._shard, parts[self._rank])


def _hardware(device: torch.device) -> str:
    """What a backend may choose its layout by."""
    if device.type == "cuda" and not torch.version.hip:
        return "cuda {}.{}".format(*torch.cuda.get_device_capability(device))
    if device.type != "cpu":
        raise refusal(f"on {'ROCm' if torch.version.hip else device.type}", "only NVIDIA GPUs and CPUs are supported")
    tiles = " amx" if getattr(torch.cpu, "_is_amx_tile_supported", bool)() else ""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{tiles}"
