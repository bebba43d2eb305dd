"""What one tier has learnt of one tenant's traffic.

Time is counted in the tenant's misses: a turnover is as many as fill its room. So the speed of the traffic and the
size of a block do not matter, and idle hours and other tenants' floods take no time at all.
"""

from collections import deque

from kvtier.cache.eviction.history import History
from kvtier.cache.eviction.lifetimes import Plan, plan
from kvtier.cache.eviction.survival import EPOCHS_PER_TURNOVER, HORIZON_EPOCHS, Survival
from kvtier.core.keys import Key

_REQUESTS_PER_PLAN = 16  # at least, and at least an epoch


class Learner:
    def __init__(self, clock: float) -> None:
        self.clock = clock  # in epochs: the worth of a block that is used now and has no bonus
        self._survival = Survival()
        self.history = History(self._survival)
        self._plan = Plan()
        self._epochs = 0.0  # as `clock`, without its jumps
        self._planned_in = 0
        self._requests = 0
        self._epoch_times: deque[float] = deque(maxlen=HORIZON_EPOCHS)  # when each ended

    def use(self, keys: list[Key], missed: int, room: float, used_at: float) -> list[float]:
        """Learn from a request, and give each of its blocks a bonus. `missed` and `room` are in blocks."""
        passed = min(missed / room, 1.0) * EPOCHS_PER_TURNOVER
        self.clock += passed
        self._epochs += passed
        self._requests += 1
        runs = self.history.use(keys)
        while self._survival.epoch + 1 <= self._epochs:
            self._survival.end_epoch()
            self._epoch_times.append(used_at)
        if self._requests >= _REQUESTS_PER_PLAN and self._survival.epoch > self._planned_in:
            self._plan = plan(self._survival.forecasts(), room, self._survival.epoch)
            self._survival.fade()
            self._planned_in, self._requests = self._survival.epoch, 0
        bonuses = []
        for run in runs:
            bonuses += [self._plan.bonus(run.kind, run.marks[-1] / 256)] * run.blocks
        return bonuses

    def catch_up(self, least_worth: float) -> None:
        """Jump ahead if the next victim would go much too early, so that an outdated plan cannot keep newcomers out.

        It is due an LRU lifetime after the clock read its worth. Misses come in bursts, so half of that is enough.
        """
        self.clock = max(self.clock, least_worth + self._plan.lru_life / 2)

    @property
    def lru_edge(self) -> float | None:
        """When the block that LRU would evict next was used, as the plan has it. None if the plan is LRU."""
        if not self._plan.last_steps:
            return None
        return self._epoch_times[-min(round(self._plan.lru_life) + 1, len(self._epoch_times))]
