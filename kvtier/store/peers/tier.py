"""Pulls in flight from peers into the host pool (see `peer_messages`). Each holds its slots until it ends."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Block
from kvtier.core.incidents import Incident, Incidents
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeFence
from kvtier.store.disk.tier import DiskTier
from kvtier.store.messages import FetchEndReason
from kvtier.store.peers import messages as m
from kvtier.store.peers.backoff import PeerBackoff

RUN_BLOCKS = 32
_PULLS_EACH = 2  # for an address: one under way, and one ready to follow it

# Called for each block in order, with its entry in the host pool; or with None, and a cut unless the peer lacks it.
OnPulled = Callable[[Entry | None, FetchEndReason | None], None]


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive blocks of a chain. `parent` and `depth` are those of the first."""

    keys: list[Key]
    parent: Key | None
    depth: int
    tenant: str
    used_at: float


@dataclass(slots=True)
class _Pulling:
    address: str
    run: Run
    slots: deque[int]
    on_pulled: OnPulled
    arrived: int = 0
    stopped: bool = False  # a block was refused, so those after it are of no use
    problem: str = ""


class PeerTier:
    def __init__(
        self, host: Pool, disk: DiskTier, send: Callable[[m.Pull], None], incidents: Incidents, bars: PurgeFence
    ) -> None:
        self.backoff = PeerBackoff()
        self._host = host
        self._disk = disk
        self._send = send
        self._incidents = incidents
        self._bars = bars
        self._ids = itertools.count()
        self._pulls: dict[int, _Pulling] = {}
        self._pulls_from: Counter[str] = Counter()
        self._spare_slots = max(host.slot_count // 2, 1)  # peers that hang leave the rest to the other tiers
        self.wall_now = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._pulls)

    def is_pulling(self, address: str) -> bool:
        return address in self._pulls_from

    def is_lacking(self, key: Key) -> bool:
        return key not in self._host.directory and key not in self._disk.directory

    def can_pull(self, address: str, tenant: str) -> bool:
        return self._pulls_from[address] < _PULLS_EACH and self._has_slot(tenant)

    def pull(self, address: str, run: Run, on_pulled: OnPulled) -> int:
        """Ask for the run's first blocks, as far as they are lacking and have slots, and return how many.

        Check `can_pull` first, and that the first is lacking.
        """
        keys = list(itertools.takewhile(self.is_lacking, run.keys[:RUN_BLOCKS]))
        slots: list[int] = []
        while len(slots) < len(keys) and self._has_slot(run.tenant):
            slots.append(self._host.take(run.tenant))
            self._spare_slots -= 1
        pull_id = next(self._ids)
        self._pulls[pull_id] = _Pulling(address, run, deque(slots), on_pulled)
        self._pulls_from[address] += 1
        self._send(m.Pull(pull_id, address, keys[: len(slots)], slots))
        return len(slots)

    def handle(self, pulled: m.Pulled, now: float) -> None:
        pulling = self._pulls[pulled.pull_id]
        for block in pulled.blocks:
            if not (pulling.stopped or self._is_next(block, pulling)):
                pulling.problem = "it sent a block of another chain or tenant"
            pulling.stopped |= bool(pulling.problem) or self._is_too_old(block) or self._bars.may_bar(block.owner)
            if pulling.stopped:
                break
            pulling.arrived += 1
            self._spare_slots += 1
            pulling.on_pulled(self._host.publish(block, pulling.slots.popleft(), pulling.run.used_at), None)
        if pulled.last:
            self._end(self._pulls.pop(pulled.pull_id), pulling.problem or pulled.problem, now)

    def distrust(self, is_meant: Callable[[str], bool]) -> None:
        """Take no more from the pulls in flight for these tenants."""
        for pulling in self._pulls.values():
            pulling.stopped |= is_meant(pulling.run.tenant)

    def _has_slot(self, tenant: str) -> bool:
        return self._spare_slots > 0 and self._host.has_room_for(tenant)

    @staticmethod
    def _is_next(block: Block, pulling: _Pulling) -> bool:
        run, index = pulling.run, pulling.arrived
        if not pulling.slots:
            return False
        expected = (run.keys[index], run.keys[index - 1] if index else run.parent, run.depth + index, run.tenant)
        return (block.key, block.parent, block.depth, block.owner.tenant) == expected

    def _is_too_old(self, block: Block) -> bool:
        """The peer may not have heard of its owner's present limit."""
        policy = self._disk.space.policies.get(block.owner.tenant)
        return min(block.expires_at, block.created_at + (policy.max_age_s if policy else math.inf)) <= self.wall_now

    def _end(self, pulling: _Pulling, problem: str, now: float) -> None:
        self._pulls_from -= Counter([pulling.address])
        self._spare_slots += len(pulling.slots)
        self._host.give_back(pulling.slots)
        if problem:
            self._incidents.note(Incident.PEER_FAILED, f"cannot fetch from {pulling.address}: {problem}")
            self.backoff.failed(pulling.address, now)
        for _ in pulling.slots:
            pulling.on_pulled(None, "failed" if problem else None)
