"""Load or recompute. A load goes on while

    the time that it has cost  <  the prefill that its blocks have saved + an allowance

so a hit is slower than a miss by the allowance at most, whatever the disk or a peer does.

The time that it has cost is the lesser of two. One is the time in which the request could have computed instead:
a step counts by the share of its batch that was free, so a full one not at all. The other is the time for which the
disk or a peer has kept it waiting, which leaves out the time that blocks or host slots spent waiting for the engine.

Skipping a slow tier saves only the allowance, and skipping a fast one costs a whole prefill. So a tier is skipped
only when both its meter and its last two loads say that it loses, and then only until its next probe.
Peers differ, so they are not skipped here: the store backs off from each by its address.
"""

import math
from dataclasses import dataclass
from typing import Literal

from kvtier.core.blocks import Tier
from kvtier.core.costs import Meter, Meters
from kvtier.store.messages import FetchEndReason, Found
from kvtier_workers.bridge.transfers import Load
from kvtier_workers.messages import MissReason

_ALLOWANCE_SHARE = 0.05  # of the prefill that the request has before it
MIN_ALLOWANCE_S = 0.04  # less would lose hits to jitter
_FIRST_PROBE_GAP_S = 1.0
MAX_PROBE_GAP_S = 30.0
_DECAY_AFTER_TIMEOUT = 0.25  # such a load brings few tokens, and would hardly move a meter that is weighted by tokens
_MISS_REASONS: dict[FetchEndReason | None, MissReason] = {
    "skipped": "recompute_faster",
    "failed": "load_failed",
    "stalled": "load_failed",
}


@dataclass(slots=True)
class _Account:
    load: Load
    start: int  # tokens [start, end) have arrived
    end: int
    limit_s: float
    opened_at: float
    steps_before_s: float
    taken_before_s: float
    waited_s: float = 0.0
    peer_s: float = 0.0  # the part of it that was for a peer
    disk_tokens: int = 0  # read while it waited, for older loads too
    peer_tokens: int = 0
    gave_up: bool = False


@dataclass(slots=True)
class _Probe:
    due_at: float = -math.inf
    gap_s: float = 0.0

    def note(self, lost: bool, now: float) -> None:
        self.due_at = now + self.gap_s if lost else -math.inf
        self.gap_s = min(max(2 * self.gap_s, _FIRST_PROBE_GAP_S), MAX_PROBE_GAP_S) if lost else 0.0


class LoadPolicy:
    """With `mode` at "always", or before prefill is measured, it measures loads and stops none."""

    def __init__(self, meters: Meters, block_size: int) -> None:
        self.mode: Literal["auto", "always"] = "auto"
        self._meters = meters
        self._block_size = block_size
        self._accounts: dict[int, _Account] = {}
        self._probes = {Tier.HOST: _Probe(), Tier.DISK: _Probe()}
        self._peer_doubted_at = math.inf  # when its meter took in a load that lost
        self._steps_s = 0.0
        self._taken_s = 0.0  # the part of the steps that no other request could have had

    def count_step(self, seconds: float, fullness: float, *, watched: bool = False) -> None:
        """Some of a step has passed. If it was `watched`, the engine saw loads end meanwhile."""
        self._steps_s += 0.0 if watched else seconds
        self._taken_s += seconds * fullness

    def tiers_to_skip(self, start: int, end: int, now: float) -> tuple[Tier, ...]:
        """The tiers from which tokens [start, end) would come later than from the model."""
        for meter, tiers in ((self._meters.host, (Tier.HOST, Tier.DISK)), (self._meters.disk, (Tier.DISK,))):
            if now < self._probes[tiers[0]].due_at and self._loses(meter.unit_s * (end - start), start, end):
                return tiers
        return ()

    def open(self, load: Load, tokens: int, now: float, *, patient: bool = False) -> None:
        """A load begins, for a sequence of so many tokens. A patient one is never given up."""
        if now - self._peer_doubted_at > MAX_PROBE_GAP_S:  # routers give no hints by such a meter, so it cannot recover
            self._meters.peer, self._peer_doubted_at = Meter(), math.inf
        start = load.next_depth * self._block_size
        allowance_s = max(_ALLOWANCE_SHARE * self._meters.speeds().prefill_s(start, tokens), MIN_ALLOWANCE_S)
        limit_s = allowance_s if self._chooses and not patient else math.inf
        self._accounts[load.fetch_id] = _Account(load, start, start, limit_s, now, self._steps_s, self._taken_s)

    def credit(self, found: Found) -> None:
        """Younger loads queue behind these reads, as they would have behind the prefill that the reads replace."""
        if not (account := self._accounts.get(found.fetch_id)) or account.gave_up:
            return
        start, account.end = account.end, account.end + len(found.blocks) * self._block_size
        saved_s = self._meters.least_prefill_s(start, account.end)
        queued_s, account.waited_s = min(saved_s, found.waited_s - account.waited_s), found.waited_s
        account.peer_s = found.peer_s
        for fetch_id, other in self._accounts.items():
            if fetch_id >= found.fetch_id:
                other.limit_s += saved_s if other is account else queued_s
                other.disk_tokens += found.tiers.count(Tier.DISK) * self._block_size
                other.peer_tokens += found.tiers.count(Tier.PEER) * self._block_size

    def next_deadline_s(self, now: float) -> float:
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
        cut = load.latest.cut if load.latest else None
        tokens = account.end - account.start
        lost = account.gave_up or cut == "stalled"
        if unwanted := bool(load.latest and not load.latest.last and not lost):
            self._stop_waiting(account, now)
        at_peer = bool(load.latest and load.latest.at_peer)
        disk_s = account.waited_s - account.peer_s
        if account.peer_tokens and account.peer_s:  # a peer that sends nothing has no speed
            self._meters.peer.add(account.peer_s, account.peer_tokens)
            self._peer_doubted_at = (
                now if at_peer or self._loses(account.peer_s, account.start, account.end) else math.inf
            )
        if lost and not at_peer:
            self._meters.disk.add(disk_s, max(account.disk_tokens, self._block_size), _DECAY_AFTER_TIMEOUT)
            self._probes[Tier.DISK].note(lost=True, now=now)
        elif unwanted and not at_peer:  # which is no verdict on the disk
            self._meters.disk.add(disk_s, max(account.disk_tokens, self._block_size))
        elif load.loaded[Tier.DISK]:
            self._meters.disk.add(disk_s, account.disk_tokens)
            own_s = disk_s * load.loaded[Tier.DISK] * self._block_size / account.disk_tokens
            self._probes[Tier.DISK].note(self._loses(own_s, account.start, account.end), now)
        elif load.done and tokens and not (at_peer or account.peer_s):
            seconds = now - account.opened_at - (self._steps_s - account.steps_before_s)
            self._meters.host.add(seconds, tokens)
            self._probes[Tier.HOST].note(self._loses(seconds, account.start, account.end), now)
        return "recompute_faster" if account.gave_up else _MISS_REASONS.get(cut)

    @property
    def _chooses(self) -> bool:
        return self.mode == "auto" and self._meters.least_prefill_s(0, 1) > 0

    def _loses(self, seconds: float, start: int, end: int) -> bool:
        return self._chooses and seconds > self._meters.least_prefill_s(start, end) + MIN_ALLOWANCE_S

    def _left_s(self, account: _Account, now: float) -> float:
        """The store answers at once, unless its process is held up; and then no token would get out either."""
        if account.load.ended or not account.load.latest:
            return math.inf
        missed_s = now - account.opened_at - (self._taken_s - account.taken_before_s)
        return account.limit_s - min(missed_s, self._waited_s(account, now))

    def _stop_waiting(self, account: _Account, now: float) -> None:
        waited_s = self._waited_s(account, now)
        if account.load.latest and account.load.latest.at_peer:
            account.peer_s += waited_s - account.waited_s
        account.waited_s = waited_s

    @staticmethod
    def _waited_s(account: _Account, now: float) -> float:
        load = account.load
        return account.waited_s + (0.0 if load.latest and load.latest.paused else now - load.heard_at)
