"""The engine as a state machine: messages in, a batch out, its tokens in, messages out.

It has no torch, socket or clock, so tests drive the very code that serves. `process` supplies the real ones.

    one step at a time   plan 1, complete 1, plan 2, complete 2, ...
    running ahead        plan 1, launch 1, plan 2, launch 2, complete_launched 1, plan 3, launch 3, ...

Planning ahead takes for granted that every sequence goes on. If one ends instead, its work is thrown away.
"""

import math
from typing import Protocol

from kvtier.cache.eviction.lru import Eviction
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Change, Tier
from kvtier.core.costs import MIN_MEASURED_TOKENS, Meters
from kvtier.store import messages as tiers
from kvtier_workers import messages as m
from kvtier_workers.bridge.expiry_pace import ExpiryPace
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.bridge.transfers import Copier
from kvtier_workers.engine.device_cache import PoolCache
from kvtier_workers.engine.groups.reuse import GroupReuse
from kvtier_workers.engine.pacing import Pacer
from kvtier_workers.engine.reuse import PrefixReuse
from kvtier_workers.engine.scheduler import Scheduler, SchedulerLimits
from kvtier_workers.engine.sequence import Sequence, Work
from kvtier_workers.engine.tails.reuse import TailReuse

_MASK_POLL_S = 0.001
_SIGN_OF_LIFE_S = 0.5


class Masks(Protocol):
    """See `sampling.grammar_masks`. Without it, grammars are not enforced."""

    are_awaited: bool

    def ask(self, sequence: Sequence) -> None:
        """Begin the work on the mask for its next token."""

    def forget(self, sequence: Sequence) -> None: ...

    def poll(self) -> list[tuple[Sequence, m.SamplingError]]:
        """Set each sequence's `awaits_mask`, and return those whose grammars have failed."""


class Engine:
    def __init__(
        self,
        limits: SchedulerLimits,
        device_blocks: int,
        context_tokens: int,
        eos_token_ids: frozenset[int],
        copier: Copier | None,
        meters: Meters,
        eviction: Eviction = "lru",
        masks: Masks | None = None,
    ) -> None:
        self._block_size = limits.block_size
        self._max_batch_tokens = limits.max_batch_tokens
        self._paging = paging = limits.paging
        pool_tokens = paging.longest_tokens(device_blocks, limits.block_size, context_tokens)
        self._max_length = min(context_tokens, pool_tokens) + 1  # the last token needs no KV
        self._eos_token_ids = eos_token_ids
        self._meters = meters
        self._masks = masks
        self._alive_at = -math.inf
        self._expiry_pace = ExpiryPace()
        self._sequences: dict[str, Sequence] = {}
        self._outbox: list[m.FromEngine] = []
        self._changes: list[Change] = []
        self._progress: dict[str, int] = {}
        self._stopping = False
        self._began_at = 0.0  # when the device got to the oldest launched step
        self._counted_at = 0.0  # until when the load policy knows of that step
        self._load_only: list[Sequence] = []
        self.pool = Pool(Tier.DEVICE, device_blocks, self._changes.append, eviction)
        self._device = PoolCache(self.pool.directory)
        self.store = StoreClient(self._device, copier, self._outbox.append, meters, limits.block_size)
        self.transfers, self.load_policy = self.store.transfers, self.store.load_policy
        self._tails = TailReuse(self.pool, self.store, limits.block_size, len(paging.groups))
        self._device.on_purge, self._device.worth_spilling = self._tails.purge, self._tails.cache.worth_spilling
        if copier:
            self._outbox.append(tiers.WatchPartials())
        parts, ask = (self.pool, self.store, self._tails, limits.block_size), self._outbox.append if copier else None
        reuse = PrefixReuse(*parts) if paging.is_plain else GroupReuse(*parts, paging, ask)
        self.scheduler = Scheduler(self.pool, self.store, reuse, meters, limits)
        self._pacer = Pacer(self.transfers, self.scheduler, meters, limits.block_size)

    @property
    def stopped(self) -> bool:
        return self._stopping and not (self.transfers.busy or self.scheduler.launched)

    def handle(self, message: m.ToEngine, now: float) -> None:
        match message:
            case m.Submit():
                sequence = Sequence(message, self._block_size, self._max_length, self._paging)
                self._sequences[message.request_id] = sequence
                self.store.add(sequence)
                self.scheduler.add(sequence)
                if sequence.grammar and self._masks:
                    self._masks.ask(sequence)
                if sequence.load_only:
                    self._load_only.append(sequence)
            case m.Cancel() if message.request_id in self._sequences:
                self._remove(self._sequences[message.request_id], now)
            case m.Stop():
                self._stopping = True
                for sequence in list(self._sequences.values()):
                    self._remove(sequence, now)
            case m.Held():
                self.scheduler.reuse.hear(message)
            case tiers.Partials():
                self._tails.cache.stored.apply(message)
            case tiers.Found() | tiers.Grant():
                self.store.handle(message, now)
                if not self.scheduler.decoding:
                    self.transfers.copy()
            case tiers.Purge() | tiers.EndPurge() | tiers.Retire() | tiers.Rules() | tiers.Flush():
                self.store.handle(message, now)

    def plan(self, now: float, wall_now: float) -> list[Work]:
        """The next step's batch. Planning again without running it is harmless."""
        if self.scheduler.launched:
            self._count_launched(now, watched=True)
        self.transfers.poll()
        self._expire(now, self.store.age_clock(now, wall_now))
        if self._masks:
            self._poll_masks(self._masks, now)
        self.scheduler.arrange(now)
        while self._load_only and (loaded := next((s for s in self._load_only if s.reported_hits), None)):
            self._outbox.append(m.Token(loaded.request_id, m.SampledToken(0), "length", loaded.report))
            self._remove(loaded, now)
            self.scheduler.arrange(now)
        self._device.spill(self.transfers)
        self._pacer.copy()
        return self.scheduler.batch()

    def wait_s(self, batch: list[Work], now: float) -> float | None:
        """For how long to wait for a message before planning again, or None to run the batch just planned.

        The end of a launched step ends the wait too.
        """
        if self.scheduler.launched:
            wait_s = self._pacer.wait_ahead_s(batch, now - self._began_at, now)
        else:
            wait_s = self._pacer.wait_s(batch, now)
        if wait_s is not None and self.pool.directory.is_expiring:
            wait_s = min(wait_s, self._expiry_pace.pause_s(now))
        if wait_s and self._masks and self._masks.are_awaited:
            wait_s = min(wait_s, _MASK_POLL_S)
        return None if wait_s is None else min(wait_s, self.load_policy.time_to_deadline_s(now))

    def complete(
        self, batch: list[Work], sampled: list[m.SampledToken | m.SamplingError], started_at: float, now: float
    ) -> None:
        """The batch just planned has run. `sampled` has a token for each work that samples."""
        self.load_policy.count_step(now - started_at, self._fullness(batch))
        self._complete(batch, sampled, started_at, now)

    def launch(self, batch: list[Work], started_at: float, now: float) -> None:
        """The batch just planned has been queued on the device, and the next may be planned."""
        if not self.scheduler.launched:
            self._began_at = self._counted_at = started_at
        self.scheduler.launch(batch)
        self._count_launched(now, watched=False)
        self._pacer.count_launch(batch, now - started_at)

    def complete_launched(self, sampled: list[m.SampledToken | m.SamplingError], now: float) -> None:
        """As `complete`, for the oldest launched step."""
        self._count_launched(now, watched=False)
        began_at, self._began_at = self._began_at, now
        self._complete(self.scheduler.retire(), sampled, began_at, now)

    def take_messages(self) -> list[m.FromEngine]:
        """Block changes come first, so that a request's blocks are announced by the time its token is out."""
        messages: list[m.FromEngine] = [m.Changes(self._changes.copy())] if self._changes else []
        if self._progress:
            messages.append(m.Progress(self._progress, self._meters.speeds()))
        messages += self._outbox
        self._changes.clear()
        self._outbox.clear()
        self._progress = {}
        return messages

    def _complete(
        self, batch: list[Work], sampled: list[m.SampledToken | m.SamplingError], started_at: float, now: float
    ) -> None:
        self._pacer.count_step(batch, now - started_at)
        if sum(work.end - work.start for work in batch) >= MIN_MEASURED_TOKENS:
            self._meters.add_step(now - started_at, [(work.start, work.end) for work in batch])
        self.scheduler.count_step(batch)
        tokens = iter(sampled)
        for work in batch:
            sequence = work.sequence
            token = next(tokens) if work.samples else None
            if sequence.ended:
                continue
            sequence.tail.written = work.end
            if token and sequence.is_unmasked:
                sequence.is_unmasked = False
                self.scheduler.complete(Work(sequence, work.start, work.end - 1, False, work.copies))
                continue
            if isinstance(token, m.SamplingError):
                self._abort(sequence, token, now)
                continue
            self.scheduler.complete(work)
            if not (sequence.generated and work.samples):
                self._progress[sequence.request_id] = work.end
            if token:
                self._emit(sequence, token, now)

    def _expire(self, now: float, wall_now: float) -> None:
        announced = len(self._changes)
        self.pool.directory.expire(wall_now, self._expiry_pace.allowance(now))
        if self.pool.directory.is_expiring:
            self._expiry_pace.dropped(len(self._changes) - announced, now)

    def _poll_masks(self, masks: Masks, now: float) -> None:
        for sequence, error in masks.poll():
            self._abort(sequence, error, now)
        if masks.are_awaited and not self.scheduler.launched and now > self._alive_at + _SIGN_OF_LIFE_S:
            self._alive_at = now  # or a slow grammar would pass for a stall, and move to the next worker
            self._outbox.append(m.Progress({}, self._meters.speeds()))

    def _abort(self, sequence: Sequence, cause: m.SamplingError, now: float) -> None:
        self._outbox.append(m.Aborted(sequence.request_id, cause))
        self._remove(sequence, now)

    def _count_launched(self, now: float, *, watched: bool) -> None:
        """Loads begin and end during a launched step, so its time is counted as it passes."""
        self.load_policy.count_step(now - self._counted_at, self._fullness(self.scheduler.launched[0]), watched=watched)
        self._counted_at = now

    def _fullness(self, batch: list[Work]) -> float:
        return sum(work.end - work.start for work in batch) / self._max_batch_tokens

    def _emit(self, sequence: Sequence, token: m.SampledToken, now: float) -> None:
        report, prompt_logprobs = None, b""
        if not sequence.generated:
            report = sequence.report
            report.prefill_s = now - sequence.arrived_at - report.queue_s - report.load_s
            prompt_logprobs, sequence.prompt_logprobs = b"".join(sequence.prompt_logprobs), []
        sequence.append(token.token_id)
        finish_reason = self._finish_reason(sequence)
        self._outbox.append(m.Token(sequence.request_id, token, finish_reason, report, prompt_logprobs))
        if finish_reason:
            self._remove(sequence, now)
        elif sequence.grammar and self._masks:
            self._masks.ask(sequence)

    def _finish_reason(self, sequence: Sequence) -> str | None:
        token_id, sampling = sequence.tokens[-1], sequence.sampling
        if (token_id in self._eos_token_ids and not sampling.ignore_eos) or token_id in sampling.stop_token_ids:
            return "stop"
        if len(sequence.tokens) >= sequence.max_length:
            return "length"
        return None

    def _remove(self, sequence: Sequence, now: float) -> None:
        if sequence.load_only:
            self._load_only.remove(sequence)
        elif sequence.admitted_at is not None:
            self._meters.request.add(now - sequence.admitted_at, 1)
        if sequence.grammar and self._masks:
            self._masks.forget(sequence)
        del self._sequences[sequence.request_id]
        self.store.remove(sequence)
        self.scheduler.remove(sequence, now)
