"""Copies as the scheduler half sees them: they leave with the next step, and are complete once every rank says so."""

import itertools
from collections import Counter
from dataclasses import dataclass

from kvtier_workers.bridge.transfers import Copy
from kvtier_workers.vllm.steps import ConnectorStep, CopyJob


@dataclass(slots=True)
class _SharedCopy:
    job: CopyJob
    ranks_left: int

    def query(self) -> bool:
        return not self.ranks_left


class RankCopier:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._ids = itertools.count()
        self._open: dict[int, _SharedCopy] = {}
        self._open_loads: dict[int, int] = {}  # from a job's first device slot
        self.next_step = ConnectorStep(0)

    def to_device(self, host_slots: list[int], device_slots: list[int]) -> Copy:
        copy = self._add(self.next_step.loads, host_slots, device_slots)
        self._open_loads[device_slots[0]] = copy.job.job_id
        return copy

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> Copy:
        return self._add(self.next_step.saves, host_slots, device_slots)

    def last_load_into(self, device_slots: list[int]) -> int | None:
        """The job that is last to write to a request's slots, if any is not complete."""
        return max((self._open_loads[slot] for slot in device_slots if slot in self._open_loads), default=None)

    def take_step(self) -> ConnectorStep:
        step, self.next_step = self.next_step, ConnectorStep(self.next_step.number + 1)
        return step

    def hear(self, done: Counter[int]) -> None:
        for job_id, ranks in done.items():
            self._open[job_id].ranks_left -= ranks
            if self._open[job_id].query():
                slot = self._open.pop(job_id).job.device_slots[0]
                if self._open_loads.get(slot) == job_id:
                    del self._open_loads[slot]

    def _add(self, jobs: list[CopyJob], host_slots: list[int], device_slots: list[int]) -> _SharedCopy:
        jobs.append(job := CopyJob(next(self._ids), host_slots, device_slots))
        copy = self._open[job.job_id] = _SharedCopy(job, self._ranks)
        return copy
