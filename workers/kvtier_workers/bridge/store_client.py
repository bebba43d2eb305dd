"""An engine's side of the store: loads, saves, the purge fence and the store's commands. Every engine has one."""

import math
from collections.abc import Callable, Mapping, Sequence

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import HitPlan
from kvtier.cache.leaves import resume_depth
from kvtier.cache.rules import OwnerRules
from kvtier.core.blocks import Tier
from kvtier.core.costs import Meters
from kvtier.core.groups import is_partial, leaves_to_resume, partial_tokens, spine_length
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeFence
from kvtier.store import messages as m
from kvtier_workers.bridge.device_cache import DeviceCache
from kvtier_workers.bridge.load_policy import LoadPolicy
from kvtier_workers.bridge.request import CacheRequest
from kvtier_workers.bridge.transfers import Copier, LeafSlot, Load, Table, Transfers
from kvtier_workers.messages import MissReason


class StoreClient:
    """A state machine with no I/O and no clock. Without a copier, or unless `is_up`, no block moves.

    For each request an engine calls `add`, then `touch` and `load` when it admits it, `save` as its blocks fill, and
    `remove`. Between steps it passes the store's messages to `handle`, and calls `transfers.poll` and `transfers.copy`.
    """

    def __init__(
        self,
        device: DeviceCache,
        copier: Copier | None,
        send: Callable[[m.FromEngine], None],
        meters: Meters,
        block_size: int,
        is_up: Callable[[], bool] = lambda: True,
    ) -> None:
        self.transfers = Transfers(copier, send)
        self.load_policy = LoadPolicy(meters, block_size)
        self.fence = PurgeFence()
        self._rules = OwnerRules(lambda tenant, policy: device.limit_age(tenant, policy.max_age_s))
        self._wall_offset_s = -math.inf
        self._device = device
        self._send = send
        self._is_up = is_up if copier else lambda: False
        self._requests: dict[str, CacheRequest] = {}

    @property
    def has_tiers(self) -> bool:
        return self._is_up()

    def add(self, request: CacheRequest) -> None:
        self._requests[request.request_id] = request
        self._wall_offset_s = request.params.arrived_wall_at - request.params.arrived_at
        self._rules.carry(request.tenant, request.params.policy)
        self._apply_fence(request)

    def age_clock(self, now: float, wall_now: float) -> float:
        """The time by which the service has dated the requests. It does not step back with the system's clock."""
        return max(wall_now, now + self._wall_offset_s)

    def max_age_s(self, tenant: str) -> float:
        return self._rules.of(tenant).max_age_s

    def remove(self, request: CacheRequest) -> None:
        del self._requests[request.request_id]

    def handle(self, message: m.ToEngine | m.Command, now: float) -> None:
        match message:
            case m.Found():
                self.transfers.handle(message, now)
                self.load_policy.credit(message)
            case m.Grant():
                self.transfers.handle(message, now)
            case m.Purge():
                self._send(self.purge(message))
            case m.EndPurge():
                del self.fence.targets[message.command_id]
            case m.Retire():
                self.fence.retired = message.owners
            case m.Rules():
                self._rules.push(message.policies)
            case m.Flush():
                start = self._device.match(message.keys[: spine_length(message.keys)])
                # Beside leaves, there may be more of the spine: if that is a window, the device has only its end.
                rest = [entry for key in message.keys[len(start) :] for entry in self._device.match([key])]
                self.save(start + rest, (), message.used_at)
                self._send(m.Done(message.command_id, len(start)))

    def purge(self, message: m.Purge) -> m.Done:
        """As `handle`, for an engine that has more to drop before it sends the answer."""
        self.fence.targets[message.command_id] = message.target
        self.transfers.keep_abandoned_private()
        for request in self._requests.values():
            self._apply_fence(request)
        return m.Done(message.command_id, self._device.purge(message.target))

    def lose_store(self, now: float) -> None:
        """The store has ended, with the purges that it had begun."""
        self.transfers.lose_store(now)
        self.fence.targets.clear()

    def touch(self, request: CacheRequest, now: float, leaves: Sequence[Key] = (), *, skips_head: bool = False) -> None:
        """Tell the store that the request uses its chain and these leaves, and its rules.

        Call it before `admitted_at` is set. Of its other leaves, only those at earlier breakpoints count as used.
        A spine that is a window `skips_head`: no offer will name that, so the store retains it now.
        """
        if self._is_up():
            again = request.admitted_at is not None
            passed = resume_depth(request.keys, leaves) if request.params.retention else 0
            ends = [end for end, _ in request.params.retention if end < passed]
            marked = [leaf for end in ends for leaf in leaves_to_resume(request.groups, request.keys, end)]
            keys = [*request.keys, *dict.fromkeys([*leaves, *marked])]
            retention = request.params.retention if skips_head and request.writes else ()
            self._send(m.Touch(keys, now, request.tenant, request.params.policy, again, retention))

    def load(
        self,
        request: CacheRequest,
        table: Table,
        keys: list[Key],
        now: float,
        *,
        skip: tuple[Tier, ...] = (),
        patient: bool = False,
        leaves: Sequence[LeafSlot] = (),
        gap: range | None = None,
        endings: Mapping[int, Key] = {},
    ) -> None:
        """Start to fill the table's next slots, and set `request.load`, if any block can come.

        A spine that is a window gives the `gap`: the blocks between where it could resume and the first of `keys`.
        """
        if (keys or leaves) and self._is_up():
            after = (gap.stop, request.keys[gap.stop - 1]) if gap is not None and gap.stop else None
            request.load = self.transfers.load(table, keys, skip, request.params.peer, now, leaves, after, endings)
            stake = self._stake(request, request.load, leaves, gap) if request.groups or gap else None
            self.load_policy.open(request.load, request.token_count, now, patient=patient, stake=stake)

    def check_load(self, request: CacheRequest, now: float) -> None:
        """Cut its load short, if computing the rest has become the sooner way."""
        if request.load and self.load_policy.gives_up(request.load, now):
            self.transfers.cut_short(request.load)

    def end_load(self, request: CacheRequest, now: float) -> tuple[HitPlan, MissReason | None]:
        """For a load that is done: the hit that it has made, and why blocks that were cached did not come.

        An engine with groups plans its own hit, since it may hold leaves besides those that were loaded.
        """
        load, request.load = request.load, None
        assert load
        hit = request.plan_hit([(Tier.DEVICE, load.first_depth), *load.loaded], leaf_tier=load.leaves.get)
        return hit, self.load_policy.close(load, now)

    def abandon_load(self, request: CacheRequest, now: float) -> None:
        """Its table is released once no copy writes to it."""
        load, request.load = request.load, None
        assert load
        self.load_policy.close(load, now)
        self.transfers.abandon(load)

    def save(self, entries: list[Entry], retention: tuple[tuple[int, float], ...], used_at: float) -> None:
        """Offer a stretch of a chain, and then leaves, to the tiers below, which take what they lack."""
        if self._is_up() and (entries := [entry for entry in entries if entry.listed]):
            self.transfers.offer(self._device.hold(entries, used_at), retention, used_at)

    def _stake(self, request: CacheRequest, load: Load, leaves: Sequence[LeafSlot], gap: range | None) -> range:
        """From where the device alone could resume, which may be far before the load's first block."""
        tail = partial_tokens(leaves[-1].key) if leaves and is_partial(leaves[-1].key) else 0
        end = load.end_depth * request.block_size + tail
        if gap is not None:
            return range(gap.start * request.block_size, end)
        spine = [(Tier.DEVICE, load.first_depth)]
        alone = request.plan_hit(spine, leaf_tier=lambda key: Tier.DEVICE if self._device.match([key]) else None)
        return range(alone.tokens, end)

    def _apply_fence(self, request: CacheRequest) -> None:
        owner, targets = request.params.owner, self.fence.targets.values()
        for target in targets:
            request.purged_keys |= target.keys
        if self.fence.blocks_chain(owner, request.keys):
            request.leave_cache()
            if request.load:
                self.transfers.keep_private(request.load)
        elif any(target.parents and target.may_have(owner) for target in targets):
            request.uses_partials = False
            if request.load and request.load.has_partials:
                self.transfers.cut_short(request.load)
