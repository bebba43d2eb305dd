"""Load or recompute. A load goes on while

    the time that it has cost  <  the prefill that its blocks have saved + an allowance

so a hit is slower than a miss by the allowance at most, whatever the disk or a peer does.

The time that it has cost is the lesser of two. One is the time in which the request could have computed instead:
a step counts by the share of its batch that was free, so a full one not at all. The other is the time for which the
disk or a peer has kept it waiting, which leaves out the time that blocks or host slots spent waiting for the engine.

With groups of layers a load is all or nothing, since the pages to resume from come last. It goes on while its pace says
that the rest will come sooner than the whole prefill. So a disk that is steadily slow, or hung, still costs the
allowance. One that stops midway costs two allowances, and the time that the load had taken until then.

Skipping a slow tier saves only the allowance, and skipping a fast one costs a whole prefill. So a tier is skipped
only when both its meter and its last two loads say that it loses, and then only until its next probe.
Peers differ, so they are not skipped here: the store backs off from each by its address.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from kvtier.core.backoff import Backoff
from kvtier.core.blocks import Tier
from kvtier.core.costs import Meter, Meters
from kvtier.store.messages import FetchEndReason, Found
from kvtier_workers.bridge.transfers import Load
from kvtier_workers.messages import MissReason

_ALLOWANCE_SHARE = 0.05  # of the prefill that the request has before it
MIN_ALLOWANCE_S = 0.04  # less would lose hits to jitter
_ALLOWANCES_IN_HAND = 2  # a load that is all or nothing has saved nothing yet, so it may not bank more
_FIRST_PROBE_GAP_S = 1.0
MAX_PROBE_GAP_S = 30.0
_DECAY_AFTER_TIMEOUT = 0.25  # such a load brings few tokens, and would hardly move a meter that is weighted by tokens
_LOCAL_TIERS: tuple[Tier, ...] = tuple(tier for tier in Tier if tier not in (Tier.DEVICE, Tier.PEER))  # host first
_MISS_REASONS: dict[FetchEndReason | None, MissReason] = {
    "skipped": "recompute_faster",
    "failed": "load_failed",
    "stalled": "load_failed",
}


@dataclass(slots=True)
class _Stake:
    """What a load that is all or nothing would save, and how far it has come."""

    prefill_s: float
    allowance_s: float
    pages: int  # without those that were in the host pool, which say nothing of the pace
    arrived: int = 0
    queued_s: float = 0.0  # behind older loads

    def limit_s(self, before_s: float, cost_s: float, tiers: list[Tier]) -> float:
        """The load's new limit, now that pages have come from these tiers. Those that are left are worth it all."""
        self.pages -= (in_host := tiers.count(Tier.HOST))
        read = len(tiers) - in_host
        self.arrived += read
        if not (read and (left := self.pages - self.arrived)):
            return before_s
        earned_s = before_s + self.prefill_s * read / (left + read)
        on_pace_s = min(self.prefill_s * (self.arrived + 1) / left, self.prefill_s + self.allowance_s)
        in_hand_s = cost_s + _ALLOWANCES_IN_HAND * self.allowance_s
        return min(earned_s, in_hand_s, self.queued_s + max(on_pace_s, self.allowance_s))


@dataclass(slots=True)
class _Account:
    load: Load
    start: int  # tokens [start, end) have arrived; for the meters, any page has a block's tokens
    end: int
    limit_s: float
    opened_at: float
    steps_before_s: float
    taken_before_s: float
    saved_s: float = 0.0  # by the pages so far; with a stake, their share of it
    stake: _Stake | None = None
    waited_s: dict[Tier, float] = field(default_factory=dict)  # for each source
    read_tokens: Counter[Tier] = field(default_factory=Counter)  # while it waited, for older loads too
    gave_up: bool = False


@dataclass(slots=True)
class _Probe:
    due_at: float = -math.inf
    backoff: Backoff = field(default_factory=lambda: Backoff(_FIRST_PROBE_GAP_S, MAX_PROBE_GAP_S))

    def note(self, lost: bool, now: float) -> None:
        self.due_at = now + self.backoff.delay_s if lost else -math.inf
        if lost:
            self.backoff.fail()
        else:
            self.backoff.reset()


class LoadPolicy:
    """With `mode` at "always", or before prefill is measured, it measures loads and stops none."""

    def __init__(self, meters: Meters, block_size: int) -> None:
        self.mode: Literal["auto", "always"] = "auto"
        self._meters = meters
        self._block_size = block_size
        self._accounts: dict[int, _Account] = {}
        self._probes = {tier: _Probe() for tier in _LOCAL_TIERS}
        self._peer_doubted_at = math.inf  # when its meter took in a load that lost
        self._steps_s = 0.0
        self._taken_s = 0.0  # the part of the steps that no other request could have had

    def count_step(self, seconds: float, fullness: float, *, watched: bool = False) -> None:
        """Some of a step has passed. If it was `watched`, the engine saw loads end meanwhile."""
        self._steps_s += 0.0 if watched else seconds
        self._taken_s += seconds * fullness

    def tiers_to_skip(self, start: int, end: int, now: float, pages: int | None = None) -> tuple[Tier, ...]:
        """The tiers from which tokens [start, end) would come later than from the model.

        With groups, `pages` is how many that takes. Those of the spine may be on the device, and leaves come on top.
        """
        prefill_s = self._meters.least_prefill_s(start, end)
        for index, tier in enumerate(_LOCAL_TIERS):
            load_s = self._meters.load[tier].unit_s * (end - start if pages is None else pages * self._block_size)
            if now < self._probes[tier].due_at and self._loses(load_s, prefill_s):
                return _LOCAL_TIERS[index:]
        return ()

    def open(self, load: Load, tokens: int, now: float, *, patient: bool = False, stake: range | None = None) -> None:
        """A load begins, for a sequence of so many tokens. A patient one is never given up.

        With groups, `stake` is the tokens that need no prefill if all of the load arrives.
        """
        if now - self._peer_doubted_at > MAX_PROBE_GAP_S:  # routers give no hints by such a meter, so it cannot recover
            self._meters.load[Tier.PEER], self._peer_doubted_at = Meter(), math.inf
        start = load.next_depth * self._block_size if stake is None else stake.start
        allowance_s = max(_ALLOWANCE_SHARE * self._meters.speeds().prefill_s(start, tokens), MIN_ALLOWANCE_S)
        limit_s = allowance_s if self._chooses and not patient else math.inf
        account = _Account(load, start, start, limit_s, now, self._steps_s, self._taken_s)
        if stake is not None:
            account.stake = _Stake(self._meters.least_prefill_s(start, stake.stop), allowance_s, len(load.slots))
        self._accounts[load.fetch_id] = account

    def credit(self, found: Found) -> None:
        """Younger loads queue behind these reads, as they would have behind the prefill that the reads replace."""
        if not (account := self._accounts.get(found.fetch_id)) or account.gave_up:
            return
        start, account.end = account.end, account.end + len(found.blocks) * self._block_size
        if stake := account.stake:
            saved_s = stake.prefill_s * len(found.blocks) / len(account.load.slots)
        else:
            saved_s = self._meters.least_prefill_s(start, account.end)
        queued_s = min(saved_s, sum(found.waited_s.values()) - sum(account.waited_s.values()))
        account.waited_s = found.waited_s.copy()
        account.saved_s += saved_s
        if not stake:
            account.limit_s += saved_s
        elif account.limit_s < math.inf:
            account.limit_s = stake.limit_s(account.limit_s, self._cost_s(account, account.load.heard_at), found.tiers)
        for fetch_id, other in self._accounts.items():
            if fetch_id > found.fetch_id:
                other.limit_s += queued_s
                if other.stake:
                    other.stake.queued_s += queued_s
            if fetch_id >= found.fetch_id:
                for tier in set(found.tiers):
                    other.read_tokens[tier] += found.tiers.count(tier) * self._block_size

    def time_to_deadline_s(self, now: float) -> float:
        """Seconds until `gives_up` may say yes to some load."""
        return max(0.0, min((self._left_s(account, now) for account in self._accounts.values()), default=math.inf))

    def gives_up(self, load: Load, now: float) -> bool:
        """If so, the caller must cut the load short."""
        account = self._accounts[load.fetch_id]
        if self._left_s(account, now) > 0:
            return False
        self._stop_waiting(account, now)
        account.gave_up = True
        return True

    def close(self, load: Load, now: float) -> MissReason | None:
        """Measure a load that is done or no longer wanted, and say why it left blocks that the worker held."""
        account = self._accounts.pop(load.fetch_id)
        reason, waits_for = (load.latest.end_reason, load.latest.waits_for) if load.latest else (None, None)
        lost = account.gave_up or reason == "stalled"
        if unwanted := bool(load.latest and not load.latest.last and not lost):
            self._stop_waiting(account, now)
        self._measure_peer(account, now, unfinished=waits_for == Tier.PEER)
        stuck_at = waits_for if lost or unwanted else None
        read = [tier for tier in _LOCAL_TIERS[1:] if load.pages_from(tier) or tier == stuck_at]
        for tier in read:
            self._measure_read(account, tier, now, stuck=tier == stuck_at, lost=lost)
        waited_for_peer = waits_for == Tier.PEER or account.waited_s.get(Tier.PEER)
        if load.done and account.end > account.start and not (read or waited_for_peer):
            seconds = now - account.opened_at - (self._steps_s - account.steps_before_s)
            self._meters.load[Tier.HOST].add(seconds, account.end - account.start)
            self._probes[Tier.HOST].note(self._loses(seconds, account.saved_s), now)
        return "recompute_faster" if account.gave_up else _MISS_REASONS.get(reason)

    def _measure_peer(self, account: _Account, now: float, *, unfinished: bool) -> None:
        """A peer that sends nothing has no speed."""
        if (tokens := account.read_tokens[Tier.PEER]) and (seconds := account.waited_s.get(Tier.PEER)):
            self._meters.load[Tier.PEER].add(seconds, tokens)
            lost = unfinished or self._loses(seconds, account.saved_s)
            self._peer_doubted_at = now if lost else math.inf

    def _measure_read(self, account: _Account, tier: Tier, now: float, *, stuck: bool, lost: bool) -> None:
        """A load that ends while it is `stuck` at the tier is a verdict on that only if it has `lost`."""
        meter, seconds, tokens = self._meters.load[tier], account.waited_s.get(tier, 0.0), account.read_tokens[tier]
        if stuck and lost:
            meter.add(seconds, max(tokens, self._block_size), _DECAY_AFTER_TIMEOUT)
            self._probes[tier].note(lost=True, now=now)
        elif stuck:
            meter.add(seconds, max(tokens, self._block_size))
        else:
            meter.add(seconds, tokens)
            own_s = seconds * account.load.pages_from(tier) * self._block_size / tokens
            self._probes[tier].note(self._loses(own_s, account.saved_s), now)

    @property
    def _chooses(self) -> bool:
        return self.mode == "auto" and self._meters.least_prefill_s(0, 1) > 0

    def _loses(self, seconds: float, prefill_s: float) -> bool:
        return self._chooses and seconds > prefill_s + MIN_ALLOWANCE_S

    def _left_s(self, account: _Account, now: float) -> float:
        """The store answers at once, unless its process is held up; and then no token would get out either."""
        if account.load.ended or not account.load.latest:
            return math.inf
        return account.limit_s - self._cost_s(account, now)

    def _cost_s(self, account: _Account, now: float) -> float:
        missed_s = now - account.opened_at - (self._taken_s - account.taken_before_s)
        return min(missed_s, sum(account.waited_s.values()) + _unheard_s(account.load, now))

    @staticmethod
    def _stop_waiting(account: _Account, now: float) -> None:
        if (latest := account.load.latest) and (tier := latest.waits_for):
            account.waited_s[tier] = account.waited_s.get(tier, 0.0) + _unheard_s(account.load, now)


def _unheard_s(load: Load, now: float) -> float:
    """How long the load has waited for its source since the store last said so."""
    return 0.0 if load.latest and load.latest.paused else now - load.heard_at
