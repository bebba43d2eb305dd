"""What the scheduler half and the rank halves say to each other. vLLM carries it, with each step and its output."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvtier_workers.vllm.slot_plan import RankParts


@dataclass
class ShardFacts(KVConnectorHandshakeMetadata):
    """A rank's part of every block, or the `problem` with it."""

    rank: int
    parts: RankParts = field(default_factory=RankParts)
    value_bytes: int = 0
    backend: str = ""
    address: bytes = b""  # where it waits to be told of the host pool
    problem: str | None = None


@dataclass(frozen=True)
class CopyJob:
    job_id: int
    host_slots: list[int]
    device_slots: list[int]  # see `pages.page_number`


@dataclass
class ConnectorStep(KVConnectorMetadata):
    number: int
    loads: list[CopyJob] = field(default_factory=list)
    saves: list[CopyJob] = field(default_factory=list)
    loaded: dict[str, int | None] = field(default_factory=dict)  # requests that get no more loads, and their last job
    unfilled_slots: list[int] = field(default_factory=list)  # promised to them, in vain
    failed: set[str] = field(default_factory=set)  # of those requests, the ones that must compute all again


@dataclass
class StepResult(KVConnectorWorkerMetadata):
    """It may come with the output of an earlier step than the one that made it, or of a later one."""

    done: Counter[int]  # for each job, the ranks that have just completed it
    step_number: int  # the latest step that they have all begun

    def aggregate(self, other: "StepResult") -> "StepResult":
        return StepResult(self.done + other.done, min(self.step_number, other.step_number))
