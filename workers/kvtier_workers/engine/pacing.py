"""How the engine's one thread divides its time between steps and moving blocks.

Before each step, transfers may have a pause in proportion to that step. So they stretch the gap between two tokens
by a fixed share at most, and keep their share of the time however long the steps are.

A step that runs ahead is launched as late as still keeps the device busy, since whatever arrives later has missed it.
"""

import math

from kvtier.core.costs import Meters
from kvtier_workers.bridge.transfers import ANSWER_S, Transfers
from kvtier_workers.engine.scheduler import Scheduler
from kvtier_workers.engine.sequence import Work

PAUSE_SHARE = 0.25  # of a step, while decodes run
PIECE_TOKENS = 128  # copied between two looks at the clock
COPY_POLL_S = 0.0002
QUICK_LAUNCH_S = 0.005  # a replay takes less. An eager pass keeps the device busy while it is launched
_PLAN_S = 0.001  # for waking up and planning
_IDLE_S = 0.5  # blocks expire without traffic too


class Pacer:
    def __init__(self, transfers: Transfers, scheduler: Scheduler, meters: Meters, block_size: int) -> None:
        self._transfers = transfers
        self._scheduler = scheduler
        self._meters = meters
        self._piece_blocks = max(1, PIECE_TOKENS // block_size)
        self._decode_step_s = 0.0
        self._launch_s: dict[int, float] = {}  # the latest, by `_size_class`
        self._paused_at: float | None = None
        self._copied = False

    def copy(self) -> None:
        self._copied = self._transfers.copy(self._piece_blocks if self._scheduler.decoding else None)

    def count_step(self, batch: list[Work], seconds: float) -> None:
        self._paused_at = None
        if all(work.end - work.start == 1 for work in batch):
            self._decode_step_s = seconds

    def count_launch(self, batch: list[Work], seconds: float) -> None:
        self._launch_s[_size_class(batch)] = seconds

    def wait_s(self, batch: list[Work], now: float) -> float | None:
        """None once the batch is to run."""
        wait_s = self._poll_s
        if not batch:
            self._paused_at = None
            return wait_s
        answer_s = self._answer_due_at - now
        if not self._copied and answer_s <= 0:
            return None
        if self._paused_at is None:
            self._paused_at = now
        left_s = self._paused_at + self._pause_s(batch) - now
        return min(wait_s, left_s, max(answer_s, 0.0)) if left_s > 0 else None

    def wait_ahead_s(self, batch: list[Work], ran_s: float, now: float) -> float | None:
        """None once the batch is to be launched behind the step that has been on the device for `ran_s`."""
        running, launch_s = self._scheduler.launched[0], self._launch_s.get(_size_class(batch), math.inf)
        if not batch or launch_s > QUICK_LAUNCH_S or self._is_awaited(running):
            return self._poll_s
        early_s = self._step_s(running) - ran_s - 2 * launch_s - _PLAN_S
        wait_s = max(early_s, self._answer_due_at - now)
        return min(wait_s, self._poll_s) if wait_s > 0 else None

    def _is_awaited(self, batch: list[Work]) -> bool:
        """Whether it draws a first token, or may let a waiting request start, by filling a block or by ending."""
        if any(work.samples and not work.sequence.generated for work in batch):
            return True
        return self._scheduler.has_waiting and any(
            work.start < work.sequence.prompt_tokens or work.sequence.ended or work.end + 1 >= work.sequence.max_length
            for work in batch
        )

    @property
    def _answer_due_at(self) -> float:
        return max(self._transfers.answer_due_at, self._scheduler.reuse.answer_due_at)

    @property
    def _poll_s(self) -> float:
        return 0.0 if self._copied else COPY_POLL_S if self._transfers.copying else _IDLE_S

    def _step_s(self, batch: list[Work]) -> float:
        return max(self._decode_step_s, sum(self._meters.least_prefill_s(work.start, work.end) for work in batch))

    def _pause_s(self, batch: list[Work]) -> float:
        step_s = self._step_s(batch)
        return max(ANSWER_S, step_s * PAUSE_SHARE if self._scheduler.decoding else step_s)


def _size_class(batch: list[Work]) -> int:
    """Steps whose prefill is of a like size take a like time to launch. Decodes alone are class 0."""
    return sum(work.end - work.start - 1 for work in batch).bit_length()
