"""What a router knows of one worker: its blocks, the load that it reports, and this router's own requests to it."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from kvtier.core.costs import Speeds
from kvtier.core.groups import Groups
from kvtier.core.keys import Key
from kvtier.v1.worker_pb2 import TierStats
from kvtier_router.fleet.failing_peers import MAX_PAUSE_S, FailingPeers
from kvtier_router.fleet.purge_keeper import PurgeLink
from kvtier_router.index.index import ExpectedBlocks, WorkerIndex

_RECENT_S = 300.0
EXACT_REQUESTS = 128  # a longer backlog is estimated, or routing a burst would take time in the square of its size
_STALE_PARTS = 32  # the summary of such a backlog may miss one change for so many requests


class Prefill(Struct, frozen=True, gc=False):
    """Tokens [start, end) of a request remain to be computed."""

    start: int
    end: int


@dataclass(slots=True)
class _InFlightRequest:
    prefill: Prefill
    expected: ExpectedBlocks | None  # until Watch announces the blocks
    keys: list[Key]
    shared_tokens: int  # with an earlier request, so that they take no more room on the device


@dataclass(frozen=True, slots=True)
class Backlog:
    """A worker's unfinished requests, summed up."""

    requests: int
    held_tokens: int  # of the device pool, once all of them run
    prefills: list[Prefill]  # of those that have no token yet


class WorkerView:
    """One worker as this router sees it. A request counts as load, and its blocks as cached, as soon as it is sent.

    The worker's reports lag, so they are ignored for this process's own requests, whose ids start with `own_prefix`.
    """

    def __init__(
        self,
        name: str,
        device_tokens: int,
        max_running: int,
        own_prefix: str,
        mirror: WorkerIndex,
        peer_address: str = "",
        groups: Groups = (),
    ) -> None:
        self.name = name
        self.device_tokens = device_tokens
        self.max_running = max_running
        self.mirror = mirror
        self.peer_address = peer_address  # empty if it neither serves nor fetches blocks
        self.failing_peers = FailingPeers()
        self.groups = groups  # of layers, besides full attention's
        mirror.set_groups(groups)
        self.block_format = b""  # it exchanges blocks only with workers that have the same
        self.purges = PurgeLink()
        self.draining = False
        self.stalled_s = 0.0
        self.speeds = Speeds()
        self.incidents: dict[str, int] = {}
        self.tiers: list[TierStats] = []
        self.pinned_blocks = 0
        self.certificates_expire_at: dict[str, float] = {}
        self.heard_at = 0.0  # of its latest update, on the monotonic clock
        self.chosen_at = 0.0
        self._recent_tokens = 0.0  # as of `chosen_at`
        self._backlog: Backlog | None = None
        self._changes = 0  # since the backlog was summed up
        self._own_prefix = own_prefix
        self._sequence = 0
        self._others: list[Prefill] = []
        self._in_flight: dict[str, _InFlightRequest] = {}
        self._announced: list[tuple[int, ExpectedBlocks]] = []  # expected until the update with that number

    @property
    def backlog(self) -> Backlog:
        if not self._backlog or self._changes > max(self._backlog.requests - EXACT_REQUESTS, 0) // _STALE_PARTS:
            load, self._changes = self.load(), 0
            # Other routers' requests are taken to share prefixes as much as this one's do.
            own = sum([request.prefill.end for request in self._in_flight.values()])
            unshared = 1 - sum([request.shared_tokens for request in self._in_flight.values()]) / (own or 1)
            held_tokens = round(sum([prefill.end for prefill in load]) * unshared)
            self._backlog = Backlog(len(load), held_tokens, [item for item in load if item.start < item.end])
        return self._backlog

    def recent_tokens(self, now: float) -> float:
        """The prefill tokens that this router has sent to it, with exponential decay."""
        return self._recent_tokens * math.exp((self.chosen_at - now) / _RECENT_S)

    def load(self) -> list[Prefill]:
        """One item for each unfinished request."""
        return self._others + [request.prefill for request in self._in_flight.values()]

    def update(self, sequence: int, requests: Iterable[tuple[str, Prefill]], speeds: Speeds) -> None:
        self._sequence = sequence
        self.speeds = speeds
        self._others, self._backlog = [], None
        for request_id, prefill in requests:
            if request := self._in_flight.get(request_id):
                if request.prefill.start < request.prefill.end:
                    request.prefill = prefill
            elif not request_id.startswith(self._own_prefix):
                self._others.append(prefill)
        self._expire()

    def begin(
        self, request_id: str, prefill: Prefill, keys: list[Key], settled: int, now: float, points: Sequence[int] = ()
    ) -> None:
        """`keys` is the chain that the request will write, if it writes. With groups, `points` will be resumable."""
        self._recent_tokens = self.recent_tokens(now) + prefill.end - prefill.start
        self.chosen_at = now
        self._changes += 1
        shared_tokens = prefill.end * self._shared_blocks(keys) // max(len(keys), 1)
        expected = self.mirror.expect(keys, settled, points) if keys else None
        self._in_flight[request_id] = _InFlightRequest(prefill, expected, keys, shared_tokens)

    def prefilled(self, request_id: str, watch_sequence: int) -> None:
        """The first token is here. It can overtake the update that announces the prompt's blocks."""
        request = self._in_flight[request_id]
        if request.expected:
            self._announced.append((watch_sequence, request.expected))
        request.prefill, request.expected = Prefill(request.prefill.end, request.prefill.end), None
        self._changes += 1
        self._expire()

    def end(self, request_id: str) -> None:
        self._changes += 1
        if expected := self._in_flight.pop(request_id).expected:
            expected.release()

    def fails_to_fetch_from(self, others: Iterable["WorkerView"], now: float) -> list["WorkerView"]:
        if self.failing_peers.paused_until + MAX_PAUSE_S <= now:
            return []
        return [other for other in self._peers_among(others) if self.failing_peers.is_failing(other.peer_address, now)]

    def handover_peers(self, siblings: Iterable["WorkerView"], now: float) -> list[str]:
        """It calls them, and they fetch from it. Those for which either way fails are named only if all are such."""
        peers = [other for other in self._peers_among(siblings) if not other.purges.is_withholding]
        failing = self.fails_to_fetch_from(peers, now)
        working = [other for other in peers if other not in failing and not other.fails_to_fetch_from([self], now)]
        return [other.peer_address for other in working or peers]

    def continues(self, keys: list[Key], depth: int) -> bool:
        """Whether it holds, or is computing, some block that follows keys[:depth]."""
        last = keys[depth - 1]
        chains = (request.keys for request in self._in_flight.values())
        return last in self.mirror.parents or any(len(chain) > depth and chain[depth - 1] == last for chain in chains)

    def _peers_among(self, others: Iterable["WorkerView"]) -> list["WorkerView"]:
        alike = [other for other in others if other.block_format == self.block_format]
        return [other for other in alike if other.peer_address and other is not self]

    def _shared_blocks(self, keys: list[Key]) -> int:
        """The longest prefix that a recent request in flight has too."""
        shared = 0
        for request in itertools.islice(reversed(self._in_flight.values()), EXACT_REQUESTS if keys else 0):
            theirs, most = request.keys, min(len(keys), len(request.keys))
            if shared < most and keys[shared] == theirs[shared]:
                shared = bisect.bisect(range(most), False, shared, key=lambda depth: keys[depth] != theirs[depth])
        return shared

    def _expire(self) -> None:
        for sequence, expected in self._announced:
            if sequence <= self._sequence:
                expected.release()
        self._announced = [item for item in self._announced if item[0] > self._sequence]
