"""The scheduler half's way to its store, and the one that leads through the worker which started vLLM."""

import socket
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError
from kvtier.runtime.link import Link
from kvtier_workers import messages as m
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm.rank.pool_mapping import HostPool, map_in_ranks
from kvtier_workers.vllm.slot_plan import SlotPlan
from kvtier_workers.vllm.steps import ShardFacts


class StoreLink(ABC):
    def __init__(self, settings: WorkerSettings) -> None:
        self.settings = settings
        self.data_dir = settings.data_dir
        self.load_policy = settings.load_policy
        self.up = False  # there are tiers below the device, and they answer
        self.lost = False
        self.clearing = 0  # purges that are asked for, and not yet done
        self._host_path = ""
        self._must_pin = settings.host_cache is not None
        self._shards: list[ShardFacts] = []
        self._plan = SlotPlan([])

    @property
    def needs_steps(self) -> bool:
        return False

    @abstractmethod
    def start(self, model: m.CacheSpec, shards: list[ShardFacts], plan: SlotPlan) -> None: ...

    @abstractmethod
    def send(self, *messages: object) -> None: ...

    @abstractmethod
    def receive(self, timeout_s: float) -> list[Any]: ...

    @abstractmethod
    def close(self, reason: str | None = None) -> None:
        """`reason` is why vLLM cannot start."""

    def clear(self) -> bool:
        """Whether a purge of everything has been asked for. A worker's purges come from its routers."""
        return False

    def release_pool(self) -> None:  # noqa: B027 (only replicas share one)
        """Call it whenever no copy uses the host pool."""

    def revive(self, now: float) -> None:  # noqa: B027 (a worker's link is never lost: vLLM ends with it)
        """Call it once no copy uses the host pool."""

    def _attach(self, slots: int) -> None:
        """Waits until the ranks have pinned the host pool. Raises SetupError if one cannot."""
        if slots:
            inode, part_bytes = Path(self._host_path).stat().st_ino, [part.size_bytes for part in self._plan.parts]
            pool = HostPool(self._host_path, inode, slots, part_bytes, self._must_pin, self._plan.stage_ranks)
            map_in_ranks(pool, [shard.address for shard in self._shards])
        self.up = bool(slots)


class WorkerLink(StoreLink):
    def __init__(self, worker: dict[str, Any]) -> None:
        super().__init__(WorkerSettings.model_validate(worker["settings"]))
        self._host_path = worker["host_pool"]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(worker["socket"])
            self._link = Link(connection.detach(), vm.ToScheduler)

    def start(self, model: m.CacheSpec, shards: list[ShardFacts], plan: SlotPlan) -> None:
        self._shards, self._plan = shards, plan
        self._link.send(model)

    def send(self, *messages: object) -> None:
        self._link.send(*messages)

    def receive(self, timeout_s: float) -> list[Any]:
        messages = self._link.receive(timeout_s)
        for message in messages:
            if isinstance(message, m.Attach):
                try:  # it comes ahead of the worker's first request, so no step has been planned
                    self._attach(message.host_slots)
                except SetupError as error:
                    self.close(str(error))
        return messages

    def close(self, reason: str | None = None) -> None:
        if reason:
            self._link.send(m.Failed(reason))
