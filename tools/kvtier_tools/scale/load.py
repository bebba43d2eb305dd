"""A trace made into load of any rate and duration.

If the trace has more requests than are needed, whole conversations are drawn from it. If it has fewer, it is repeated
in laps, and within a lap played by several shifted copies side by side. Each lap of each copy has prompts of its own.

    copy 0   |-------- lap --------|-------- lap --------|
    copy 1   -- lap ----|-------- lap --------|---- lap --
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from msgspec import structs

from kvtier_tools.scale.plan import Traffic
from kvtier_tools.traces.rows import Row
from kvtier_tools.traces.scaling import Arrival, Scale, families, scale_trace

_SHORTEST_LAP_S = 1.0


class Scheduled(NamedTuple):
    at_s: float
    variant: int
    position: int  # in the lap


@dataclass(frozen=True)
class TraceLoad:
    lap: list[Arrival]
    family: list[int]  # of each arrival; a family keeps to one tenant
    lap_s: float
    laps: int
    copies: int
    tenants: int
    requests: int

    @classmethod
    def plan(cls, rows: list[Row], traffic: Traffic, rate: float, block_tokens: int, context_tokens: int) -> Self:
        requests = max(1, round(rate * traffic.duration_s))
        span_s = max(rows[-1].timestamp / 1000, _SHORTEST_LAP_S)
        laps = min(math.ceil(traffic.duration_s / span_s), math.ceil(requests / len(rows)))
        copies = math.ceil(requests / laps / len(rows))
        count, lap_s = math.ceil(requests / laps / copies), traffic.duration_s / laps
        scale = Scale(count, block_tokens, traffic.max_output_tokens, None, lap_s * count / (count + 1))
        lap, family = scale_trace(rows, scale, context_tokens), [0] * count
        for number, members in enumerate(families([arrival.row for arrival in lap], count)):
            for index in members:
                family[index] = number
        return cls(lap, family, lap_s, laps, copies, traffic.tenants, requests)

    def schedule(self) -> Iterator[Scheduled]:
        """In the order of time. The few that whole laps have too many are left out evenly."""
        total = len(self.lap) * self.laps * self.copies
        numbered = enumerate(heapq.merge(*map(self._copy, range(self.copies))))
        return (scheduled for number, scheduled in numbered if number * self.requests % total < self.requests)

    def arrival(self, scheduled: Scheduled) -> Arrival:
        arrival, variants = self.lap[scheduled.position], self.copies * (self.laps + 1)
        row = structs.replace(
            arrival.row, hash_ids=[block * variants + scheduled.variant for block in arrival.row.hash_ids]
        )
        return replace(arrival, at_s=scheduled.at_s, row=row)

    def tenant(self, scheduled: Scheduled) -> int:
        return (self.family[scheduled.position] + scheduled.variant) % self.tenants

    def _copy(self, copy: int) -> Iterator[Scheduled]:
        shift_s = self.lap_s * copy / self.copies
        for lap in range(self.laps + 1):
            for position, arrival in enumerate(self.lap):
                early = arrival.at_s < shift_s  # so it falls into the lap before
                if 0 <= lap - early < self.laps:
                    yield Scheduled(lap * self.lap_s + arrival.at_s - shift_s, lap * self.copies + copy, position)
