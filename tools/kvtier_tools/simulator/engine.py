"""The engine's process on simulated time: the real engine in its real loop, with steps that only take time."""

import bisect
import itertools
import sys
from collections.abc import Callable

from kvtier.core.costs import Meters
from kvtier_tools.simulator.clock import Alarm, Clock
from kvtier_tools.simulator.hardware import Hardware
from kvtier_tools.simulator.links import Copier
from kvtier_tools.simulator.spec import FleetSpec
from kvtier_workers import messages as m
from kvtier_workers.engine.core import Engine
from kvtier_workers.engine.pacing import COPY_POLL_S
from kvtier_workers.engine.scheduler import WARM_UP_TOKENS, SchedulerLimits
from kvtier_workers.engine.sequence import Work

_TOKEN = m.SampledToken(0)
_PLAN_S = 1e-6  # so that time moves on while the engine polls

# These requests each got a token at each of these times.
OnTokens = Callable[[list[str], list[float]], None]


class EngineProcess:
    def __init__(
        self,
        clock: Clock,
        spec: FleetSpec,
        hardware: Hardware,
        send: Callable[[list[m.FromEngine]], None],
        on_tokens: OnTokens,
    ) -> None:
        self._clock = clock
        self._hardware = hardware
        self._block_size = spec.block_size
        self._send = send
        self._on_tokens = on_tokens
        device = "cpu" if spec.hardware.on_cpu else "cuda"
        batch_tokens = spec.batch_tokens
        self.limits = SchedulerLimits(
            spec.block_size, min(spec.max_running, batch_tokens), batch_tokens, spec.cheap_first, spec.paging
        )
        self.copier = Copier(clock, hardware, spec.page_bytes)
        copier = self.copier if spec.host_tokens or spec.disk_tokens else None
        self.meters = Meters(spec.hardware.attention_pair_s / spec.hardware.prefill_token_s)
        warm_up = [(0, min(WARM_UP_TOKENS[device], batch_tokens))]
        self.meters.add_step(hardware.step_s(warm_up, 0, 0), warm_up)
        device_blocks = spec.blocks(spec.device_tokens)
        self.engine = Engine(self.limits, device_blocks, sys.maxsize, frozenset(), copier, self.meters, spec.eviction)
        self._inbox: list[m.ToEngine] = []
        self._alarm = Alarm(clock, self._turn)
        self._stepping = False
        self._coasting: list[Work] = []
        self._coast_ends: list[float] = []

    def receive(self, message: m.ToEngine) -> None:
        self._inbox.append(message)
        if self._coasting:
            self._coast_until(self._clock.now)
        elif not self._stepping:
            self._alarm.no_later_than(self._clock.now)

    def _turn(self) -> None:
        engine, now = self.engine, self._clock.now
        if self._coasting:
            self._end_coast(self._coast_ends[: bisect.bisect_right(self._coast_ends, now)])
        inbox, self._inbox = self._inbox, []
        for message in inbox:
            engine.handle(message, now)
        batch = engine.plan(now, now)
        wait_s = engine.wait_s(batch, now)
        if wait_s is None:
            self._begin(batch)
        elif wait_s == COPY_POLL_S and not batch:
            self._alarm.no_later_than(self.copier.next_end_at() + _PLAN_S)
        elif engine.transfers.busy or engine.scheduler.running or engine.scheduler.has_waiting:
            self._alarm.no_later_than(now + wait_s + _PLAN_S)
        self._send(engine.take_messages())

    def _begin(self, batch: list[Work]) -> None:
        now = self._clock.now
        contexts = [work.start for work in batch if work.sequence.decoding]
        prefills = [(work.start, work.end) for work in batch if not work.sequence.decoding]
        step_s = self._hardware.step_s(prefills, len(contexts), sum(contexts))
        if not prefills and (steps := self._uneventful_steps(batch)):
            growth_s = len(batch) * self._hardware.decode_pair_s
            ends = itertools.accumulate((step_s + step * growth_s for step in range(steps)), initial=now)
            self._coasting, self._coast_ends = batch, list(ends)[1:]
            copy_end_at = self.copier.next_end_at()
            self._coast_until(copy_end_at if copy_end_at > now else self._coast_ends[-1])
        else:
            self._stepping = True
            self._clock.after(step_s, lambda: self._end_step(batch, now))

    def _end_step(self, batch: list[Work], started_at: float) -> None:
        self._stepping = False
        sampled = [work.sequence.request_id for work in batch if work.samples]
        self._on_tokens(sampled, [self._clock.now])
        self.engine.complete(batch, [_TOKEN] * len(sampled), started_at, self._clock.now)
        self._send(self.engine.take_messages())
        self._alarm.no_later_than(self._clock.now)

    def _uneventful_steps(self, batch: list[Work]) -> int:
        """Decode steps in which the engine would decide nothing, unless a message comes or a copy ends.

        No block fills in them, no request ends or loads, and no tokens are copied between pages.
        """
        is_loading = any(sequence.loading for sequence in self.engine.scheduler.running)
        if is_loading or any(copy.tokens for work in batch for copy in work.copies):
            return 0
        return min(
            min(
                -(len(work.sequence.tokens) + 1) % self._block_size if work.end % self._block_size else 0,
                work.sequence.sampling.max_tokens - work.sequence.generated - 1,
            )
            for work in batch
        )

    def _coast_until(self, time_s: float) -> None:
        """To the end of the step that runs at that time."""
        ends = self._coast_ends
        self._alarm.no_later_than(ends[min(bisect.bisect_left(ends, time_s), len(ends) - 1)])

    def _end_coast(self, ends: list[float]) -> None:
        batch, self._coasting = self._coasting, []
        for work in batch:
            work.sequence.tokens += [_TOKEN.token_id] * len(ends)
            work.sequence.computed += len(ends)
            work.sequence.tail.written = work.sequence.computed
        self._on_tokens([work.sequence.request_id for work in batch], ends)
